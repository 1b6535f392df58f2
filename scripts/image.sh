#!/usr/bin/env bash
# Builds the container image with buildah, on stand-ins for its two bases, and runs its programs.
# The stand-ins are Debian 13 from mmdebstrap, and the first has this machine's Rust.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

"$ROOT/scripts/setup.sh" guest image
mkdir -p "$CACHE"
work=$(mktemp -d "$CACHE/.image.XXXXXX")
trap 'as_root rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"

# Neither needs a daemon, a namespace or a file system of its own.
buildah() {
	as_root env BUILDAH_ISOLATION=chroot buildah --root "$work/store" --runroot "$work/run" --storage-driver vfs "$@"
}

say "Making the stand-ins"
as_root mmdebstrap --quiet --variant=apt --keyring="$DEBIAN_KEYRING" --include=ca-certificates \
	trixie "$work/debian.tar" "$(debian_mirror)" >&2
base=$(buildah from scratch)
buildah add --quiet "$base" "$work/debian.tar" /
# The mirror may have a certificate that only this machine trusts.
buildah copy --quiet "$base" /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
buildah commit --quiet "$base" run-base >/dev/null
for part in bin lib; do buildah copy --quiet "$base" "$(rustc --print sysroot)/$part" "/usr/local/$part"; done
buildah commit --quiet --rm "$base" build-base >/dev/null

say "Building the image"
for manifest in Cargo.toml cluster/Cargo.toml; do cargo fetch --quiet --locked --manifest-path "$ROOT/$manifest"; done
mkdir "$work/cargo"
cp -a "${CARGO_HOME:-$HOME/.cargo}"/registry "$work/cargo/"
for config in "${CARGO_HOME:-$HOME/.cargo}"/config*; do [ ! -f "$config" ] || cp "$config" "$work/cargo/"; done
buildah build --pull-never --volume "$work/cargo:/root/.cargo" --build-arg BUILD_BASE=localhost/build-base \
	--build-arg RUN_BASE=localhost/run-base --file "$ROOT/cluster/Containerfile" --tag trimtab "$ROOT" >&2

say "Running its programs"
container=$(buildah from --pull-never localhost/trimtab)
buildah copy --quiet "$container" "$ROOT/policies/rules.toml" /
buildah run "$container" trimtab check /rules.toml | grep -F '[[sched.class]]'
buildah run "$container" trimtab-kube --help | grep -w controller

# The daemon loads BPF, so it runs in a guest.
as_root tar -C "$(buildah mount "$container")" -cf "$work/image.tar" .
# shellcheck disable=SC2016 # The guest's shell expands this.
"$ROOT/scripts/guest.sh" --icount --bin "$work/image.tar" -- sh -ec '
	mkdir /var/tmp/image && cd /var/tmp/image && tar -xf /usr/local/bin/image.tar
	for folder in dev proc sys; do mount --rbind /$folder $folder; done
	chroot . trimtab run &
	until chroot . trimtab status 2>/dev/null; do kill -0 $! && sleep 0.2 || exit 1; done
	grep enabled /sys/kernel/sched_ext/state
	kill $! && wait $!
	grep disabled /sys/kernel/sched_ext/state' </dev/null
say "The image works"
