#!/usr/bin/env bash
# Stands in for a SmartNIC: an aarch64 guest that runs trimtab-agent on an ivshmem device.
# It mounts the exports www and desk, writes a note in the second, and serves the first over HTTP.
# Usage: card.sh REGION SWITCH. It has power while the file SWITCH exists, until this is killed.
# With no arguments it only builds the card's boot files.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

kernel=$("$ROOT/scripts/guest/kernel.sh" 6.18-arm64)
initramfs=$RELEASE/card.cpio
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$work"' EXIT

if [ $# = 0 ]; then
	mkdir "$work"/{sys,proc,dev,www,desk,modules}
	index=10
	while read -r module; do
		xz -dcf "$module" >"$work/modules/$index.ko"
		index=$((index + 1))
	done < <(modprobe -d "$kernel" -S "$(cat "$kernel/release")" -a --show-depends 9p 9pnet_fd |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
	cp "$kernel/busybox" "$("$ROOT/scripts/agent.sh" aarch64)" "$work/"
	cat >"$work/init" <<-'INIT'
		#!/busybox sh
		/busybox mount -t sysfs sys /sys
		/busybox mount -t proc proc /proc
		/busybox mount -t devtmpfs dev /dev
		/busybox ip link set lo up
		/trimtab-agent --link pci:00:05.0 &
		for module in /modules/*; do /busybox insmod "$module"; done
		for name in www desk; do
			until /busybox mount -t 9p -o trans=unix /run/trimtab-agent/$name.sock /$name 2>/dev/null; do /busybox sleep 1; done
		done
		/busybox uname -m | /busybox dd of=/desk/note conv=fsync
		exec /busybox httpd -f -h /www
	INIT
	chmod +x "$work/init"
	(cd "$work" && find . | cpio --quiet -o -H newc) >"$initramfs"
	exit
fi

while true; do
	until [ -e "$2" ]; do sleep 0.1; done
	qemu-system-aarch64 -nodefaults -no-reboot -display none -nic none -machine virt -cpu neoverse-n1 -m 256M \
		-kernel "$kernel/vmlinuz" -initrd "$initramfs" -append "console=ttyAMA0 quiet cryptomgr.notests panic=-1" \
		-object "memory-backend-file,id=window,size=1M,share=on,mem-path=$1" \
		-device ivshmem-plain,memdev=window,addr=5 -serial file:/dev/stdout &
	while [ -e "$2" ]; do sleep 0.1; done
	kill -KILL $! || true
	wait $! 2>/dev/null || true
done
