# Four devboxes behind a bastion, with the scripted model. No network here has a way out.
#
#   laptop --edge-- bastion --private-- devbox[1-4] --provider-- model
#
#   make docker-image
#   docker/compose.sh up -d
#   docker/compose.sh exec laptop codex-fleet -H all preflight
#   docker/compose.sh exec laptop codex-fleet -H all turn run 'say: I am {host}' --wait
#   docker/compose.sh down -v
#
# Each container makes its own key when it first starts. Only the public halves are shared.
# PROGRAMS is the folder that has Linux builds of codex-fleet and examples/testbed.

x-container: &container
  image: codex-fleet-devbox
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Older engines pass unknown names on to the machine's resolver, even from an internal network.
  dns: 127.0.0.1
  # With these they say at once that a stopped host has no address. Otherwise the lookup takes 10 s,
  # during which the bastion's sshd serves no other tunnel of the connection.
  dns_opt: ["ndots:1"]
  dns_search: .

x-devbox: &devbox
  <<: *container
  command: /opt/fleet/start-devbox.sh
  networks: [private, provider]
  volumes:
    - ./fleet:/opt/fleet:ro
    - authorized:/srv/authorized:ro
    - known:/srv/known

services:
  laptop:
    <<: *container
    hostname: laptop
    command: /opt/fleet/start-laptop.sh
    environment:
      CODEX_FLEET_INVENTORY: /opt/fleet/fleet.toml
    networks: [edge]
    volumes:
      - ${PROGRAMS:-../target/debug}/codex-fleet:/usr/local/bin/codex-fleet:ro
      - ./fleet:/opt/fleet:ro
      - authorized:/srv/authorized
      - known:/srv/known:ro

  bastion:
    <<: *container
    hostname: bastion
    networks: [edge, private]
    volumes:
      - authorized:/srv/authorized:ro
      - known:/srv/known

  devbox1: { <<: *devbox, hostname: devbox1 }
  devbox2: { <<: *devbox, hostname: devbox2 }
  devbox3: { <<: *devbox, hostname: devbox3 }
  devbox4: { <<: *devbox, hostname: devbox4 }

  model:
    <<: *container
    command: testbed model 0.0.0.0:8080
    networks: [provider]
    volumes:
      - ${PROGRAMS:-../target/debug}/examples/testbed:/usr/local/bin/testbed:ro

networks:
  edge: { internal: true }
  private: { internal: true }
  provider: { internal: true }

volumes:
  authorized:
  known:
