#!/usr/bin/env bash
# Every linter. The BPF C is compiled with -Wall -Werror in each build, clippy's included.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

cd "$ROOT"
say "rustfmt, clang-format and shellcheck"
cargo fmt --all --check
cargo fmt --manifest-path cluster/Cargo.toml --check
cargo fmt --manifest-path examples/my-policy/Cargo.toml --check
cargo fmt --manifest-path userspace/engine/fuzz/Cargo.toml --check
git ls-files -z '*.c' '*.h' | xargs -0 clang-format-19 --dry-run -Werror
git grep -lzE '^(#!.*sh|# shellcheck shell=.*)$' | xargs -0 shellcheck --external-sources
cc -fsyntax-only -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -Iuserspace/hint/include userspace/verbs/*.c
(cd bpf/bench && cc -fsyntax-only @flags -Wall -Werror -I. machine.c)
say "clippy"
cargo clippy --release --workspace --all-targets --test guest -- -D warnings
cargo clippy --manifest-path examples/my-policy/Cargo.toml --all-targets --target-dir "$OUTSIDE" -- -D warnings
cargo clippy --locked --manifest-path cluster/Cargo.toml --all-targets --test cluster \
	--target-dir "$RELEASE/../cluster" -- -D warnings
