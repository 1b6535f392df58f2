#!/usr/bin/env bash
# Builds trimtab-agent as a static program, and prints its path.
# Usage: agent.sh [x86_64|aarch64]   The default is this machine's own kind.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/cross.sh
. "$ROOT/scripts/cross.sh"

architecture=${1:-$(uname -m)}
[[ $architecture =~ ^(x86_64|aarch64)$ ]] || die "'$architecture' is not supported; choose x86_64 or aarch64"
target=$architecture-unknown-linux-gnu
flags="-C target-feature=+crt-static -C strip=debuginfo"
cd "$ROOT"

if [ "$architecture" != "$(uname -m)" ]; then
	flags+=" -C linker=$architecture-linux-gnu-gcc"
	use_rust_for "$architecture"
fi

build=${RELEASE%/release}/agent-$architecture
RUSTFLAGS=$flags cargo build --quiet --release --locked --package trimtab-agent --target "$target" \
	--target-dir "$build" >&2
echo "$build/$target/release/trimtab-agent"
