# Each target first installs what it needs; tests/setup.sh lists that.

.PHONY: test demo lint rustfmt shellcheck clippy setup linters

# The whole suite, against real sshd and real Codex. ARGS narrows it: make test ARGS=preflight
# CODEX_TOYS=PROGRAM[:PROGRAM...] puts real releases of codex-toys in the place of their double.
test: setup
	cargo test --locked --no-fail-fast $(ARGS)

# A preflight and a fan-out over a few hosts on this machine. It needs no account.
demo:
	@tests/setup.sh demo
	cargo build --locked --bins
	@cargo run --locked --quiet --bin testbed -- demo

lint: rustfmt shellcheck clippy

rustfmt: linters
	cargo fmt --all --check

shellcheck: linters
	git ls-files -z --cached --others --exclude-standard '*.sh' .ci/run | xargs -0 shellcheck

clippy: linters
	CODEX_FLEET_WORKSPACE= SINCE= LINKED= gawk --posix --lint=fatal -f src/ops/usage.awk </dev/null
	cargo clippy --locked --all-targets -- --deny warnings

# All that `cargo test` needs.
setup:
	@tests/setup.sh test

linters:
	@tests/setup.sh lint
