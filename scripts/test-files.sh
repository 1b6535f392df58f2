#!/usr/bin/env bash
# Gathers what the guest tests need beside the binaries, and prints the folder.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

cd "$ROOT"
files=$RELEASE/guest-files
rm -rf "$files" && mkdir -p "$files"

cp "$(cargo test --release --workspace --test guest --no-run --message-format json-render-diagnostics |
	grep -oP '"executable":"\K[^"]*/guest-[^"]*')" "$files/guest-tests"
cc -O2 -std=c11 -D_DEFAULT_SOURCE -Wall -Wextra -Werror -pedantic -Iuserspace/hint/include \
	tests/hint-batch.c -o "$files/hint-batch"
scripts/peers.sh scx_bpfland scx_loader scxctl | xargs -d '\n' ln -st "$files"
echo "$files"
