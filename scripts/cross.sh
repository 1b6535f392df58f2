# shellcheck shell=bash
# Building for another kind of machine. Source it after lib.sh.

# The compiler and the library must be of one release, which the solver does not see to.
CROSS_RUST=1.94.0
SYSROOT=$CACHE/libraries-arm64

# Has cargo take a compiler that can build for an architecture, as `uname -m` names it.
use_rust_for() {
	local target=$1-unknown-linux-gnu toolchain=$CACHE/rust-$1
	has_std() { [ -d "$(rustc --print target-libdir --target "$target")" ]; }
	lock_cache "rust-$1"
	# Where rustup cannot fetch the target, conda-forge has a compiler that matches its library.
	if ! has_std && [ ! -d "$toolchain" ] && ! rustup target add "$target" >/dev/null 2>&1; then
		command -v micromamba >/dev/null || die "Rust's $target is needed; run: rustup target add $target"
		say "Fetching Rust for $1"
		micromamba create --yes --quiet --prefix "$toolchain" --override-channels --channel conda-forge \
			"rust=$CROSS_RUST" "rust-std-$target=$CROSS_RUST" >&2
	fi
	has_std || export RUSTC=$toolchain/bin/rustc
}

# Unpacks the arm64 libraries of this machine's Debian release: together, and each by itself with
# its control files, which is how dpkg-shlibdeps reads them.
fetch_libraries() (
	# shellcheck disable=SC2034 # private_apt reads it.
	architecture=arm64 work=$(mktemp -d "$CACHE/.libraries.XXXXXX")
	trap 'rm -rf "$work"' EXIT
	cd "$work" || exit
	suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
	echo "deb [signed-by=$DEBIAN_KEYRING] $(debian_mirror) $suite main" | private_sources
	elf=libelf1t64
	[ "$suite" != bookworm ] || elf=libelf1
	private_apt apt-get -qq download libc6 libgcc-s1 "$elf" libelf-dev zlib1g zlib1g-dev libibverbs1 libibverbs-dev >&2
	mkdir -p out/packages out/all/usr/lib
	ln -s usr/lib out/all/lib
	for deb in *.deb; do
		dpkg-deb --raw-extract "$deb" "out/packages/${deb%%_*}"
		[[ $deb =~ ^(libc6|libgcc) ]] || dpkg --fsys-tarfile "$deb" | tar -C out/all --keep-directory-symlink -x
	done
	ln -sf libz.so.1 out/all/usr/lib/aarch64-linux-gnu/libz.so
	mv out "$SYSROOT"
)

# Sets the environment in which `make build` and cargo build for arm64, into $RELEASE.
use_arm64() {
	local libraries=$SYSROOT/all/usr/lib/aarch64-linux-gnu
	"$ROOT/scripts/setup.sh" build card
	use_rust_for aarch64
	[ -d "$SYSROOT" ] || fetch_libraries
	exec 9>&-
	export CARGO_TARGET_DIR=${RELEASE%/release}/arm64 CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu
	export CFLAGS_aarch64_unknown_linux_gnu="-I$SYSROOT/all/usr/include"
	export LIBBPF_SYS_LIBRARY_PATH_aarch64_unknown_linux_gnu=$libraries
	export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
	export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS="-L $libraries -C link-arg=-Wl,--allow-shlib-undefined"
	export CROSS_CC="aarch64-linux-gnu-gcc $CFLAGS_aarch64_unknown_linux_gnu -L$libraries -Wl,--allow-shlib-undefined"
}
