/* SPDX-License-Identifier: GPL-2.0-only */
/* Exports DAMON's access samples for the memtier subsystem. It needs no sched_ext. */
#define BPF_NO_KFUNC_PROTOTYPES
#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include "abi.h"
#include "../include/maps.h"

char _license[] SEC("license") = "GPL";

struct damon_addr_range___tt {
	unsigned long start;
} __attribute__((preserve_access_index));

struct damon_region___tt {
	struct damon_addr_range___tt ar;
	unsigned int nr_accesses;
} __attribute__((preserve_access_index));

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, TT_SAMPLE_RING_BYTES);
} memtier_samples SEC(".maps");

ARRAY(memtier_round, struct tt_round, 1, BPF_F_MMAPABLE);

/* Only the host uses this, to show its accepted decisions to bpftool. */
ARRAY(memtier_plans, struct tt_segment, TT_MAX_SEGMENTS, BPF_F_MMAPABLE);

/* The tracepoint does not say whose context it is, so kdamonds are told apart by pid. */
SEC("tp_btf/damon_aggregated")
int BPF_PROG(trimtab_access, unsigned int target, struct damon_region___tt *region)
{
	u32 zero = 0;
	struct tt_round *round = bpf_map_lookup_elem(&memtier_round, &zero);
	struct tt_sample sample = {.target = target};

	if (!round || round->kdamond != (u32)bpf_get_current_pid_tgid() || target >= round->targets)
		return 0;
	sample.start = region->ar.start;
	sample.accesses = region->nr_accesses;
	/* The host reads the ring when it has ended the round. */
	if (bpf_ringbuf_output(&memtier_samples, &sample, sizeof(sample), BPF_RB_NO_WAKEUP))
		round->dropped++;
	return 0;
}
