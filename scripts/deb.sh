#!/usr/bin/env bash
# Packs a finished build as a .deb in the build folder, and prints its path.
# Usage: deb.sh [REVISION [ARCHITECTURE]]   An x86-64 machine can also build and pack for arm64.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/cross.sh
. "$ROOT/scripts/cross.sh"

architecture=${2:-$(dpkg --print-architecture)} tools="" libraries=()
if [ "$architecture" != "$(dpkg --print-architecture)" ]; then
	[ "$architecture" = arm64 ] || die "'$architecture' is not supported; choose arm64, or leave it out"
	TRIMTAB_PROGRAMS=$("$ROOT/scripts/arm64.sh")
	export TRIMTAB_PROGRAMS DEB_HOST_ARCH=arm64 DEB_HOST_GNU_TYPE=aarch64-linux-gnu
	tools=aarch64-linux-gnu-
	for package in "$SYSROOT"/packages/*; do libraries+=("-S$package"); done
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tree=$work/tree
DESTDIR=$tree PREFIX=/usr "$ROOT/scripts/install.sh" 2>/dev/null
rm "$tree/usr/share/trimtab/installed"
mv "$tree"/usr/share/doc/trimtab/{LICENSE.md,copyright}
gzip -9n "$tree"/usr/share/man/man1/*
"${tools}strip" --strip-debug "$tree"/usr/bin/*

mkdir "$tree/DEBIAN" "$work/debian"
install -m 755 "$ROOT"/scripts/packaging/{postinst,prerm,postrm} "$tree/DEBIAN/"
touch "$work/debian/control"
depends=$(cd "$work" && dpkg-shlibdeps "${libraries[@]}" -O "$tree"/usr/bin/* 2>/dev/null)
version=$("$RELEASE/trimtab" --version | cut -d' ' -f2)-${1:-1}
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
	 Trimtab schedules tasks, sizes, warms and places containers, tiers memory, wakes
	 RDMA threads, shapes I/O and shares ports, by policies written in Rust that can be
	 swapped under load.
	 Scheduling needs Linux 6.12 or newer, with sched_ext.
CONTROL
package=$RELEASE/trimtab_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip --build "$tree" "$package" >/dev/null
echo "$package"
