# A devbox: sshd on port 2222, git and Codex, all run by the account `dev`. It holds no key and no
# login. `make docker-image` adds Codex to this folder's files and builds it.

# Any Debian or Ubuntu. Where there is no registry, bootstrap.sh makes one.
ARG BASE=debian:13-slim
FROM $BASE

ARG PACKAGES="openssh-server openssh-client git curl ca-certificates"
# The package makes host keys, which must be gone before the layer ends.
RUN dpkg -s $PACKAGES >/dev/null 2>&1 || { \
        apt-get update && \
        DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $PACKAGES && \
        rm -rf /var/lib/apt/lists/*; \
    } && \
    rm -f /etc/ssh/ssh_host_* && \
    useradd --create-home --shell /bin/bash --password '*' dev && \
    install -d -o dev -g dev /srv/authorized /srv/known && \
    ln -s /opt/codex/bin/codex /usr/local/bin/codex

COPY codex_cli_bin /opt/codex
COPY sshd_config devbox.sh /opt/devbox/

USER dev
WORKDIR /home/dev
EXPOSE 2222
CMD ["/opt/devbox/devbox.sh"]
