#!/usr/bin/env bash
# Copies a finished build into DESTDIR and PREFIX, or with --remove takes it out again.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

prefix=${PREFIX:-/usr/local}
top=${DESTDIR:-}$prefix
packaging=$ROOT/scripts/packaging
# Those of another architecture, for a package.
programs=${TRIMTAB_PROGRAMS:-$RELEASE}
manifest=$top/share/trimtab/installed

if [ "${1:-}" = --remove ]; then
	[ -f "$manifest" ] || die "Trimtab is not installed under $top"
	if [ -z "${DESTDIR:-}" ]; then
		[ ! -d /run/systemd/system ] || systemctl disable --now trimtab.service
		"$top/bin/trimtab" loader return
	fi
	(cd "$top" && xargs -d '\n' rm -f <"$manifest")
	rm "$manifest"
	find "$top/lib/trimtab" "$top/share/trimtab" "$top/share/doc/trimtab" -type d -empty -delete
	exit
fi

[ -x "$RELEASE/trimtab" ] || die "there is no build; run make first"
made=$(mktemp -d)
trap 'rm -rf "$made"' EXIT
"$RELEASE/trimtab" generate "$made"
sed "s|@BINDIR@|$prefix/bin|" "$packaging/trimtab.service" >"$made/trimtab.service"

# put MODE DESTINATION FILE...   A destination that ends in a slash is a folder.
put() {
	local file name
	for file in "${@:3}"; do
		name=$2
		[[ $name != */ ]] || name+=$(basename "$file")
		install -D -m "$1" "$file" "$top/$name"
		echo "$name" >>"$made/installed"
	done
}

put 755 bin/ "$programs"/{trimtab,scx_trimtab,trimtab-agent}
put 644 lib/systemd/system/ "$made/trimtab.service"
put 644 lib/trimtab/ "$programs/libtrimtab_verbs.so"
put 644 include/ "$ROOT"/userspace/hint/include/*.h
put 644 share/man/man1/ "$made"/*.1
put 644 share/zsh/vendor-completions/ "$made"/_*
put 644 share/fish/vendor_completions.d/ "$made"/*.fish
for name in trimtab scx_trimtab; do
	put 644 "share/bash-completion/completions/$name" "$made/$name.bash"
done
put 755 share/trimtab/bpftrace/ "$ROOT"/scripts/bpftrace/*.bt
put 644 share/trimtab/ "$packaging"/{alerts.yml,grafana.json}
put 644 share/doc/trimtab/ "$ROOT"/docs/*.{md,svg,png} "$ROOT/LICENSE.md"
put 644 share/doc/trimtab/examples/ "$ROOT"/policies/[a-z]*.toml
install -m 644 "$made/installed" "$manifest"
say "Installed under $top"
