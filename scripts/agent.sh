#!/usr/bin/env bash
# Builds trimtab-agent as a static program, and prints its path.
# Usage: agent.sh [x86_64|aarch64]   The default is this machine's own kind.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

# The compiler and the library must be of one release, which the solver does not see to.
CROSS_RUST=1.94.0

architecture=${1:-$(uname -m)}
[[ $architecture =~ ^(x86_64|aarch64)$ ]] || die "'$architecture' is not supported; choose x86_64 or aarch64"
target=$architecture-unknown-linux-gnu
flags="-C target-feature=+crt-static -C strip=debuginfo"
cd "$ROOT"

has_std() { [ -d "$(rustc --print target-libdir --target "$target")" ]; }
if [ "$architecture" != "$(uname -m)" ]; then
	flags+=" -C linker=$architecture-linux-gnu-gcc"
	toolchain=$CACHE/rust-$architecture
	lock_cache "rust-$architecture"
	# Where rustup cannot fetch the target, conda-forge has a compiler that matches its library.
	if ! has_std && [ ! -d "$toolchain" ] && ! rustup target add "$target" >/dev/null 2>&1; then
		command -v micromamba >/dev/null || die "Rust's $target is needed; run: rustup target add $target"
		say "Fetching Rust for $architecture"
		micromamba create --yes --quiet --prefix "$toolchain" --override-channels --channel conda-forge \
			"rust=$CROSS_RUST" "rust-std-$target=$CROSS_RUST" >&2
	fi
	has_std || export RUSTC=$toolchain/bin/rustc
fi

build=${RELEASE%/release}/agent-$architecture
RUSTFLAGS=$flags cargo build --quiet --release --locked --package trimtab-agent --target "$target" \
	--target-dir "$build" >&2
echo "$build/$target/release/trimtab-agent"
