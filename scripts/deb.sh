#!/usr/bin/env bash
# Packs a finished build as a .deb in the build folder, and prints its path.
# Usage: deb.sh [REVISION]

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tree=$work/tree
DESTDIR=$tree PREFIX=/usr "$ROOT/scripts/install.sh" 2>/dev/null
rm "$tree/usr/share/trimtab/installed"
mv "$tree"/usr/share/doc/trimtab/{LICENSE.md,copyright}
gzip -9n "$tree"/usr/share/man/man1/*
strip --strip-debug "$tree"/usr/bin/*

mkdir "$tree/DEBIAN" "$work/debian"
install -m 755 "$ROOT"/scripts/packaging/{postinst,prerm,postrm} "$tree/DEBIAN/"
touch "$work/debian/control"
depends=$(cd "$work" && dpkg-shlibdeps -O "$tree"/usr/bin/* 2>/dev/null)
version=$("$RELEASE/trimtab" --version | cut -d' ' -f2)-${1:-1}
architecture=$(dpkg --print-architecture)
cat >"$tree/DEBIAN/control" <<-CONTROL
	Package: trimtab
	Version: $version
	Architecture: $architecture
	Maintainer: ${DEBFULLNAME:-The Trimtab project} <${DEBEMAIL:-root@localhost}>
	Installed-Size: $(du -sk "$tree/usr" | cut -f1)
	Depends: ${depends#shlibs:Depends=}
	Suggests: bpftool, bpftrace, libibverbs1
	Section: admin
	Priority: optional
	Description: live CPU, memory and I/O policies for a stock Linux kernel
	 Trimtab schedules tasks, sizes containers, tiers memory, wakes RDMA threads and
	 shapes I/O, by policies written in Rust that can be swapped under load.
	 Scheduling needs Linux 6.16 or newer.
CONTROL
package=$RELEASE/trimtab_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip --build "$tree" "$package" >/dev/null
echo "$package"
