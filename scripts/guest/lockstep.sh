#!/usr/bin/env bash
# Builds a QEMU whose counted CPUs run in lock step into the cache, and prints its path.
# It is Debian 13's source with rounds.h added, and takes the firmware of the installed QEMU.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

rounds=$ROOT/scripts/guest/rounds.h
program=$CACHE/lockstep-$(digest "$rounds")/qemu-system-x86_64

fetch() {
	mkdir -p source build
	echo "deb-src [signed-by=$DEBIAN_KEYRING] $(debian_mirror) trixie main" | private_sources
	private_apt apt-get -qq source --download-only qemu
	tar -xf qemu_*.orig.tar.xz -C source --strip-components=1
	tar -xOf qemu_*.debian.tar.xz debian/patches/{disable-pycotap,skip-unpack-edk2-blobs}.patch | patch -s -d source -p1
}

# Takes a file and a sed script, and fails if a new QEMU has moved the line.
edit() {
	local before
	before=$(digest "source/$1")
	sed -i "$2" "source/$1"
	[ "$(digest "source/$1")" != "$before" ] || die "QEMU's $1 has changed, and nothing matches: $2"
}

change() {
	local tcg=accel/tcg
	cp "$rounds" source/$tcg/
	edit $tcg/tcg-accel-ops-icount.h '/^void icount_handle_deadline/i extern int icount_lanes;\nvoid icount_skip_to(int64_t count);'
	edit $tcg/icount-common.c '/^bool icount_align_option/a #include "tcg-accel-ops-icount.h"\nint icount_lanes = 1;'
	edit $tcg/icount-common.c '/^int64_t icount_to_ns/,/^}/ s/return \(.*\);/return (\1) \/ icount_lanes;/'
	edit $tcg/icount-common.c '/^int64_t icount_round/,/^}/ s/return (count /return (count * icount_lanes /'
	# shellcheck disable=SC2016 # It is sed's last line.
	edit $tcg/icount-common.c '$a void icount_skip_to(int64_t count) { qatomic_set_i64(&timers_state.qemu_icount, MAX(count, timers_state.qemu_icount)); }'
	edit $tcg/tcg-accel-ops-rr.c '/^static void \*rr_cpu_thread_fn/i #include "rounds.h"'
	edit $tcg/tcg-accel-ops-rr.c 's/^\( *\)while (cpu && cpu_work_list_empty/\1if (icount_enabled() \&\& rr_cpu_count() > 1) lockstep_round(); else\n&/'
	edit target/i386/tcg/misc_helper.c '/void helper_pause/,/^}/ s/EXCP_INTERRUPT/EXCP_YIELD/'
}

lock_cache lockstep
if [ ! -x "$program" ]; then
	"$ROOT/scripts/setup.sh" lockstep
	say "Building QEMU with CPUs in lock step (about six minutes)"
	work=$(mktemp -d "$CACHE/.lockstep.XXXXXX")
	trap 'rm -rf "$work"' EXIT
	cd "$work"
	fetch >&2
	change
	cd build
	../source/configure --python=/usr/bin/python3 --target-list=x86_64-softmmu --without-default-features \
		--enable-tcg --enable-virtfs --enable-attr --disable-download --disable-debug-info \
		--disable-install-blobs --disable-werror --firmwarepath=/usr/share/qemu:/usr/share/seabios \
		-Dqom_cast_debug=false >/dev/null
	ninja --quiet qemu-system-x86_64 >&2
	# Away from its build tree, where it would look for firmware.
	mkdir -p "${program%/*}"
	mv qemu-system-x86_64 "$program"
fi
echo "$program"
