# Each target first installs what it needs; tests/setup.sh lists that.

.PHONY: test demo soak docs lint rustfmt shellcheck python clippy setup linters

TOOLS = $(abspath $(or $(TESTBED_TOOLS),$(or $(CARGO_TARGET_DIR),target)/tools))

# The whole suite, against real sshd and real Codex. ARGS narrows it: make test ARGS=preflight
# CODEX_TOYS=PROGRAM[:PROGRAM...] puts real releases of codex-toys in the place of their double.
test: setup
	cargo test --locked --no-fail-fast $(ARGS)

# A preflight and a fan-out over a few hosts on this machine. It needs no account.
demo:
	@tests/setup.sh demo
	cargo build --locked --bins
	@cargo run --locked --quiet --bin testbed -- demo

# Faults at random points, as in the suite but until 1,000 have landed. SOAK_SEED chooses others.
soak: setup
	SOAK_FAULTS=$${SOAK_FAULTS:-1000} cargo test --locked --test it jobs::soak -- --nocapture

docs:
	cargo run --locked --quiet --bin codex-fleet -- manual commands >docs/commands.md
	cargo run --locked --quiet --bin codex-fleet -- manual errors >docs/errors.md

lint: rustfmt shellcheck python clippy

rustfmt: linters
	cargo fmt --all --check

shellcheck: linters
	git ls-files -z --cached --others --exclude-standard '*.sh' .ci/run | xargs -0 shellcheck

python: linters
	"$(TOOLS)/mcp-client/bin/ruff" check --no-cache tests/mcp-client
	"$(TOOLS)/mcp-client/bin/ruff" format --no-cache --check tests/mcp-client
	PYTHONPATH="$(TOOLS)/mcp-client" python3 -m mypy --strict --cache-dir target/mypy tests/mcp-client

clippy: linters
	CODEX_FLEET_WORKSPACE= SINCE= LINKED= gawk --posix --lint=fatal -f src/ops/usage.awk </dev/null
	cargo clippy --locked --all-targets -- --deny warnings

# All that `cargo test` needs.
setup:
	@tests/setup.sh test

linters:
	@tests/setup.sh lint
