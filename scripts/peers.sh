#!/usr/bin/env bash
# Builds programs of the scx project into the cache, unless they are there, and prints their paths.
# Usage: peers.sh [--cached] NAME...   With --cached it builds nothing.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

cached=""
[ "${1:-}" != --cached ] || { cached=1 && shift; }
lock_cache peers
for name in "$@"; do
	if [ ! -x "$CACHE/peers/bin/$name" ]; then
		[ -z "$cached" ] || continue
		say "Building $name (a few minutes)"
		# `trimtab loader` knows the scheduler names of this loader, whose speed does not matter.
		case $name in scx_loader | scxctl) crate=(--debug "$name@1.1.3") ;; *) crate=("$name") ;; esac
		BPF_CLANG=$ROOT/scripts/bpf-clang CARGO_TARGET_DIR=$CACHE/peers/build \
			cargo install --quiet --root "$CACHE/peers" "${crate[@]}" >&2
	fi
	echo "$CACHE/peers/bin/$name"
done
