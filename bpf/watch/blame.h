/* SPDX-License-Identifier: GPL-2.0-only */
/* Enters a wait that has been sampled: how long it was, and who had the CPU meanwhile. */
#pragma once

/* A wait is laid to whoever ran at so many moments of it. */
#define MOMENTS 4
#define MAX_DEPTH 32
#define THROTTLES 4096
/* The host hears of a cgroup's long waits no more often than this, unless they grow. */
#define ALARM_GAP 50000000

#include "../include/maps.h"

#define LRU(name, key_type, value_type, entries)                                                   \
	MAP(name, BPF_MAP_TYPE_LRU_HASH, 0, entries, key_type, value_type)

LRU(watch_cgroups, u64, struct tt_cgroup_waits, TT_WATCHED_CGROUPS);
LRU(watch_threads, u32, struct tt_thread_waits, TT_WATCHED_THREADS);
LRU(watch_losses, struct tt_pair, struct tt_losses, TT_WATCHED_PAIRS);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 64 * 1024);
} watch_alarms SEC(".maps");

/* The kernel's last throttled stretch of a cgroup on a CPU, by a hash of its runqueue there. */
struct throttle {
	u64 runqueue;
	u64 total;
	u64 from;
	u64 to;
} throttles[THROTTLES];

/* As large as any value of those maps. */
static const struct tt_cgroup_waits nothing;

struct cfs_rq___tt {
	u64 throttled_clock_self_time;
} __attribute__((preserve_access_index));

static __always_inline void *entry_of(void *map, const void *key)
{
	void *value = bpf_map_lookup_elem(map, key);

	if (value)
		return value;
	bpf_map_update_elem(map, key, &nothing, BPF_NOEXIST);
	return bpf_map_lookup_elem(map, key);
}

/* How much of a wait was for quota. That is taken to be its beginning. */
static __always_inline u64 held_part(struct task_struct *p, struct wait *w)
{
	struct cfs_rq___tt *runqueue = (void *)BPF_CORE_READ(p, se.cfs_rq);
	u32 slot = (u64)runqueue * 0x9e3779b97f4a7c15ULL >> 52;
	struct throttle *it = &throttles[slot & (THROTTLES - 1)];
	struct tt_held *held = held_slot(p);
	u64 total, from;

	if (held && held->wait == wait_of(p))
		return MIN(held->ns, w->length);
	if (!bpf_core_field_exists(runqueue->throttled_clock_self_time))
		return 0;
	/* It grows when a stretch ends, and the first task to run after that is the one to see it.
	 */
	total = BPF_CORE_READ(runqueue, throttled_clock_self_time);
	if (it->runqueue != (u64)runqueue)
		*it = (struct throttle){(u64)runqueue, total};
	else if (total != it->total)
		*it = (struct throttle){(u64)runqueue, total,
					w->end - MIN(total - it->total, w->end), w->end};
	from = MAX(it->from, w->end - w->length);
	return it->to > from ? MIN(it->to - from, w->length) : 0;
}

/* Whose task a CPU ran so long before a time. Past what it remembers, a later moment stands in. */
__noinline u64 culprit_on(u32 cpu, u64 end, u64 ago)
{
	u32 zero = 0, last;
	struct cpu_watch *c = bpf_map_lookup_percpu_elem(&watch_cpus, &zero, cpu);
	u64 reach;

	if (!c)
		return TT_NOBODY;
	last = c->last;
	reach = end - c->stays[(last + 1) % STAYS].from;
	if ((s64)reach > 0 && ago > reach)
		ago %= reach;
	for (u32 back = 0; back < STAYS; back++) {
		struct stay *stay = &c->stays[(last - back) % STAYS];

		if (stay->from <= end - ago)
			return stay->cgroup;
	}
	return TT_NOBODY;
}

__noinline int blame(u64 victim, u64 culprit, u64 ns)
{
	struct tt_pair pair = {victim, culprit};
	struct tt_losses *losses = ns ? entry_of(&watch_losses, &pair) : NULL;
	u64 spell = bpf_ktime_get_ns() >> TT_SPELL_SHIFT, *word;

	if (!losses)
		return 0;
	word = &losses->spells[spell % TT_SPELLS];
	if ((*word ^ spell << TT_LOSS_BITS) >> TT_LOSS_BITS)
		*word = spell << TT_LOSS_BITS;
	__sync_fetch_and_add(word, ns >> TT_LOSS_SHIFT);
	return 0;
}

/* The part of a wait before the task was moved here is laid to the CPU that it last ran on. */
static __always_inline void share_blame(struct wait *w)
{
	u64 part = w->length / MOMENTS, offset = part * (bpf_get_prandom_u32() % 256) / 256;
	u64 culprit = TT_NOBODY, owed = 0;

	for (u32 i = 0; i < MOMENTS; i++) {
		u64 ago = i * part + offset + 1;
		u64 found = culprit_on(ago > w->here ? w->last_cpu : bpf_get_smp_processor_id(),
				       w->end, ago);

		if (found != culprit) {
			blame(w->cgroup, culprit, owed);
			culprit = found;
			owed = 0;
		}
		owed += part * w->weight;
	}
	blame(w->cgroup, culprit, owed);
}

/* Enters a wait with one cgroup, and returns the address of the next above. */
__noinline u64 count_for(u64 address, struct wait *w __arg_nonnull)
{
	struct cgroup *cgroup = bpf_core_cast((void *)address, struct cgroup);
	struct cgroup *parent = BPF_CORE_READ(cgroup, self.parent, cgroup);
	u64 id = cgroup->kn->id;
	struct tt_cgroup_waits *it = entry_of(&watch_cgroups, &id);
	u32 bucket = w->bucket;

	if (!it || bucket >= TT_WAIT_BUCKETS)
		return 0;
	if (!it->parent && parent)
		it->parent = BPF_CORE_READ(parent, kn, id);
	__sync_fetch_and_add(&it->waits[bucket], w->weight);
	__sync_fetch_and_add(&it->waited_ns, w->length * w->weight);
	if (w->woke)
		__sync_fetch_and_add(&it->wakeups, w->weight);
	return (u64)parent;
}

static __always_inline void count_wait(struct task_struct *p, struct wait *w)
{
	u64 cgroup = (u64)BPF_CORE_READ(p, cgroups, dfl_cgrp);
	u32 pid = p->pid, bucket = wait_bucket(w->length);
	struct tt_thread_waits *thread = entry_of(&watch_threads, &pid);

	if (thread && thread->born && thread->born != p->start_time)
		bpf_map_update_elem(&watch_threads, &pid, &nothing, BPF_EXIST);
	thread = entry_of(&watch_threads, &pid);
	barrier_var(bucket);
	if (thread && bucket < TT_WAIT_BUCKETS) {
		thread->born = p->start_time;
		thread->waits[bucket] += w->weight;
	}
	w->bucket = bucket;
	for (u32 level = 0; level < MAX_DEPTH && cgroup; level++)
		cgroup = count_for(cgroup, w);
}

static __always_inline void raise_alarm(struct task_struct *p, struct wait *w, u64 length)
{
	struct tt_cgroup_waits *it = entry_of(&watch_cgroups, &w->cgroup);
	struct tt_alarm alarm = {w->cgroup, length, p->pid};

	if (!it || (w->end - it->alarmed_at < ALARM_GAP && length <= it->alarmed_ns))
		return;
	it->alarmed_at = w->end;
	it->alarmed_ns = length;
	bpf_ringbuf_output(&watch_alarms, &alarm, sizeof(alarm), 0);
}

/* With a weight of 0 it was not sampled, and is here only because it is long. */
__noinline int examine(struct task_struct *p __arg_trusted, struct cpu_watch *c __arg_nonnull)
{
	struct wait *w = &c->wait;
	u64 held = held_part(p, w), whole = w->length;

	w->cgroup = cgroup_of(p);
	if (whole >= alarm_ns)
		raise_alarm(p, w, whole);
	if (held && ring_length)
		record_throttling(c, w->cgroup, whole, held);
	if (!w->weight)
		return 0;
	w->length -= held;
	blame(w->cgroup, TT_QUOTA, held * w->weight);
	share_blame(w);
	count_wait(p, w);
	return 0;
}
