#!/usr/bin/env bash
# Gathers what the guest tests need beside the binaries, and prints the folder.
# Usage: test-files.sh [packages] [loader] [cargo] [runtimes]   These add the .deb and `make install`,
# scx_loader, a build by `cargo install`, and a Go program.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

cd "$ROOT"
files=$RELEASE/guest-files
# Each boot copies its files in, so the large ones that few tests need are kept apart.
installed=$files-installed
rm -rf "$files" "$installed" && mkdir -p "$files" "$installed"

strip --strip-debug -o "$files/guest-tests" "$(guest_tests)"
cp "$(scripts/agent.sh)" "$RELEASE"/{workers-first,lock-holders,quiet-siblings} "$files/"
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
if [[ " $* " = *" runtimes "* ]]; then
	# Go has read cpu.max since 1.25, and Debian 13's is older.
	[ -d "$CACHE/go" ] ||
		micromamba create --yes --quiet --prefix "$CACHE/go" --override-channels --channel conda-forge go-nocgo=1.25 >&2
	CGO_ENABLED=0 env -u GOROOT "$CACHE/go/bin/go" build -o "$installed/go-procs" tests/go-procs.go
fi
cp scripts/bpftrace/*.bt "$(scripts/released.sh)"/* "$files/"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [[ " $* " = *" packages "* ]]; then
	say "Packaging"
	for revision in 1 2; do mv "$(scripts/deb.sh "$revision")" "$installed/"; done
	cp "$(scripts/released.sh deb)" "$installed/"
	make --silent install DESTDIR="$work/root"
	tar -C "$work/root" --owner 0 --group 0 -cf "$installed/make-install.tar" usr
fi

# A repository of the files as they are now, committed or not. Both builds below take it as any
# user would, from a folder that has none of the checkout's cargo settings.
mkdir "$work/trimtab"
git ls-files -z --cached --others --exclude-standard |
	tar --null --ignore-failed-read -T - -c | tar -C "$work/trimtab" -x
git -C "$work/trimtab" init -q
git -C "$work/trimtab" add .
git -C "$work/trimtab" -c user.name=test -c user.email=test@localhost commit -q -m test
cd "$work"

say "Building and testing what new-policy writes, and the release's example"
new_policy() { "$RELEASE/trimtab" new-policy --git "file://$work/trimtab" "$@" >/dev/null; }
new_policy my-policy
mkdir my-policy/src/bin
cp trimtab/tests/released/dabb856/my-policy.rs my-policy/src/bin/rebuilt-policy.rs
for subsystem in limits memtier wake shape steer warm place; do
	new_policy --subsystem $subsystem $subsystem
	cp $subsystem/src/main.rs my-policy/src/bin/$subsystem.rs
done
# With the project's versions, most dependencies are those that the release's programs were built with.
cp trimtab/Cargo.lock my-policy/
(cd my-policy && cargo test --quiet --target-dir "$OUTSIDE" >&2 && cargo build --quiet --target-dir "$OUTSIDE")
for name in my-policy rebuilt-policy; do strip -o "$files/$name" "$OUTSIDE/debug/$name"; done

if [[ " $* " = *" cargo "* ]]; then
	say "Running cargo install --git"
	# Sharing the build folder saves compiling the dependencies again.
	BPF_CLANG=$ROOT/scripts/bpf-clang CARGO_TARGET_DIR=${RELEASE%/release} cargo install --quiet --locked \
		--git "file://$work/trimtab" --root "$work/cargo" trimtab >&2
	cp -r cargo/bin "$installed/by-cargo"
	# Installing moved the programs out of the build folder.
	(cd "$ROOT" && make --silent build >&2)
fi
echo "$files"
