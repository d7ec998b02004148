#!/bin/sh
# Starts sshd, which lets in the keys in /srv/authorized/keys. The host key is made at the first
# start, and its public half added to /srv/known/hosts for clients to trust.
set -eu

if [ ! -e ~/.ssh/host_key ]; then
    mkdir -p ~/.ssh
    ssh-keygen -q -t ed25519 -N '' -C '' -f ~/.ssh/host_key
    echo "[$(uname -n)]:2222 $(cat ~/.ssh/host_key.pub)" >>/srv/known/hosts
fi
exec /usr/sbin/sshd -D -e -f /opt/devbox/sshd_config
