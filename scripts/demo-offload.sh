#!/usr/bin/env bash
# Runs the guest test in which an aarch64 guest manages an x86 one, and shows what it prints.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$(guest_tests)" "$work/guest-tests"
say "Booting an x86-64 host and an aarch64 card"
"$ROOT/scripts/guest.sh" --cpus 1 --card --bin "$work/guest-tests" -- guest-tests run \
	"$("$work/guest-tests" plan card | cut -d'|' -f5)"
