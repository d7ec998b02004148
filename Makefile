# Each target first installs what it needs; tests/setup.sh lists that.

.PHONY: test demo lint setup

# The whole suite, against real sshd and real Codex. ARGS narrows it: make test ARGS=preflight
test: setup
	cargo test --locked --no-fail-fast $(ARGS)
	@[ -n "$$CODEX_TOYS" ] || echo "note: no real codex-toys ran, only its double; set CODEX_TOYS to name one"

# A preflight and a fan-out over a few hosts on this machine. It needs no account.
demo:
	@tests/setup.sh demo
	cargo build --locked --bins
	@cargo run --locked --quiet --bin testbed -- demo

lint:
	@tests/setup.sh lint
	cargo fmt --all --check
	git ls-files -z --cached --others --exclude-standard '*.sh' .ci/run | xargs -0 shellcheck
	cargo clippy --locked --all-targets -- --deny warnings

# All that `cargo test` needs.
setup:
	@tests/setup.sh test
