#!/usr/bin/env bash
# Builds the guest's Debian 13 root disk in the cache and prints its path.
# The disk holds the packages named in the file beside this one, and is rebuilt when that changes.
# Usage: rootfs.sh [bench]   With "bench" it also holds those of packages-bench.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

packages=("$ROOT/scripts/guest/packages" ${1:+"$ROOT/scripts/guest/packages-$1"})
image=$CACHE/rootfs-$(digest "${packages[@]}").ext4

lock_cache rootfs
if [ ! -f "$image" ]; then
	say "Building the guest's root disk (about a minute)"
	work=$(mktemp -d "$CACHE/.rootfs.XXXXXX")
	trap 'as_root rm -rf --one-file-system "$work"' EXIT
	chmod 755 "$work"
	as_root mmdebstrap --quiet --variant=apt --architectures=amd64 --keyring="$DEBIAN_KEYRING" \
		--include="$(cat "${packages[@]}" | paste -sd,)" trixie "$work/tree" "$(debian_mirror)" >&2
	as_root mke2fs -q -t ext4 -d "$work/tree" "$work/image" 3G >&2
	as_root chown "$(id -u)" "$work/image"
	mv "$work/image" "$image"
fi
echo "$image"
