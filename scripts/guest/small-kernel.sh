#!/usr/bin/env bash
# Builds Debian's source of a series with the options in small.config, for kernel.sh.
# Usage: small-kernel.sh SERIES FOLDER

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

series=$1 out=$2 options=$ROOT/scripts/guest/small.config
"$ROOT/scripts/setup.sh" kernel
say "Building Linux $series with sched_ext (about ten minutes)"
work=$(mktemp -d "$CACHE/.source.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
echo "deb [signed-by=$DEBIAN_KEYRING] $(debian_mirror) trixie main" | private_sources
private_apt apt-get -qq download "linux-source-$series"
dpkg --fsys-tarfile linux-source-*.deb | tar -xO "./usr/src/linux-source-$series.tar.xz" | tar -xJ
cd "linux-source-$series"

make --silent allnoconfig KCONFIG_ALLCONFIG="$options"
# Kconfig drops an option in silence if what it depends on is off.
! grep '^CONFIG' "$options" | grep -vxFf .config || die "Linux $series did not take those options"
make --silent --jobs "$(nproc)" bzImage
mkdir -p "$out/modules"
cp arch/x86/boot/bzImage "$out/vmlinuz"
cp .config "$out/config"
make --silent kernelrelease >"$out/release"
