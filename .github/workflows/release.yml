# A tag makes a draft release. Most laptops are Macs and most hosts Linux, so every archive also has
# the Linux builds that its own program is not, beside it, where `install` looks for them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup update --no-self-update stable
      - name: Build, and try the build on a bare container
        run: make dist-test
        env:
          SUDO: sudo
      - run: cp "$(.ci/dist.sh build --bins)/codex-fleet" "codex-fleet-$(rustc --print host-tuple)"
      - uses: actions/upload-artifact@v4
        with:
          name: program-${{ matrix.runner }}
          path: codex-fleet-*-linux-gnu
          if-no-files-found: error

  archive:
    needs: linux
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup update --no-self-update stable
      - uses: actions/download-artifact@v5
        with:
          pattern: program-*
          merge-multiple: true
          path: others
      - name: Pack
        run: |
          rm -f "others/codex-fleet-$(rustc --print host-tuple)"
          .ci/dist.sh pack others/*
      - uses: actions/upload-artifact@v4
        with:
          name: archive-${{ matrix.runner }}
          path: target/dist/*.tar.gz
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: archive
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: archive-*
          merge-multiple: true
      - name: Draft the release
        # The pattern matches nothing if the tag is not the crate's version.
        run: |
          sha256sum "codex-fleet-${GITHUB_REF_NAME#v}"-*.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes -- *.tar.gz SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
