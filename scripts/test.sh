#!/usr/bin/env bash
# Runs the guest tests, in the boots that they declare; tests/tests/guest/boots.rs has those.
# Usage: test.sh [--fetch | WORD...]
# A word is a part, "more" for all parts but main, or a piece of a kernel's, a boot's or a test's name.
# With none it runs the part main. --fetch only fills the cache for that. REPEAT=N runs each test N times.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

fetch() {
	printf '%s\n' "$@" | sort -u | xargs -n 1 "$ROOT/scripts/guest/kernel.sh"
	"$ROOT/scripts/guest/rootfs.sh"
}
if [ "$*" = --fetch ]; then
	fetch 6.12 6.16 6.18 newest >/dev/null
	exit
fi

tests=$(guest_tests)
boots=$("$tests" plan "$@")
column() { cut -d'|' -f"$1" <<<"$boots"; }

# Kernels and the disk are fetched while the rest is built.
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
# shellcheck disable=SC2046 # Each column is a list of words.
fetch $(column 1) >/dev/null &
# shellcheck disable=SC2046
files=$("$ROOT/scripts/test-files.sh" $(column 3))
wait $!
if [[ $boots = *--card* ]]; then
	"$ROOT/scripts/setup.sh" card
	"$ROOT/scripts/guest/card.sh"
fi
[[ $(column 1) != *-arm64* ]] || "$ROOT/scripts/arm64.sh" tests >/dev/null

# Prints a boot's whole output when it ends, so that two never mix.
boot() {
	local kernel name extras machine paths began=$SECONDS verdict=passed all=() files=$files
	IFS='|' read -r kernel name extras machine paths <<<"$1"
	[ -z "$extras" ] || machine+=" --bin $files-installed/."
	[[ $kernel != *-arm64 ]] || files=$ARM64_RELEASE/guest-files
	for _ in $(seq "${REPEAT:-1}"); do all+=("$paths"); done
	# shellcheck disable=SC2086,SC2068 # The machine and the paths are lists of words.
	"$ROOT/scripts/guest.sh" --kernel "$kernel" $machine --bin "$files/." --timeout $(((2400 + ${SOAK_SECONDS:-0}) * ${REPEAT:-1})) -- \
		env SOAK_SECONDS="${SOAK_SECONDS:-120}" SEED="${SEED:-1}" guest-tests run ${all[@]} \
		</dev/null >"$logs/$$" 2>&1 || { verdict=FAILED && echo "$kernel $name" >>"$logs/failed"; }
	printf '\n==> %s on Linux %s %s in %d s\n%s\n' "$name" "$kernel" $verdict $((SECONDS - began)) "$(cat "$logs/$$")"
}

# A guest that counts instructions uses one core, and cannot tell how fast it runs. So those take the
# CPU time that the others leave.
export -f boot
export files logs
say "Booting $(wc -l <<<"$boots") guests; each is printed when it ends"
# shellcheck disable=SC2016 # The inner shell expands this.
sed -nE '/--icount|--lockstep/p' <<<"$boots" | chrt --idle 0 xargs -r -d '\n' -n 1 -P "$(nproc)" bash -c 'boot "$1"' boot &
while read -r row; do
	[[ $row =~ --icount|--lockstep ]] || boot "$row"
done <<<"$boots"
wait $!
[ ! -e "$logs/failed" ] || die "these boots failed:"$'\n'"$(cat "$logs/failed")"
