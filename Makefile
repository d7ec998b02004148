# Each target first installs what it needs; tests/setup.sh lists that.

.PHONY: test demo soak docs lint lint-without-clippy rustfmt shellcheck awk python actionlint eslint tsc clippy setup linters
.PHONY: macos-check portable-test arm-test
.PHONY: toys-test docker-image docker-test dist dist-test bench

TOOLS = $(abspath $(or $(TESTBED_TOOLS),$(or $(CARGO_TARGET_DIR),target)/tools))

# A test spends much of its time waiting for processes, so more run at once than there are cores.
export RUST_TEST_THREADS ?= 4

# The whole suite, against real sshd and real Codex. ARGS narrows it: make test ARGS=preflight
# CODEX_TOYS=PROGRAM[:PROGRAM...] puts real releases of codex-toys in the place of their double.
test: setup
	cargo test --locked --no-fail-fast $(ARGS)

# The tests that involve codex-toys, against the real releases that CODEX_TOYS names.
toys-test: setup
	cargo test --locked --no-fail-fast -- --include-ignored toys --skip docker:: --skip engines::arm

# A preflight and a fan-out over a few hosts on this machine. It needs no account.
demo:
	@tests/setup.sh demo
	cargo build --locked --bins --examples
	@cargo run --locked --quiet --example testbed -- demo

# Faults at random points, as in the suite but until 1,000 have landed; then 2,000 cases of the model
# of repositories and edits. SOAK_SEED chooses others.
soak: setup
	SOAK_FAULTS=$${SOAK_FAULTS:-1000} cargo test --locked --test it jobs::soak -- --nocapture
	MODEL_CASES=$${MODEL_CASES:-2000} cargo test --locked --test it changes::model -- --nocapture

docs:
	cargo run --locked --quiet --bin codex-fleet -- manual commands >docs/commands.md
	cargo run --locked --quiet --bin codex-fleet -- manual errors >docs/errors.md

lint: lint-without-clippy clippy

lint-without-clippy: rustfmt shellcheck awk python actionlint eslint tsc

rustfmt: linters
	cargo fmt --all --check

shellcheck: linters
	git ls-files -z --cached --others --exclude-standard '*.sh' .ci/run | xargs -0 shellcheck

python: linters
	"$(TOOLS)/mcp-client/bin/ruff" check --no-cache tests/mcp-client
	"$(TOOLS)/mcp-client/bin/ruff" format --no-cache --check tests/mcp-client
	PYTHONPATH="$(TOOLS)/mcp-client" python3 -m mypy --strict --cache-dir target/mypy tests/mcp-client

actionlint: linters
	env PATH="$$PATH:$(TOOLS)/actionlint/bin" actionlint

# NODE_PATH lets Debian's eslint find its modules under a Node that is not Debian's.
eslint: linters
	NODE_PATH=/usr/share/nodejs eslint --format unix --ext .js,.mjs src/web/assets src/toybox/scripts/js

tsc: linters
	tsc --project src/web/jsconfig.json
	tsc --project src/toybox/scripts/js/jsconfig.json

awk: linters
	CODEX_FLEET_WORKSPACE= SINCE= LINKED= gawk --posix --lint=fatal -f src/ops/usage.awk </dev/null

clippy: linters
	cargo clippy --locked --all-targets -- --deny warnings

# All that `cargo test` needs.
setup:
	@tests/setup.sh test

linters:
	@tests/setup.sh lint

# The image and the programs that docker/compose.yaml needs. BASE names another base image.
docker-image:
	@tests/setup.sh docker
	docker/build.sh
	cargo build --locked --bins --examples

# That fleet through its bastion, with partitions, stops and restarts in the middle of turns.
docker-test:
ifeq ($(shell docker info >/dev/null 2>&1 && echo up),up)
	@$(MAKE) --no-print-directory docker-image
	cargo test --locked --test it -- --ignored --skip docker::dist $(or $(ARGS),docker::)
else
	@echo "note: the Docker tests did not run, since no engine answers"
endif

# Type-checks the program for macOS, on Linux.
macos-check:
	@tests/setup.sh macos
	.ci/cross.sh macos

# The tests that need no fleet, and so also run on macOS.
portable-test:
	cargo test --locked --lib -p codex-fleet
	cargo test --locked --test it -- structure:: inventory::load:: inventory::select:: inventory::disable::

# Builds for Linux on Arm, and runs `install` and a turn's runner under qemu. It needs Linux 6.7.
arm-test:
	@tests/setup.sh arm
	program=$$(.ci/cross.sh arm) && CODEX_FLEET_ARM=$$program cargo test --locked --test it -- --ignored engines::arm

# The release archive for this machine, in target/dist.
dist:
	@.ci/dist.sh pack

# Checks the archive, and installs its program on a container that has no C library.
dist-test:
	@tests/setup.sh dist-test
	CODEX_FLEET_ARCHIVE=$$(.ci/dist.sh pack) cargo test --locked --test it -- --ignored docker::dist

# The release build beside its peers, on a quiet machine. make bench ARGS='--small exec'
bench:
	@tests/setup.sh bench
	folder=$$(.ci/dist.sh build --bins --examples) && TESTBED_TOOLS="$(TOOLS)" "$$folder/examples/testbed" bench $(ARGS)
