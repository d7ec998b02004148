#!/bin/sh
# Compiles for other platforms, with the Rust that `tests/setup.sh macos|arm` fetches.
#
#   .ci/cross.sh macos   type-checks the program for Apple silicon
#   .ci/cross.sh arm     builds a static program for Linux on Arm, and prints its path
#
# CROSS_TARGET_DIR names the folder for what is built.
set -eu
cd "$(dirname "$0")/.."

root=${CARGO_TARGET_DIR:-$PWD/target}
PATH=${TESTBED_TOOLS:-$root/tools}/rust/bin:$PATH
export CARGO_TARGET_DIR="${CROSS_TARGET_DIR:-$root/cross}"

case ${1-} in
macos)
    # Nothing is linked, so the C of SQLite and ring need not be compiled, and Apple's SDK is not needed.
    CC_aarch64_apple_darwin=true AR_aarch64_apple_darwin=true SDKROOT=/ \
        cargo check --locked --package codex-fleet --target aarch64-apple-darwin
    ;;
arm)
    # The standard library is compiled too, since conda-forge's build of it for Arm can lag behind.
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS='-C target-feature=+crt-static -C strip=symbols' \
        RUSTC_BOOTSTRAP=1 cargo build --locked -Z build-std --bin codex-fleet --target aarch64-unknown-linux-gnu
    echo "$CARGO_TARGET_DIR/aarch64-unknown-linux-gnu/debug/codex-fleet"
    ;;
*) echo "usage: .ci/cross.sh macos|arm" >&2 && exit 2 ;;
esac
