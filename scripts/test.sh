#!/usr/bin/env bash
# Runs the guest tests: each row of the table below is one boot.
# Usage: test.sh [FILTER...]   With filters, only the rows whose text has one of them run.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

# Two NUMA nodes, each a socket with one core of two CPUs.
numa="--cpus 4,sockets=2,threads=2"
for node in 0 1; do
	numa+=" --qemu -object --qemu memory-backend-ram,id=m$node,size=1G"
	numa+=" --qemu -numa --qemu node,memdev=m$node,cpus=$((2 * node))-$((2 * node + 1))"
done

# The kernel | the modules of tests/tests/guest | the machine.
boots="\
6.12|old_kernel::|--cpus 1
6.16|basics::|--cpus 1
6.18|basics::|--cpus 1
newest|basics::|--cpus 1
6.16|basics:: faults::a_free|--cpus 4
6.18|basics:: enclaves:: faults::|--cpus 4
newest|basics:: faults::a_free|--cpus 4
6.16|cgroups::|--cpus 2
6.18|cgroups:: engine:: swap:: tools:: outside::|--cpus 2
newest|cgroups::weights_and swap::every|--cpus 2
6.18|policies::|--icount
6.18|topology::|$numa
6.18|large::|--cpus 2,maxcpus=512,sockets=256,cores=2
6.18|systemd::|--cpus 2 --systemd"

files=$("$ROOT/scripts/test-files.sh")
failed=()
while IFS='|' read -r kernel modules machine; do
	[ $# = 0 ] || grep -qF "${@/#/-e}" <<<"$kernel $modules" || continue
	say "Linux $kernel, ${machine%% --qemu*}: $modules"
	# shellcheck disable=SC2086 # The machine and the modules are lists of words.
	"$ROOT/scripts/guest.sh" --kernel "$kernel" $machine --bin "$files/." --timeout 1200 -- \
		guest-tests --test-threads 1 $modules </dev/null || failed+=("$kernel $modules")
done <<<"$boots"
[ ${#failed[@]} = 0 ] || die "these boots failed: $(printf '\n  %s' "${failed[@]}")"
