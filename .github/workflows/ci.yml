name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # tests/setup.sh takes OpenSSH 10, actionlint and other tools from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Prepare the machine
        run: |
          rustup update --no-self-update stable
          # Codex's sandbox and the password tests need user namespaces.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
        env:
          SUDO: sudo

  # The test fleet needs Linux, so these are the tests that need no fleet.
  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup update --no-self-update stable
      - run: make portable-test

  arm:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Prepare the machine
        run: |
          rustup update --no-self-update stable
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make arm-test
        env:
          SUDO: sudo
