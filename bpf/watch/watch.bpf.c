/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Watches who waits for a CPU and who has it meanwhile, under any scheduler. The length of a wait
 * is the kernel's own figure, from /proc/PID/schedstat, so one tracepoint is enough.
 *
 * Entering a wait costs a fifth of a switch. So a CPU that switches more than a few thousand times
 * a second enters a sample, with weights that make up for the rest. The longer a wait, the likelier
 * it is to be taken.
 */
#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include "abi.h"
#include "../include/context.h"
#include "../include/held.h"
#include "../include/waits.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* How many changes of cgroup a CPU remembers. */
#define STAYS 64
#define SIGHTINGS 32768
/* A wait uses up one unit of a CPU's stride, and one more for each 2 to this power nanoseconds. */
#define UNIT_SHIFT 16
#define MAX_STRIDE 4096
/* A stride grows while samples come closer together than this, and shrinks past twice that. */
#define SAMPLE_GAP 250000
#define PREEMPTED 0x100

char _license[] SEC("license") = "GPL";

/* The host is told of a wait that is as long as this. */
u64 alarm_ns = ~0ULL;

struct stay {
	u64 from;
	u64 cgroup;
};

/* Times are those of the runqueue's clock. */
struct wait {
	u64 end;
	u64 length;
	u64 here; /* how much of it was on this CPU's runqueue */
	u64 weight;
	u64 cgroup;
	u32 last_cpu;
	u32 bucket;
	bool woke;
};

struct cpu_watch {
	u64 owner; /* the address of its task's cgroups, or 0 while it is idle */
	s64 credit;
	u64 sampled_at;
	u32 stride;
	u32 last; /* of stays */
	u32 moment;
	struct wait wait;
	struct stay stays[STAYS];
};

/* A task when it last got a CPU. */
struct sighting {
	u64 waited;
	u32 pid;
	u16 cpu;
	u16 sleeps;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct cpu_watch);
} watch_cpus SEC(".maps");

/* By pid. Where two collide, only what a task has waited on its present CPU is known. */
struct sighting sightings[SIGHTINGS];

static __always_inline u64 cgroup_of(struct task_struct *p)
{
	return bpf_core_cast(p, struct task_struct)->cgroups->dfl_cgrp->kn->id;
}

#include "flight.h"
#include "blame.h"

/* For a wait that has used up the stride: how many it stands for. */
static __always_inline u64 take_sample(struct cpu_watch *c, u64 units, u64 now)
{
	u32 stride = MAX(c->stride, 1), chance = bpf_get_prandom_u32();
	u64 gap = now - c->sampled_at, weight = MAX((stride + chance % units) / units, 1);

	if (gap < SAMPLE_GAP)
		stride = MIN(stride + stride / 8 + 1, MAX_STRIDE);
	else if (gap > 2 * SAMPLE_GAP)
		stride -= MIN(stride / (gap > 16 * SAMPLE_GAP ? 2 : 8) + 1, stride - 1);
	c->stride = stride;
	c->sampled_at = now;
	/* Strides vary, or they could keep in step with tasks that take turns. */
	c->credit = units >= stride ? 0 : c->credit;
	c->credit += stride - stride / 2 + (chance >> 16) % (stride | 1);
	return weight;
}

SEC("tp_btf/sched_switch")
int BPF_PROG(trimtab_watch, bool preempted, struct task_struct *prev, struct task_struct *next,
	     u32 state)
{
	u32 zero = 0, pid = next->pid;
	struct cpu_watch *c = bpf_map_lookup_elem(&watch_cpus, &zero);
	u64 now = next->se.cfs_rq->rq->clock, owner = pid ? (u64)next->cgroups : 0;

	if (!c)
		return 0;
	if (ring_length)
		record(c, TT_MOMENT_SWITCH, next, prev->pid,
		       preempted ? PREEMPTED : state | prev->exit_state);
	if (pid) {
		struct sighting *seen = &sightings[pid & (SIGHTINGS - 1)];
		u64 queued = next->sched_info.last_queued;
		u64 here = queued && now > queued ? now - queued : 0;
		u64 total = next->sched_info.run_delay + here;
		u64 length =
			seen->pid == pid && total >= seen->waited ? total - seen->waited : here;
		u64 units = 1 + (length >> UNIT_SHIFT);
		u16 sleeps = next->nvcsw;

		c->credit -= units;
		if (c->credit <= 0 || length >= alarm_ns) {
			c->wait = (struct wait){now, length, here, .last_cpu = seen->cpu,
						.woke = sleeps != seen->sleeps};
			c->wait.weight = c->credit <= 0 ? take_sample(c, units, now) : 0;
			examine(next, c);
		}
		seen->waited = total;
		seen->pid = pid;
		seen->cpu = bpf_get_smp_processor_id();
		seen->sleeps = sleeps;
	}
	if (owner != c->owner) {
		c->owner = owner;
		c->stays[++c->last % STAYS] = (struct stay){now, pid ? cgroup_of(next) : TT_NOBODY};
	}
	return 0;
}

/* The host attaches this while the recorder is on. */
SEC("tp_btf/sched_waking")
int BPF_PROG(trimtab_watch_waking, struct task_struct *p)
{
	u32 zero = 0;
	struct cpu_watch *c = bpf_map_lookup_elem(&watch_cpus, &zero);

	if (c)
		record(c, TT_MOMENT_WAKING, p, bpf_get_current_task_btf()->pid, !waker_pid());
	return 0;
}
