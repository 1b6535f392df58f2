#!/usr/bin/env bash
# Runs the guest tests: each row of the tables below is one boot.
# Usage: test.sh [--more | --fetch | FILTER...]
# With filters, the rows of both tables that have one of them run. --fetch only fills the cache.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

# Two NUMA nodes, each a socket with one core of two CPUs.
numa="--cpus 4,sockets=2,threads=2"
for node in 0 1; do
	numa+=" --qemu -object --qemu memory-backend-ram,id=m$node,size=1G"
	numa+=" --qemu -numa --qemu node,memdev=m$node,cpus=$((2 * node))-$((2 * node + 1))"
done

# One CPU, and a small second node that has none.
tiered="--icount"
tiered+=" --qemu -object --qemu memory-backend-ram,id=m0,size=1920M --qemu -numa --qemu node,memdev=m0,cpus=0"
tiered+=" --qemu -object --qemu memory-backend-ram,id=m1,size=128M --qemu -numa --qemu node,memdev=m1"

# The kernel | the modules of tests/tests/guest | the machine.
boots="\
6.16|basics::|--cpus 1
6.18|basics::|--cpus 1
newest|basics::|--cpus 1
6.18|systemd:: --skip scx_loader|--cpus 2 --systemd
6.18|offload::an_arm_guest|--cpus 1 --card
6.18|large::|--cpus 2,maxcpus=512,sockets=256,cores=2
6.18|basics:: enclaves:: faults::|--cpus 4
6.18|cgroups:: engine:: swap:: tools:: outside::the_example ::smp::|--cpus 2 --device virtio-rng-pci,max-bytes=64,period=10
6.18|topology::|$numa
6.18|soak:: --nocapture|--cpus 3 --device virtio-rng-pci,max-bytes=256,period=100
6.18|shape::disks shape::links shape::profiles wake::bounds wake::shim|--icount
6.18|limits::cpu limits::journal limits::memory limits::operators|--icount
6.18|memtier::safety memtier::commands|$tiered
6.18|::kernels::|$tiered
6.18|policies:: offload:: --skip an_arm_guest|--icount
6.12|old_kernel:: limits::kernels::trimtabs|$tiered"
# What is too slow for each change: tests that need another long build, and repeats on other kernels.
more="\
6.18|systemd::scx_loader|--cpus 2 --systemd
6.18|outside::a_build_by_cargo|--cpus 2
6.16|basics:: faults::a_free|--cpus 4
newest|basics:: faults::a_free|--cpus 4
6.16|cgroups::|--cpus 2
newest|cgroups:: swap::every|--cpus 2
6.12|::kernels::|$tiered
6.16|::kernels::|$tiered
newest|::kernels::|$tiered"
if [ "$*" = --more ]; then
	boots=$more
elif [ $# -gt 0 ] && [ "$*" != --fetch ]; then
	boots=$(grep -F "${@/#/-e}" <<<"$boots"$'\n'"$more") || die "no boot mentions $*"
fi

fetch() {
	cut -d'|' -f1 <<<"$boots" | sort -u | xargs -n 1 "$ROOT/scripts/guest/kernel.sh"
	"$ROOT/scripts/guest/rootfs.sh"
	[[ $boots != *--card* ]] || "$ROOT/scripts/guest/kernel.sh" 6.12 arm64
}
if [ "$*" = --fetch ]; then
	fetch >/dev/null
	exit
fi

# Kernels and the disk are fetched while the rest is built.
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
fetch >/dev/null &
extras=()
[[ $boots != *::scx_loader* ]] || extras+=(loader)
[[ $boots != *::a_build_by_cargo* ]] || extras+=(cargo)
files=$("$ROOT/scripts/test-files.sh" "${extras[@]}")
wait $!
[[ $boots != *--card* ]] || "$ROOT/scripts/guest/card.sh"

boot() {
	local kernel modules machine options=()
	IFS='|' read -r kernel modules machine <<<"$1"
	[[ ! $modules =~ systemd::|outside:: ]] || options+=(--bin "$files-installed/.")
	# Page-table isolation has the emulator flush its TLB at each system call, and retpolines slow
	# its jumps. The one-CPU basic boots keep them, and so does the soak, which prints figures.
	[[ $modules = basics:: || $modules = soak::* ]] || options+=(--append "pti=off spectre_v2=off")
	say "Linux $kernel, ${machine%% --qemu*}: $modules"
	# shellcheck disable=SC2086 # The machine and the modules are lists of words.
	"$ROOT/scripts/guest.sh" --kernel "$kernel" $machine --bin "$files/." "${options[@]}" --timeout 2400 -- \
		env SOAK_SECONDS="${SOAK_SECONDS:-120}" SEED="${SEED:-1}" \
		guest-tests --test-threads 1 $modules </dev/null || echo "$kernel $modules" >>"$logs/failed"
}

# A guest that counts instructions cannot tell how fast it runs. So those use what CPU time the
# others leave, two at a time, and are printed at the end.
export -f boot say
export files logs
# shellcheck disable=SC2016 # The inner shell expands these.
sed -n '/--icount/p' <<<"$boots" |
	chrt --idle 0 xargs -r -d '\n' -n 1 -P 2 bash -c 'boot "$1" >"$logs/$$.log" 2>&1' boot &
while read -r row; do
	[[ $row = *--icount* ]] || boot "$row"
done <<<"$boots"
say "Waiting for the instruction-counted guests"
wait $!
find "$logs" -name '*.log' -exec cat {} +
[ ! -e "$logs/failed" ] || die "these boots failed:"$'\n'"$(cat "$logs/failed")"
