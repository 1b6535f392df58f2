/* SPDX-License-Identifier: GPL-2.0-only */
/* Counts each flow's traffic on disks and interfaces, and paces it on interfaces. */
#define BPF_NO_KFUNC_PROTOTYPES
#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#define MSEC 1000000ULL
#define SECOND (1000 * MSEC)
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#include "abi.h"
#include "../include/waits.h"
#include "flows.h"
#include "disks.h"
#include "senders.h"
#include "pacer.h"

char _license[] SEC("license") = "GPL";

static long report_flow(struct bpf_map *map, u32 *slot, struct tt_flow *flow, void *nothing)
{
	struct tt_traffic *t = &flow->traffic, *report;

	if (!(t->ops[0] | t->ops[1] | t->waiting_ns | t->dropped))
		return 0;
	report = bpf_ringbuf_reserve(&shape_reports, sizeof(*report), 0);
	if (!report)
		return 1;
	report->slot = *slot;
	report->pad = 0;
	for (u32 way = 0; way < 2; way++) {
		report->ops[way] = __sync_lock_test_and_set(&t->ops[way], 0);
		report->bytes[way] = __sync_lock_test_and_set(&t->bytes[way], 0);
	}
	report->waiting_ns = __sync_lock_test_and_set(&t->waiting_ns, 0);
	report->dropped = __sync_lock_test_and_set(&t->dropped, 0);
	bpf_ringbuf_submit(report, BPF_RB_NO_WAKEUP);
	return 0;
}

/* The host calls this each tick. */
SEC("syscall")
int trimtab_traffic(void *ctx)
{
	bpf_for_each_map_elem(&shape_flows, report_flow, NULL, 0);
	return 0;
}
