#!/bin/sh
# Installs what a target of the Makefile needs and this machine lacks.
#
# System packages are installed as root, or with SUDO=sudo; otherwise it gives the line to run.
# Codex and the other tools go to $TESTBED_TOOLS, or else target/tools.
set -eu
cd "$(dirname "$0")/.."

tools=${TESTBED_TOOLS:-${CARGO_TARGET_DIR:-target}/tools}

fail() {
    printf '%s\n' "error: $1" "hint: $2" >&2
    exit 1
}

has() {
    PATH=$PATH:/usr/sbin command -v "$1" >/dev/null
}

# Each argument is PROGRAM:PACKAGE, with the package's name in Debian and Ubuntu.
system_packages() {
    programs='' packages=''
    for pair; do
        if ! has "${pair%:*}"; then
            programs="$programs ${pair%:*}" packages="$packages ${pair#*:}"
        fi
    done
    [ -n "$packages" ] || return 0
    has apt-get || fail "not installed:$programs" "install them; Debian's packages are:$packages"
    install="apt-get install -y --no-install-recommends$packages"
    [ "$(id -u)" = 0 ] || [ -n "${SUDO-}" ] ||
        fail "not installed:$programs" "sudo apt-get update && sudo $install"
    ${SUDO-} apt-get update -qq
    # shellcheck disable=SC2086
    ${SUDO-} env DEBIAN_FRONTEND=noninteractive $install
}

# The argument is the name of a release's constant in the test fleet, which alone pins it.
codex() {
    release=$(sed -n "s/^pub const $1: &str = \"\(.*\)\";\$/\1/p" tests/testbed/src/paths.rs)
    folder=$tools/codex-$release
    [ ! -d "$folder" ] || return 0
    echo "Fetching Codex $release from PyPI into $folder" >&2
    # Moved into place when whole, so that an interrupted download is not taken for a finished one.
    rm -rf "$folder.part"
    PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=false pip3 install --quiet --no-user \
        --no-deps --only-binary :all: --target "$folder.part" "openai-codex-cli-bin==$release"
    mv "$folder.part" "$folder"
}

# The official MCP SDK, and what lints our client for it. They are built for this python3.
mcp_client() {
    system_packages pip3:python3-pip
    folder=$tools/mcp-client
    wanted=$(python3 --version && cat tests/mcp-client/requirements.txt)
    [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ] || return 0
    echo "Fetching the MCP SDK from PyPI into $folder" >&2
    rm -rf "$folder"
    PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=false python3 -m pip install --quiet --no-user \
        --no-warn-conflicts --only-binary :all: --target "$folder" -r tests/mcp-client/requirements.txt
    printf '%s\n' "$wanted" >"$folder/installed"
}

# Installs the package $1 from conda-forge, in the version $3, unless it has given us its program $2.
# $4 may list more packages for the same folder.
conda_package() {
    [ ! -x "$tools/$1/bin/$2" ] || return 0
    has micromamba || fail "not installed: micromamba, which fetches $1" \
        "see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    echo "Fetching $1 from conda-forge into $tools/$1" >&2
    # shellcheck disable=SC2086
    micromamba create -qy -p "$(realpath -m "$tools")/$1" -c conda-forge "$1=$3" ${4-}
}

# Slurm's packages are unpacked and not installed, which would start daemons and add accounts.
slurm() {
    [ ! -d "$tools/slurm" ] || return 0
    has apt-get || fail "Slurm is missing" "unpack Debian's packages of it into $tools/slurm"
    echo "Fetching Slurm into $tools/slurm" >&2
    rm -rf "$tools/slurm.part" && mkdir -p "$tools/slurm.part"
    (
        cd "$tools/slurm.part"
        set -- slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 libnuma1
        apt-get download -qq "$@" || { ${SUDO-} apt-get update -qq && apt-get download -qq "$@"; }
        for package in ./*.deb; do dpkg -x "$package" . && rm "$package"; done
    )
    mv "$tools/slurm.part" "$tools/slurm"
}

# rustup's Rust would do, but a machine may have no way to add targets to it.
cross_rust() {
    conda_package rust rustc '1.96.*' 'rust-std-aarch64-apple-darwin=1.96 rust-src=1.96'
}

# A peer of the benchmarks, which is published only as source. Building it takes several minutes.
bssh() {
    [ ! -x "$tools/bssh/bin/bssh" ] || return 0
    echo "Building bssh from crates.io into $tools/bssh" >&2
    cargo install --quiet --locked --root "$tools/bssh" --bin bssh bssh@2.2.3
}

fleet() {
    [ "$(uname)" = Linux ] || fail "the test fleet needs Linux" "run this in a Linux container or VM"
    system_packages cc:build-essential git:git pip3:python3-pip ssh:openssh-client \
        sshd:openssh-server bwrap:bubblewrap "$@"
    codex CODEX
}

has cargo || fail "Rust is not installed" "see https://rustup.rs"

case ${1-} in
demo)
    fleet
    ;;
test)
    fleet script:bsdutils dash:dash fish:fish tcsh:tcsh ansible-inventory:ansible-core \
        busybox:busybox gawk:gawk mawk:mawk original-awk:original-awk zstd:zstd git-lfs:git-lfs \
        curl:curl bsdtar:libarchive-tools chromium:chromium chromedriver:chromium-driver
    codex OLD_CODEX
    conda_package openssh sshd '10.*'
    conda_package kubernetes-server kube-apiserver '1.34.*' 'kubernetes-client=1.34 etcd'
    slurm
    conda_package gh gh '2.*'
    conda_package nodejs node '24.*'
    conda_package actionlint actionlint '*'
    system_packages curl:curl
    mcp_client
    ;;
lint)
    system_packages cc:build-essential git:git shellcheck:shellcheck gawk:gawk eslint:eslint \
        tsc:node-typescript
    mcp_client
    { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 ||
        rustup component add rustfmt clippy
    has actionlint || conda_package actionlint actionlint '*'
    ;;
docker)
    docker compose version >/dev/null 2>&1 || system_packages docker-compose:docker-compose
    fleet
    ;;
macos)
    system_packages cc:build-essential
    cross_rust
    ;;
arm)
    # Unlike qemu-user-static, qemu-user registers no format with the kernel.
    fleet busybox:busybox qemu-aarch64:qemu-user aarch64-linux-gnu-g++:g++-aarch64-linux-gnu
    cross_rust
    ;;
bootstrap)
    system_packages debootstrap:debootstrap
    ;;
dist-test)
    fleet busybox:busybox-static
    # The container has no C library, so a BusyBox that needs one will not do.
    ! ldd /bin/busybox >/dev/null 2>&1 || system_packages busybox-static:busybox-static
    ;;
bench)
    fleet /usr/bin/time:time rsync:rsync pdsh:pdsh clush:clustershell parallel-ssh:pssh ansible:ansible-core
    bssh
    ;;
*)
    fail "nothing to set up" "tests/setup.sh demo|test|lint|docker|macos|arm|bootstrap|dist-test|bench"
    ;;
esac
