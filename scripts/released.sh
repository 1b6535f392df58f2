#!/usr/bin/env bash
# Builds programs from the source of release dabb856, which it takes from the git history.
# Usage: released.sh         caches its example policy and its agent, and prints their folder
#        released.sh deb     caches its package, as revision 0, and prints its path
#        released.sh check   compiles its own commands, agent and tests against today's libraries

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

COMMIT=dabb856
built=$CACHE/released-$COMMIT
lock_cache "released${1:-}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

unpack() {
	git -C "$ROOT" cat-file -e "$COMMIT^{commit}" 2>/dev/null || git -C "$ROOT" fetch --quiet --unshallow ||
		die "the tests need commit $COMMIT; run them in a clone that has the project's history"
	git -C "$ROOT" archive "$COMMIT" | tar -C "$work" -x
	cd "$work"
}

if [ "${1:-}" = check ]; then
	say "Compiling the release's programs against today's libraries"
	unpack
	sed -i -E 's|^members = .*|members = ["tests", "userspace/agent", "userspace/cli"]|' Cargo.toml
	sed -i -E "s|^(trimtab-.* path = \")|\1$ROOT/|" Cargo.toml
	cp "$ROOT/Cargo.lock" .
	cargo check --quiet --workspace --all-targets --test guest --target-dir "$OUTSIDE"
	exit
fi

if [ "${1:-}" = deb ]; then
	if [ ! -d "$built-deb" ]; then
		say "Building the release's package"
		unpack
		# Without optimising, it takes a fraction of the time.
		export CARGO_TARGET_DIR=$work/target CARGO_PROFILE_RELEASE_OPT_LEVEL=0
		make --silent build >&2
		install -D -t "$built-deb" "$(scripts/deb.sh 0)"
	fi
	echo "$built-deb"/*.deb
	exit
fi

if [ ! -d "$built" ]; then
	say "Building the release's example policy and agent"
	unpack
	# As a program of the agent's package it gets the release's lock file, and one build serves both.
	mkdir userspace/agent/src/bin "$work/out"
	cp examples/my-policy/src/main.rs userspace/agent/src/bin/released-policy.rs
	echo 'trimtab-policy.workspace = true' >>userspace/agent/Cargo.toml
	cargo build --quiet --package trimtab-agent --target-dir "$OUTSIDE" >&2
	strip -o out/released-agent "$OUTSIDE/debug/trimtab-agent"
	strip -o out/released-policy "$OUTSIDE/debug/released-policy"
	cp -r out "$built.new" && mv "$built.new" "$built"
fi
echo "$built"
