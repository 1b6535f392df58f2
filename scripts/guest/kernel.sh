#!/usr/bin/env bash
# Fetches a stock Debian kernel into the cache and prints its folder.
# Usage: kernel.sh SERIES[-KIND], where SERIES is like 6.18, or "newest". KIND is arm64, rt for
# PREEMPT_RT, or ext for a small kernel with sched_ext, built from Debian's source.
# The machine's own packages and apt lists are left alone.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

[[ ${1:?usage: kernel.sh SERIES} =~ ^([0-9]+\.[0-9]+|newest)(-(arm64|rt|ext))?$ ]] ||
	die "'$1' is no kernel series; try 6.18, newest, 6.18-arm64, 6.18-rt or 6.12-ext"
series=${BASH_REMATCH[1]} kind=${BASH_REMATCH[3]} architecture=amd64 flavour=amd64
dir=$CACHE/kernels/$1
case $kind in
arm64) architecture=arm64 flavour=arm64 ;;
rt) flavour=rt-amd64 ;;
ext) dir+=-$(digest "$ROOT/scripts/guest/small.config") ;;
esac
early=$ROOT/scripts/guest/initramfs-init
initramfs=$dir/initramfs-$(digest "$early").cpio

fetch() {
	local suite image release packages deb
	mkdir -p "$work/tree" "$work/out/modules"
	for suite in trixie trixie-backports; do
		echo "deb [arch=$architecture signed-by=$DEBIAN_KEYRING] $(debian_mirror) $suite main"
	done | private_sources

	# Point releases come and go, so take the series' latest.
	local wanted=${series//./\\.}
	[ "$series" != newest ] || wanted='[0-9]+\.[0-9]+'
	image=$(private_apt apt-cache pkgnames linux-image- |
		grep -E "^linux-image-$wanted(\.[0-9]+)?\+deb13(\.[0-9]+)?-${flavour}$" | sort -V | tail -n 1) ||
		die "Debian 13 and its backports have no kernel of series $series"
	release=${image#linux-image-}
	say "Fetching Linux $release"

	# Newer series split the image, the modules and the config into packages of their own.
	mapfile -t packages < <(private_apt apt-cache depends "$image" |
		sed -nE 's/^ *Depends: (linux-(binary|modules|base)-[0-9].*)/\1/p')
	[ "$architecture" = amd64 ] || packages+=(busybox-static)
	(cd "$work" && private_apt apt-get -qq download "$image" "${packages[@]}" >&2)
	for deb in "$work"/*.deb; do dpkg -x "$deb" "$work/tree"; done

	cp "$(find "$work/tree" -type f -name 'vmlinuz*' -print -quit)" "$work/out/vmlinuz"
	[ "$architecture" = amd64 ] || cp "$work/tree/usr/bin/busybox" "$work/out/"
	cp "$(find "$work/tree" -type f \( -name "config-$release" -o -name config \) -print -quit)" \
		"$work/out/config"
	mv "$(find "$work/tree" -type d -path "*/lib/modules/$release" -print -quit)" "$work/out/modules/"
	mkdir "$work/out/lib" && ln -s ../modules "$work/out/lib/modules"
	depmod -b "$work/out" "$release"
	echo "$release" >"$work/out/release"
}

# The root disk and the shared folders need modules, which an initramfs loads.
make_initramfs() {
	local tree=$work/initramfs busybox=$dir/busybox module index=0
	mkdir -p "$tree"/{bin,modules,dev,new}
	[ -f "$busybox" ] || busybox=$(command -v busybox)
	cp "$busybox" "$tree/bin/"
	install -m 755 "$early" "$tree/init"
	[ "$kind" = ext ] || while read -r module; do
		index=$((index + 1))
		xz -dcf "$module" >"$tree/modules/$(printf %02d $index).ko"
	done < <(modprobe -d "$dir" -S "$(cat "$dir/release")" -a --show-depends \
		virtio_pci virtio_blk virtio_console ext4 9p 9pnet_virtio |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
	(cd "$tree" && find . | cpio --quiet -o -H newc) >"$work/initramfs.cpio"
	mv "$work/initramfs.cpio" "$initramfs"
}

lock_cache "kernel-${dir##*/}"
mkdir -p "$CACHE/kernels"
work=$(mktemp -d "$CACHE/kernels/.work.XXXXXX")
trap 'rm -rf "$work"' EXIT
if [ ! -d "$dir" ]; then
	if [ "$kind" = ext ]; then "$ROOT/scripts/guest/small-kernel.sh" "$series" "$work/out" >&2; else fetch; fi
	mv "$work/out" "$dir"
fi
[ -f "$initramfs" ] || make_initramfs
ln -s "$(basename "$initramfs")" "$work/link"
# In one step, since another guest may be starting from it.
mv -T "$work/link" "$dir/initramfs"
echo "$dir"
