#!/usr/bin/env bash
# Builds the guest's Debian 13 root disk in the cache and prints its path.
# The disk holds the packages named in the file beside this one, and is rebuilt when that changes.
# Usage: rootfs.sh [bench | arm64]   With "bench" it also holds those of packages-bench.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

packages=("$ROOT/scripts/guest/packages") architecture=amd64 options=(--variant=apt)
case ${1:-} in
bench) packages+=("$ROOT/scripts/guest/packages-bench") ;;
# This machine cannot run the packages' own scripts, so they are only unpacked.
arm64) architecture=arm64 options=(--variant=extract --include='?essential' --include=mawk) ;;
esac
image=$CACHE/rootfs-$architecture-$(digest "${packages[@]}").ext4

# The little that those scripts do and the tests need.
finish_by_hand() {
	as_root cp "$work/tree/usr/share/base-passwd/passwd.master" "$work/tree/etc/passwd"
	as_root cp "$work/tree/usr/share/base-passwd/group.master" "$work/tree/etc/group"
	as_root ln -s mawk "$work/tree/usr/bin/awk"
	as_root mkdir -p "$work"/tree/usr/local/bin
}

lock_cache rootfs
if [ ! -f "$image" ]; then
	say "Building the guest's root disk (about a minute)"
	work=$(mktemp -d "$CACHE/.rootfs.XXXXXX")
	trap 'as_root rm -rf --one-file-system "$work"' EXIT
	chmod 755 "$work"
	as_root mmdebstrap --quiet "${options[@]}" --architectures=$architecture --keyring="$DEBIAN_KEYRING" \
		--include="$(cat "${packages[@]}" | paste -sd,)" trixie "$work/tree" "$(debian_mirror)" >&2
	[ $architecture = amd64 ] || finish_by_hand
	as_root mke2fs -q -t ext4 -d "$work/tree" "$work/image" 3G >&2
	as_root chown "$(id -u)" "$work/image"
	mv "$work/image" "$image"
fi
echo "$image"
