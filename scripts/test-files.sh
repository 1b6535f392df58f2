#!/usr/bin/env bash
# Gathers what the guest tests need beside the binaries, and prints the folder.
# Usage: test-files.sh [loader] [cargo]   These add scx_loader, and a build by `cargo install`.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

cd "$ROOT"
files=$RELEASE/guest-files
# Each boot copies its files in, so the large ones that few tests need are kept apart.
installed=$files-installed
rm -rf "$files" "$installed" && mkdir -p "$files" "$installed"

cp "$(guest_tests)" "$files/guest-tests"
cp "$(scripts/agent.sh)" "$files/"
cc -O2 -std=c11 -D_DEFAULT_SOURCE -Wall -Wextra -Werror -pedantic -Iuserspace/hint/include \
	tests/hint-batch.c -o "$files/hint-batch"
cc -O2 -std=c11 -D_DEFAULT_SOURCE -Wall -Wextra -Werror -pedantic -Iuserspace/hint/include \
	tests/verbs-burst.c -o "$files/verbs-burst" -pthread -libverbs
scripts/bpf-clang -g -O2 -Wall -Werror -target bpf -c tests/other-scheduler.bpf.c \
	-o "$files/other-scheduler.o"
if [[ " $* " = *" loader "* ]]; then
	scripts/peers.sh scx_loader scxctl | xargs -d '\n' cp -t "$installed"
	strip "$installed"/*
fi
cp scripts/bpftrace/*.bt "$files/"

say "Packaging"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for revision in 1 2; do mv "$(scripts/deb.sh "$revision")" "$installed/"; done
make --silent install DESTDIR="$work/root"
tar -C "$work/root" --owner 0 --group 0 -cf "$installed/make-install.tar" usr

# A repository of the files as they are now, committed or not. Both builds below take it as any
# user would, from a folder that has none of the checkout's cargo settings.
mkdir "$work/trimtab"
git ls-files -z --cached --others --exclude-standard |
	tar --null --ignore-failed-read -T - -c | tar -C "$work/trimtab" -x
git -C "$work/trimtab" init -q
git -C "$work/trimtab" add .
git -C "$work/trimtab" -c user.name=test -c user.email=test@localhost commit -q -m test
cd "$work"
# Sharing the build folder saves compiling the dependencies again.
export CARGO_TARGET_DIR=${RELEASE%/release}

say "Building and testing a copy of the example policy"
cp -r trimtab/examples/my-policy .
sed -i "s|path = \"[^\"]*\"|git = \"file://$work/trimtab\"|" my-policy/Cargo.toml
(cd my-policy && cargo test --quiet --release >&2 && cargo build --quiet --release)
cp "$CARGO_TARGET_DIR/release/my-policy" "$files/"

if [[ " $* " = *" cargo "* ]]; then
	say "Running cargo install --git"
	BPF_CLANG=$ROOT/scripts/bpf-clang cargo install --quiet --locked --git "file://$work/trimtab" \
		--config=profile.release.package.{trimtab,trimtab-host}.opt-level=0 --root "$work/cargo" trimtab >&2
	cp -r cargo/bin "$installed/by-cargo"
	# Installing moved the programs out of the build folder.
	(cd "$ROOT" && make --silent build >&2)
fi
echo "$files"
