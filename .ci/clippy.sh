#!/bin/sh
# As Cargo's RUSTC_WORKSPACE_WRAPPER, has clippy compile each of our targets and refuse any warning.
exec clippy-driver "$@" --deny warnings
