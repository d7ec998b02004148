# Runs the tasks of .codex/workspace.toml, and commits their state.
#
# Set the repository variable CODEX_FLEET_ARCHIVE to the URL of a release archive of codex-fleet for
# Linux, and one of the three secrets below.
name: Codex workspace

on:
  workflow_dispatch:
  schedule:
    - cron: "0 * * * *"

concurrency: codex-workspace

jobs:
  workspace:
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          # The branch's newest commit has the state of a run that this one waited for.
          ref: ${{ github.ref }}
      - uses: actions/setup-node@v4
        with:
          node-version: 24
      - name: Install Codex
        run: command -v codex || npm install --global @openai/codex
      - name: Install codex-fleet
        shell: bash
        env:
          ARCHIVE: ${{ vars.CODEX_FLEET_ARCHIVE }}
        run: |
          command -v codex-fleet && exit
          folder=$(mktemp -d)
          curl -fsSL "${ARCHIVE:?set the repository variable CODEX_FLEET_ARCHIVE}" |
            tar -xz --strip-components=1 -C "$folder"
          echo "$folder" >>"$GITHUB_PATH"
      - name: Let Codex's sandbox start
        if: runner.environment == 'github-hosted'
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Log in
        env:
          CODEX_AUTH_JSON_B64: ${{ secrets.CODEX_AUTH_JSON_B64 }}
          CODEX_AUTH_JSON: ${{ secrets.CODEX_AUTH_JSON }}
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
        run: codex-fleet actions prepare-auth
      - name: Run what is due
        run: CODEX_HOME="$PWD/.codex" codex-fleet workspace tick --mode actions
      - name: Remove the login, and commit the state
        if: always()
        run: codex-fleet actions cleanup --commit
      - name: Push
        if: always()
        run: |
          git push && exit
          git -c user.name=codex-fleet -c user.email=codex-fleet@users.noreply.invalid pull --rebase --autostash
          git push
