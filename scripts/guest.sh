#!/usr/bin/env bash
# Runs a command in a QEMU guest on a stock Debian kernel, and exits with its status.

# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

usage() {
	cat <<-TEXT
		Usage: scripts/guest.sh [OPTION...] [-- COMMAND...]
		Without a command it opens a shell. The guest has no network, and its disk is thrown away.

		  --kernel SERIES   6.12, 6.16, 6.18 (the default), any other series, or newest; with -rt
		                    for PREEMPT_RT, -arm64 after scripts/arm64.sh, or 6.12-ext with sched_ext
		  --cpus SPEC       a count (default 2), or QEMU's -smp form: 4,threads=2 or 2,maxcpus=512
		  --memory SIZE     default 2G
		  --icount          the clock counts instructions; one CPU by default, and several take turns
		  --lockstep        the same, but each CPU has a whole instruction a nanosecond; it builds a QEMU once
		  --instruction-ns N  with --icount, how long one takes: 1 (the default), 2, 4 or 8
		  --node SPEC       adds a NUMA node: its memory, then any CPUs, as in 1G,cpus=0-1; repeatable
		  --pstates         gives the CPUs three frequencies, which the kernel's governors choose from
		  --capacities LIST on arm64, each CPU's capacity, as in 446,446,1024,1024
		  --crypto          adds a virtio-crypto device that does 1,000 requests or 600 kB a second, in real time
		  --hub             adds two network cards that are joined to each other, and to nothing else
		  --device SPEC     adds a QEMU device; repeatable
		  --qemu ARG        passes one argument to QEMU; repeatable
		  --append TEXT     adds to the kernel's command line
		  --bin FILE        puts a file or folder in /usr/local/bin; repeatable
		  --servers         boots the larger disk, which has the programs that benchmarks run
		  --out FOLDER      receives what the command leaves in /host/out
		  --systemd         boots systemd and runs the command as a service
		  --card            adds a PCI device at 00:05.0 whose other end is an aarch64 guest that runs
		                    trimtab-agent and a web server, and has power while /host/card exists
		  --timeout SECS    has the kernel dump its tasks, prints the console and exits 124 after this long (default 600)
	TEXT
}

kernel=6.18 cpus="" shift_by=0 nodes=0 memory=2G limit=600 append="" out="" icount="" systemd="" card=""
qemu=qemu-system-x86_64 disk="" pstates="" capacities="" extra=() binaries=()
while [ $# -gt 0 ]; do
	case $1 in
	--icount) icount=1 ;;
	--lockstep) icount=1 && qemu=$("$ROOT/scripts/guest/lockstep.sh") ;;
	--servers) disk=bench ;;
	--pstates) pstates=1 ;;
	--crypto)
		extra+=(-object "cryptodev-backend-builtin,id=engine,throttle-ops=1000,throttle-bps=600000")
		extra+=(-device "virtio-crypto-pci,cryptodev=engine")
		# The kernel would rather use the CPU's own instructions.
		append+=" module_blacklist=aesni_intel"
		;;
	--hub)
		for port in a b; do extra+=(-netdev "hubport,id=$port,hubid=0" -device "virtio-net-pci,netdev=$port,romfile="); done
		;;
	--systemd) systemd=1 ;;
	--card) card=1 ;;
	--kernel | --cpus | --instruction-ns | --node | --capacities | --memory | --device | --qemu | --append | --bin | --out | --timeout)
		[ $# -ge 2 ] || die "$1 needs a value"
		case $1 in
		--kernel) kernel=$2 ;;
		--cpus) cpus=$2 ;;
		--instruction-ns)
			case $2 in 1) shift_by=0 ;; 2) shift_by=1 ;; 4) shift_by=2 ;; 8) shift_by=3 ;; *) die "$1 takes 1, 2, 4 or 8" ;; esac
			;;
		--node)
			extra+=(-object "memory-backend-ram,id=node$nodes,size=${2%%,*}")
			extra+=(-numa "node,memdev=node$nodes${2#"${2%%,*}"}")
			nodes=$((nodes + 1))
			;;
		--capacities) capacities=$2 ;;
		--memory) memory=$2 ;;
		--device) extra+=(-device "$2") ;;
		--qemu) extra+=("$2") ;;
		--append) append+=" $2" ;;
		--bin) binaries+=("$2") ;;
		--out) out=$2 ;;
		--timeout) limit=$2 ;;
		esac
		shift
		;;
	-h | --help) usage && exit ;;
	--) shift && break ;;
	*) usage >&2 && exit 2 ;;
	esac
	shift
done

has_qemu || die "QEMU 10 or newer is needed; run scripts/setup.sh guest"
# Without RDRAND, the first program that wants random bytes would stall for a second.
machine=(-machine q35 -cpu "Nehalem,+x2apic,+rdrand") console=ttyS0
if [[ $kernel = *-arm64 ]]; then
	"$ROOT/scripts/setup.sh" card
	qemu=qemu-system-aarch64 machine=(-machine "virt,gic-version=3" -cpu neoverse-n1) console=ttyAMA0
	disk=arm64 RELEASE=$ARM64_RELEASE append+=" cryptomgr.notests"
elif [ -n "$capacities" ]; then
	die "--capacities needs an arm64 kernel, such as 6.18-arm64"
fi
kernel_dir=$("$ROOT/scripts/guest/kernel.sh" "$kernel")
disk=$("$ROOT/scripts/guest/rootfs.sh" "$disk")

work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$work"' EXIT
host=$work/host
mkdir -p "$work/programs" "$host/out"
cp "$ROOT/scripts/guest/init" "$kernel_dir/config" "$host/"
for name in trimtab trimtab-agent scx_trimtab trimtab-load trimtab-testbed libtrimtab_verbs.so; do
	[ ! -x "$RELEASE/$name" ] || binaries+=("$RELEASE/$name")
done
for file in "${binaries[@]}"; do cp -rL "$file" "$work/programs/"; done
# They ride in the initramfs: reading them from a shared folder would be a quarter of a boot's time.
(cat "$kernel_dir/initramfs" && cd "$work" && find programs | cpio --quiet -o -H newc -R 0:0) >"$work/initramfs"
rm -r "$work/programs"
[ -z "$systemd" ] || touch "$host/systemd"
if [ -n "$card" ]; then
	"$ROOT/scripts/guest/card.sh"
	truncate --size 1M "$work/region"
	"$ROOT/scripts/guest/card.sh" "$work/region" "$host/card" </dev/null >>"$work/card" 2>&1 &
	extra+=(-object "memory-backend-file,id=window,size=1M,share=on,mem-path=$work/region")
	extra+=(-device "ivshmem-plain,memdev=window,addr=5")
fi

if [ $# -gt 0 ]; then
	printf '%q ' exec "$@" >"$host/command"
	terminal=stdio,id=terminal,signal=on
	exec </dev/null
else
	echo "stty rows $(tput lines) cols $(tput cols); exec bash -l" >"$host/command"
	touch "$host/interactive"
	terminal=stdio,id=terminal,signal=off
	limit=0
fi

# Emulation is the default because /dev/kvm can open on machines where it cannot boot a kernel.
if [ -n "$icount" ]; then
	cpus=${cpus:-1}
	extra+=(-accel "tcg,thread=single" -icount "shift=$shift_by,sleep=off")
else
	extra+=(-accel "${TRIMTAB_ACCEL:-tcg,thread=multi}")
fi

machine+=(-nodefaults -no-reboot -display none -nic none -smp "${cpus:=2}" -m "$memory" "${extra[@]}")
if [ -n "$pstates" ]; then
	"$ROOT/scripts/guest/pstates.sh" "${cpus%%,*}" "$work/pstates.aml"
	machine+=(-acpitable "file=$work/pstates.aml")
fi
if [ -n "$capacities" ]; then
	"$qemu" "${machine[@]}" -machine "dumpdtb=$work/tree.dtb" 2>/dev/null
	cpu=0
	for capacity in ${capacities//,/ }; do
		fdtput "$work/tree.dtb" "/cpus/cpu@$((cpu++))" capacity-dmips-mhz "$capacity"
	done
	machine+=(-dtb "$work/tree.dtb")
fi

# A guest that is out of time gets an NMI, at which its kernel panics and prints every task and CPU.
mkfifo "$work"/{monitor.in,monitor.out,never}
if [ "$limit" != 0 ]; then
	(read -rt "$limit" <>"$work/never" || { touch "$work/late" && echo nmi >"$work/monitor.in"; }) &>/dev/null &
fi

status=0
timeout --foreground $((limit ? limit + 60 : 0)) "$qemu" -monitor "pipe:$work/monitor" \
	-kernel "$kernel_dir/vmlinuz" -initrd "$work/initramfs" \
	-append "console=$console loglevel=5 panic=-1 oops=panic unknown_nmi_panic panic_print=0x41 tsc=reliable no_timer_check sysrq_always_enabled$append" \
	-drive "file=$disk,format=raw,if=virtio,snapshot=on" \
	-virtfs "local,path=$host,mount_tag=host,security_model=none" \
	-virtfs "local,path=$kernel_dir/modules,mount_tag=modules,security_model=none,readonly=on" \
	-serial "file:$work/console" -chardev "$terminal" \
	-device virtio-serial -device virtconsole,chardev=terminal "${machine[@]}" || status=$?

[ -z "$out" ] || { mkdir -p "$out" && cp -r "$host/out/." "$out/"; }
if [ -n "$card" ] && ! grep -qsx 0 "$host/status"; then
	echo "--- the card's console ---" >&2
	tail -n 50 "$work/card" >&2
fi
if [ "$status" = 0 ] && [ -s "$host/status" ]; then
	exit "$(cat "$host/status")"
fi
echo "--- the guest's console ---" >&2
if [ -e "$work/late" ]; then
	cat "$work/console" >&2
	echo "error: the guest was still running after $limit s" >&2
	exit 124
fi
tail -n 200 "$work/console" >&2 || true
die "the guest stopped before its command finished"
