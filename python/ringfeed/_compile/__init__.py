"""Runs a user's unchanged data set in Rust. `docs/internals/compiling.md` describes the design."""
