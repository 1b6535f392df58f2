#!/usr/bin/env bash
# Runs benchmark suites in guests and prints their tables. With no arguments it runs them all.
# `trimtab-load bench --help` describes the suites.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

[ $# -gt 0 ] || set -- versus4 versus16 versus64 switching latency requests locks predict watching trials memcached daemon curve cores limits answers members limits4 batches pages cache store step offload ring wake wake4 disk link tails accelerator steer files calls warm place placing replicas inputs sizes cluster
peers=(scx_bpfland scx_lavd scx_cosmos scx_rustland scx_layered)
# The demo does not make a newcomer wait for the peers to build.
if [ "$*" = demo ] && [ -z "${PEERS:-}" ]; then
	paths=$("$ROOT/scripts/peers.sh" --cached "${peers[@]}")
	[ "$(grep -c . <<<"$paths")" = ${#peers[@]} ] ||
		say "To compare with five scx schedulers too, run 'make demo PEERS=1' (20 minutes more, once)"
elif grep -qwE 'versus(4|16|64)|switching|latency|requests|memcached|daemon|curve|cores|wake|demo' <<<"$*"; then
	paths=$("$ROOT/scripts/peers.sh" "${peers[@]}")
fi
options=(--memory 4G --timeout 7200)
while read -r path; do [ -z "$path" ] || options+=(--bin "$path"); done <<<"${paths:-}"

counted=()
for suite in "$@"; do [[ $suite =~ ^(versus[0-9]+|predict|limits4|wake4|steer|files|calls|warm|place|placing|replicas|accelerator|trials|cores|step|ring|cluster)$ ]] || counted+=("$suite"); done
out=$RELEASE/bench
if [ ${#counted[@]} -gt 0 ]; then
	say "Booting Linux 6.18 on one instruction-counted CPU"
	"$ROOT/scripts/guest.sh" "${options[@]}" --icount --out "$out" -- trimtab-load bench "${counted[@]}"
fi
# VERSUS takes the options of that suite, as in "--under EEVDF,fair --only hackbench".
versus() {
	say "Booting Linux 6.18 on CPUs in lock step: $1"
	# shellcheck disable=SC2086 # Lists of words.
	"$ROOT/scripts/guest.sh" "${options[@]}" --timeout 36000 --lockstep --servers --cpus $1 -- \
		trimtab-load bench versus ${VERSUS:-${2:-}}
}
[[ " $* " != *" versus4 "* ]] || versus 4
[[ " $* " != *" versus16 "* ]] || versus "16,sockets=2,threads=2 --node 2G,cpus=0-7 --node 2G,cpus=8-15"
[[ " $* " != *" versus64 "* ]] ||
	versus "64,sockets=2,threads=2 --node 2G,cpus=0-31 --node 2G,cpus=32-63" "--under EEVDF,fair --only pipes,crowded --company alone"
for suite in predict steer; do
	[[ " $* " = *" $suite "* ]] || continue
	say "Booting Linux 6.18 on 4 CPUs in lock step"
	"$ROOT/scripts/guest.sh" "${options[@]}" --lockstep --servers --cpus 4 --out "$out" -- trimtab-load bench $suite
done
if [[ " $* " = *" files "* ]]; then
	say "Booting Linux 6.18 on 10 CPUs in lock step"
	"$ROOT/scripts/guest.sh" "${options[@]}" --lockstep --cpus 10 --hub -- trimtab-load bench files
fi
if [[ " $* " = *" calls "* ]]; then
	say "Booting Linux 6.18 on 7 CPUs in lock step"
	"$ROOT/scripts/guest.sh" "${options[@]}" --lockstep --cpus 7 -- trimtab-load bench calls
fi
if [[ " $* " = *" warm "* ]]; then
	say "Booting Linux 6.18 with servers, on one instruction-counted CPU"
	"$ROOT/scripts/guest.sh" "${options[@]}" --icount --servers -- trimtab-load bench warm
fi
if [[ " $* " = *" place "* ]]; then
	say "Booting Linux 6.18 on four emulated nodes"
	"$ROOT/scripts/guest.sh" "${options[@]}" --servers --cpus 4,sockets=4 \
		--node 1G,cpus=0 --node 1G,cpus=1 --node 1G,cpus=2 --node 1G,cpus=3 -- trimtab-load bench place
fi
for suites in "limits answers" wake; do
	[[ " $* " = *" ${suites% *}4 "* ]] || continue
	say "Booting Linux 6.18 on 4 CPUs in lock step"
	# shellcheck disable=SC2086 # A list of words.
	"$ROOT/scripts/guest.sh" "${options[@]}" --lockstep --cpus 4 -- trimtab-load bench $suites
done
if [[ " $* " = *" accelerator "* ]]; then
	say "Booting Linux 6.18 with a crypto engine, in real time"
	"$ROOT/scripts/guest.sh" "${options[@]}" --cpus 1 --crypto -- trimtab-load bench accelerator
fi
if [[ " $* " = *" trials "* ]]; then
	say "Booting Linux 6.18 with servers, on one instruction-counted CPU"
	"$ROOT/scripts/guest.sh" "${options[@]}" --icount --servers -- trimtab-load bench trials
fi
if [[ " $* " = *" curve "* ]]; then
	gnuplot -e "data='$out/curve.dat'" "$ROOT/scripts/curve.gnuplot" >"$out/latency.svg"
	say "The plot is $out/latency.svg"
fi
if [[ " $* " = *" cores "* ]]; then
	say "Booting Linux 6.18 on two emulated cores of two CPUs"
	"$ROOT/scripts/guest.sh" "${options[@]}" --cpus 4,threads=2 -- trimtab-load bench cores
fi
if [[ " $* " = *" limits "* ]]; then
	gnuplot -e "data='$out/limits.dat'" "$ROOT/scripts/limits.gnuplot" >"$out/limits.svg"
	say "The plot is $out/limits.svg"
fi
if [[ " $* " = *" step "* ]]; then
	cargo build --quiet --release --locked --workspace --example step
	printf '\n%s\n\n' "The longest step of sol. Native."
	printf '%s\n' "| GiB | Batches | Median, ms | Longest, ms | Peak memory, MiB |" "|--:|--:|--:|--:|--:|"
	for gib in 10 100 1024; do "$RELEASE/examples/step" "$gib"; done
fi
for example in ring placing replicas; do
	[[ " $* " = *" $example "* ]] || continue
	cargo build --quiet --release --locked --workspace --example $example
	"$RELEASE/examples/$example"
done
[[ " $* " != *" cluster "* ]] || "$ROOT/scripts/cluster.sh" bench
