#!/usr/bin/env bash
# Installs what is missing on Debian 12 or 13. Elsewhere it lists what to install.
# Usage: setup.sh PART...   where a part is build, guest, card, cluster, image, lockstep, kernel, pstates, perfetto, lint or bench.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

has() { command -v "$1" >/dev/null; }
has_header() { cc -E -include "$1" -x c /dev/null >/dev/null 2>&1; }
has_clang() { "$ROOT/scripts/bpf-clang" --version >/dev/null 2>&1; }
has_meson() { /usr/bin/meson --version 2>/dev/null | grep -E '^(1\.([5-9]|[1-9][0-9])|[2-9])\.' >/dev/null; }
has_venv() { /usr/bin/python3 -c 'import ensurepip' 2>/dev/null; }
has_static_busybox() { has busybox && ! ldd "$(command -v busybox)" >/dev/null 2>&1; }

# A package, then the test that says that it is there. Tests of function also work off Debian.
missing=()
want() { "${@:2}" || missing+=("$1"); }

for part in "$@"; do
	case $part in
	build)
		has cargo || die "Rust is needed, version 1.91 or newer; install it with rustup"
		want build-essential has cc
		want pkg-config has pkg-config
		want libelf-dev has_header libelf.h
		want zlib1g-dev has_header zlib.h
		want libibverbs-dev has_header infiniband/verbs.h
		want clang-19 has_clang
		;;
	guest)
		want qemu-system-x86 has_qemu
		want mmdebstrap has mmdebstrap
		want debian-archive-keyring test -f "$DEBIAN_KEYRING"
		want busybox-static has_static_busybox
		want cpio has cpio
		want e2fsprogs has mke2fs
		want kmod has depmod
		want xz-utils has xz
		# For building scx schedulers and packages to test against.
		want libseccomp-dev has_header seccomp.h
		want protobuf-compiler has protoc
		want dpkg-dev has dpkg-shlibdeps
		want git has git
		;;
	card)
		want qemu-system-arm has qemu-system-aarch64
		want device-tree-compiler has fdtput
		want gcc-aarch64-linux-gnu has aarch64-linux-gnu-gcc
		want libc6-dev-arm64-cross test -f /usr/aarch64-linux-gnu/lib/libc.a
		;;
	cluster)
		want iproute2 has ip
		want openssl has openssl
		want procps has pgrep
		;;
	image) want buildah has buildah ;;
	lockstep)
		want meson has_meson
		want ninja-build has ninja
		want libglib2.0-dev pkg-config --exists glib-2.0
		want libattr1-dev has_header attr/attributes.h
		want libcap-ng-dev has_header cap-ng.h
		want libfdt-dev has_header libfdt.h
		want python3-venv has_venv
		want flex has flex
		want bison has bison
		want patch has patch
		;;
	kernel)
		want bc has bc
		want bison has bison
		want dwarves has pahole
		want flex has flex
		;;
	pstates) want acpica-tools has iasl ;;
	perfetto) want python3-venv has_venv ;;
	lint)
		want clang-format-19 has clang-format-19
		want shellcheck has shellcheck
		cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
		cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
		;;
	bench) want gnuplot-nox has gnuplot ;;
	*) die "there is no part '$part'; choose from build, guest, card, cluster, image, lockstep, kernel, pstates, perfetto, lint and bench" ;;
	esac
done
[ ${#missing[@]} -gt 0 ] || exit 0

os_release() { sed -n "s/^$1=//p" /etc/os-release | tr -d '"'; }
system=$(os_release ID)-$(os_release VERSION_ID)
if [ "$system" != debian-12 ] && [ "$system" != debian-13 ]; then
	echo "Install these, or what your distribution calls them, and run this again:" >&2
	printf '  %s\n' "${missing[@]}" >&2
	die "clang must be 18 or newer and QEMU 10 or newer; guests also need apt, and DEBIAN_MIRROR set"
fi

apt_install() {
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends "$@" >&2
}

say "Installing ${missing[*]}"
as_root apt-get update -q >&2 || say "Some package lists could not be refreshed; going on"
# Debian 12's own QEMU and meson are too old. Backports are used only where they are asked for by name.
mapfile -t newer < <(printf '%s\n' "${missing[@]}" | grep -E '^(qemu-system|meson)')
if [ "$system" = debian-12 ] && [ ${#newer[@]} -gt 0 ]; then
	if ! apt-cache policy | grep 'n=bookworm-backports' >/dev/null; then
		say "Adding bookworm-backports, for QEMU 10"
		echo "deb [signed-by=$DEBIAN_KEYRING] $(debian_mirror) bookworm-backports main" |
			as_root tee /etc/apt/sources.list.d/bookworm-backports.list >/dev/null
		as_root apt-get update -q >&2 || true
	fi
	apt_install -t bookworm-backports "${newer[@]}"
fi
apt_install "${missing[@]}"
