#!/usr/bin/env bash
# Builds everything for arm64 on an x86-64 machine, and prints the folder.
# Usage: arm64.sh [tests]   With "tests" it also builds the guest tests, into guest-files there.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/cross.sh
. "$ROOT/scripts/cross.sh"

cd "$ROOT"
agent=$(scripts/agent.sh aarch64)
use_arm64
say "Building for arm64"
cargo build --release --locked --workspace
cp --remove-destination "$agent" "$ARM64_RELEASE/"
make --silent shim CC="$CROSS_CC" RELEASE="$ARM64_RELEASE" >&2
if [ "${1:-}" = tests ]; then
	mkdir -p "$ARM64_RELEASE/guest-files"
	aarch64-linux-gnu-strip --strip-debug -o "$ARM64_RELEASE/guest-files/guest-tests" "$(guest_tests)"
	cp "$RELEASE/guest-files/other-scheduler.o" "$ARM64_RELEASE/guest-files/"
fi
echo "$ARM64_RELEASE"
