#!/bin/sh
# Makes a base image without a registry, from the release and mirror in this machine's apt settings.
# It has the devbox's packages already, so the image builds with no network. Run it as root.
#
#   docker/bootstrap.sh TAG
set -eu
tag=${1:?usage: docker/bootstrap.sh TAG}

packages=$(sed -n 's/^ARG PACKAGES="\(.*\)"$/\1/p' "$(dirname "$0")/Dockerfile" | tr ' ' ,)
# shellcheck disable=SC1091
release=$(. /etc/os-release && echo "$VERSION_CODENAME")
mirror() {
    # shellcheck disable=SC2016
    apt-get indextargets --format '$(REPO_URI)' "Release: $release" 'Component: main' \
        'Identifier: Packages' | head -n 1
}
[ -n "$(mirror)" ] || apt-get update -qq
mirror=$(mirror)
eval "$(apt-config shell proxy "Acquire::${mirror%%:*}::Proxy")"
[ -z "${proxy-}" ] || export http_proxy="$proxy" https_proxy="$proxy"

root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
# Nothing here needs to outlive a crash, and syncing each package doubles the time.
mkdir -p "$root/etc/dpkg/dpkg.cfg.d"
echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/unsafe-io"
echo "Making $tag with debootstrap: $release and $packages" >&2
debootstrap --variant=minbase --include="$packages" "$release" "$root" "$mirror" >/dev/null || {
    tail "$root/debootstrap/debootstrap.log" >&2
    exit 1
}

# The host keys that sshd's package has made must not enter a layer, nor may the mirror's address,
# which can hold a password.
rm -rf "$root"/etc/ssh/ssh_host_* "$root/etc/apt/sources.list" "$root/var/lib/apt/lists" \
    "$root/var/cache/apt" "$root/var/log/bootstrap.log" "$root/usr/share/doc" "$root/usr/share/locale"
tar -c -C "$root" . | docker import - "$tag" >/dev/null
