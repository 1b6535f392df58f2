/* SPDX-License-Identifier: GPL-2.0-only */
/* The wake program's maps, and the running totals that it keeps for each queue. */
#pragma once

#include "../include/maps.h"

/* Allocated ahead, since they are used under the scheduler's locks. */
#define HASH(name, key_type, value_type, entries)                                                  \
	MAP(name, BPF_MAP_TYPE_HASH, 0, entries, key_type, value_type)

ARRAY(wake_plan, struct tt_wake_plan, 1, BPF_F_MMAPABLE);
ARRAY(wake_cpus, struct tt_wake_cpu, TT_MAX_CPUS, BPF_F_MMAPABLE);
HASH(wake_queues, u64, struct tt_activity, TT_MAX_QUEUES);
HASH(wake_rules, u64, u32, TT_MAX_RULES);
HASH(wake_irqs, u32, struct tt_steering, TT_MAX_IRQS);
/* The interrupts that have had a network device polled. */
HASH(wake_polled, u32, u32, 8192);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, TT_ACTIVITY_RING_BYTES);
} wake_reports SEC(".maps");

static __always_inline struct tt_wake_cpu *this_cpu(void)
{
	u32 cpu = bpf_get_smp_processor_id();

	return bpf_map_lookup_elem(&wake_cpus, &cpu);
}

static __always_inline u64 queue_id(enum tt_source source, u32 device, u32 number)
{
	return (u64)source << 56 | (u64)(device & 0xffffff) << 32 | number;
}

/* Counts a completion. The device's name is at a kernel address. */
static __always_inline struct tt_activity *complete(struct tt_wake_cpu *c, u64 id,
						    const char *device)
{
	struct tt_activity *a = bpf_map_lookup_elem(&wake_queues, &id);

	if (!a) {
		struct tt_activity fresh = {.queue = id};

		if (device)
			bpf_probe_read_kernel_str(fresh.device, sizeof(fresh.device), device);
		bpf_map_update_elem(&wake_queues, &id, &fresh, BPF_NOEXIST);
		a = bpf_map_lookup_elem(&wake_queues, &id);
	}
	if (a)
		__sync_fetch_and_add(&a->completions, 1);
	else
		c->untracked++;
	return a;
}

/* Boyer and Moore's majority vote. A race between CPUs loses a vote, which is harmless. */
static __always_inline void vote(struct tt_vote *v, u32 candidate)
{
	if (!v->lead)
		v->candidate = candidate;
	v->lead += v->candidate == candidate ? 1 : -1;
}

/* The work that a completion on the CPU `from` called for has begun on this one. */
static __always_inline void count_wakeup(struct tt_wake_cpu *c, struct tt_activity *a, u32 from,
					 u64 since)
{
	u64 latency = bpf_ktime_get_ns() - since;
	u32 cpu = bpf_get_smp_processor_id(), bucket = wait_bucket(latency);

	c->wakeups++;
	c->same_cpu += from == cpu;
	c->latency_ns += latency;
	barrier_var(bucket);
	if (bucket < TT_WAIT_BUCKETS)
		c->latencies[bucket]++;
	if (!a)
		return;
	__sync_fetch_and_add(&a->wakeups, 1);
	__sync_fetch_and_add(&a->same_cpu, from == cpu);
	__sync_fetch_and_add(&a->latency_ns, latency);
	vote(&a->cpu, cpu);
}

static long report_queue(struct bpf_map *map, u64 *id, struct tt_activity *a, void *nothing)
{
	struct tt_activity *report;

	/* A queue that has been quiet since the last report makes room for others. */
	if (!a->completions && !a->wakeups) {
		bpf_map_delete_elem(map, id);
		return 0;
	}
	report = bpf_ringbuf_reserve(&wake_reports, sizeof(*report), 0);
	if (!report)
		return 1;
	*report = *a;
	report->completions = __sync_lock_test_and_set(&a->completions, 0);
	report->wakeups = __sync_lock_test_and_set(&a->wakeups, 0);
	report->same_cpu = __sync_lock_test_and_set(&a->same_cpu, 0);
	report->latency_ns = __sync_lock_test_and_set(&a->latency_ns, 0);
	a->irq.lead = a->cpu.lead = 0;
	bpf_ringbuf_submit(report, BPF_RB_NO_WAKEUP);
	return 0;
}
