#!/bin/sh
# The release build. On Linux it is static, so that `install` can put it on any distribution.
#
#   .ci/dist.sh build [OPTION...]  builds for this machine, with these options for cargo; prints the folder
#   .ci/dist.sh pack [FILE...]     makes the archive in target/dist, and prints its path
#
# Each FILE is a build for other hosts, named codex-fleet-TARGET. It goes beside the program, where
# `install` looks for it.
set -eu
cd "$(dirname "$0")/.."

target=$(rustc --print host-tuple)
root=${CARGO_TARGET_DIR:-$PWD/target}

build() {
    # With --target the flag spares build scripts and macros, which cannot be static.
    case $target in *-linux-*) export RUSTFLAGS="${RUSTFLAGS-} -C target-feature=+crt-static" ;; esac
    cargo build --locked --release --target "$target" "$@" >&2 || exit
    echo "$root/$target/release"
}

pack() {
    program=$(build --bins)/codex-fleet
    name=codex-fleet-$("$program" --version | cut -d' ' -f2)-$target
    folder=$root/dist/$name
    rm -rf "$folder"
    mkdir -p "$folder/completions" "$folder/man"
    install -m 755 "$program" "$@" "$folder"
    install -m 644 README.md CHANGELOG.md LICENSE "$folder"
    "$program" completions bash >"$folder/completions/codex-fleet.bash"
    "$program" completions zsh >"$folder/completions/_codex-fleet"
    "$program" completions fish >"$folder/completions/codex-fleet.fish"
    "$program" completions elvish >"$folder/completions/codex-fleet.elv"
    "$program" manual man "$folder/man"
    # The variable keeps macOS's tar from adding a ._ file for each of ours.
    COPYFILE_DISABLE=1 tar -czf "$folder.tar.gz" -C "$root/dist" "$name"
    echo "$folder.tar.gz"
}

case ${1-} in
build | pack) "$@" ;;
*) echo "usage: .ci/dist.sh build [OPTION...] | pack [FILE...]" >&2 && exit 2 ;;
esac
