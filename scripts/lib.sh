# shellcheck shell=bash
# Shared by every script: where things are cached, how progress is shown, how to be root.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
CACHE=${TRIMTAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/trimtab}
RELEASE=${CARGO_TARGET_DIR:-$ROOT/target}/release
ARM64_RELEASE=${RELEASE%/release}/arm64/aarch64-unknown-linux-gnu/release
# Where programs are built that take Trimtab as another project would.
OUTSIDE=$CACHE/outside
DEBIAN_KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg
export ROOT CACHE RELEASE ARM64_RELEASE OUTSIDE DEBIAN_KEYRING
# Debian keeps mke2fs and depmod out of an ordinary user's PATH.
export PATH=$PATH:/usr/sbin:/sbin

say() { printf '==> %s\n' "$*" >&2; }

die() {
	printf 'error: %s\n' "$*" >&2
	exit 1
}

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	else
		command -v sudo >/dev/null || die "'$1' needs root, and sudo is not installed"
		sudo "$@"
	fi
}

# Prints the Debian mirror that this machine already uses.
debian_mirror() {
	local mirror=${DEBIAN_MIRROR:-}
	# shellcheck disable=SC2016 # $(REPO_URI) is apt's placeholder, not the shell's.
	[ -n "$mirror" ] || mirror=$(apt-get indextargets --format '$(REPO_URI)' \
		'Label: Debian' 'Identifier: Packages' 2>/dev/null | sed -n 1p)
	[ -n "$mirror" ] || die "apt knows no Debian mirror; run 'apt-get update' or set DEBIAN_MIRROR"
	printf '%s\n' "${mirror%/}"
}

# Runs an apt program on lists of its own in $work, so that the machine's are left alone.
# shellcheck disable=SC2154 # The caller sets $work, and may set $architecture.
private_apt() {
	"$1" -o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts=/dev/null \
		-o Dir::State::lists="$work/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$work/cache" \
		-o APT::Architecture="${architecture:-amd64}" -o APT::Architectures="${architecture:-amd64}" \
		-o APT::Sandbox::User= "${@:2}"
}

# Fetches those lists, for the sources that it reads.
private_sources() {
	mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
	cat >"$work/sources.list"
	private_apt apt-get -qq update >&2
}

# Serialises work on one cache entry, until the calling script exits.
lock_cache() {
	mkdir -p "$CACHE"
	exec 9>"$CACHE/.$1.lock"
	flock 9
}

# Prints a short digest of the named files, to key a cache entry on its recipe.
digest() { cat "$@" | sha256sum | cut -c1-12; }

# QEMU 7.2 crashes a guest with several CPUs when a tracepoint is switched on.
has_qemu() { qemu-system-x86_64 --version 2>/dev/null | grep -E 'version [1-9][0-9]\.' >/dev/null; }

# Builds the program that holds the guest tests, and prints its path.
guest_tests() {
	(cd "$ROOT" && cargo test --release --workspace --test guest --no-run --message-format json-render-diagnostics) |
		grep -oP '"executable":"\K[^"]*/guest-[^"]*'
}
