/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Cgroups as a context switch sees them: their slots, billing, and who is out of quota.
 * The kernel enforces neither cpu.weight nor cpu.max under sched_ext; this file and the
 * periodic pass do.
 */
#pragma once

/* Slots 1 to 8 stand for the enclaves, as parents; the next for the root's own tasks. */
#define ENCLAVE_FAMILIES 1
#define ROOT_TASKS (ENCLAVE_FAMILIES + TT_MAX_ENCLAVES)

/* A deeper cgroup has no slot. */
#define MAX_DEPTH 128
/* No path can name a deeper one. */
#define MAX_LEVELS 2048
/* The stretch of the root's own tasks; see weights.h. */
#define ROOT_STRETCH (1ULL << 20)

#define SIGNAL_GROUP_EXIT 0x4
#define JOBCTL_TRAP_FREEZE (1UL << 23)

#define SLOT_QUEUE(name)                                                                           \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_QUEUE);                                                  \
		__uint(max_entries, TT_MAX_GROUPS);                                                \
		__type(value, u32);                                                                \
	} name SEC(".maps")

SLOT_QUEUE(sched_vacant);
SLOT_QUEUE(sched_arrivals); /* groups that the pass should start to follow */
SLOT_QUEUE(sched_releases); /* groups whose held tasks dispatch() should look at */

/* From the address of a cgroup to its slot. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, TT_MAX_GROUPS);
	__type(key, u64);
	__type(value, u32);
} sched_slots SEC(".maps");

/* Flags that every dispatch() reads, on a cache line that nothing else dirties. */
struct {
	u32 releases_due;
	u32 shifts;   /* how often waiting tasks may have come to belong in another lane */
	u32 regroups; /* those of them that were not for a group that stopped being ahead */
	u32 rest;     /* an enum rest_state */
} chores __attribute__((aligned(64))) SEC(".data.chores");

static __always_inline u64 cpu_css_in(void *subsys)
{
	u64 css = 0;

	bpf_probe_read_kernel(
		&css, sizeof(css),
		subsys + sizeof(css) * bpf_core_enum_value(enum cgroup_subsys_id, cpu_cgrp_id));
	return css;
}

/* As a number, which is how the verifier lets us keep it. */
static __always_inline u64 address_of(struct cgroup *cgroup)
{
	return (u64)BPF_CORE_READ(cgroup, self.cgroup);
}

/* The slot of a cgroup or, if the slots ran out, of its nearest ancestor that has one. */
__noinline u32 slot_of(u64 address)
{
	bpf_repeat(MAX_LEVELS) {
		struct cgroup *cgroup = (void *)address;
		u32 *slot = bpf_map_lookup_elem(&sched_slots, &address);

		if (slot)
			return *slot;
		address = (u64)BPF_CORE_READ(cgroup, self.parent, cgroup);
		if (!address)
			break;
	}
	return 0;
}

static __always_inline u32 group_of_task(struct task_struct *p)
{
	struct css_set *set = BPF_CORE_READ(p, cgroups);
	struct cgroup_subsys_state *css =
		(void *)cpu_css_in((void *)set + bpf_core_field_offset(struct css_set, subsys));

	return slot_of((u64)BPF_CORE_READ(css, cgroup)) ?: ROOT_TASKS;
}

static __always_inline void activate(struct tt_group *g, u32 slot)
{
	if (unlikely(!g->active) && !__sync_val_compare_and_swap(&g->active, 0, 1))
		bpf_map_push_elem(&sched_arrivals, &slot, 0);
}

static __always_inline u32 cap_above(struct tt_group *g)
{
	struct tt_group *parent = group_at(g->parent);

	return parent ? parent->cap : 0;
}

/* Takes CPU time out of every quota from cap upwards. Overdrafts are paid from later periods. */
__noinline int spend(u32 cap, u64 ns, u64 now)
{
	bpf_repeat(MAX_DEPTH) {
		struct tt_group *g = group_at(cap);

		if (!cap || !g)
			break;
		__sync_fetch_and_add(&g->period_used_ns, ns);
		if (__sync_fetch_and_add(&g->budget_ns, -ns) <= (s64)ns && !g->throttled_at) {
			g->throttled_at = now;
			report_quota(g, time_delta(now, g->period_end - g->period_ns) ?: 1, true);
		}
		cap = cap_above(g);
	}
	return 0;
}

/* The CPU time left under the tightest quota from cap upwards, or minus the slot that has none. */
__noinline s32 allowance(u32 cap)
{
	s64 least = SECOND;

	bpf_repeat(MAX_DEPTH) {
		struct tt_group *g = group_at(cap);
		s64 budget;

		if (!cap || !g)
			break;
		budget = LOAD(g->budget_ns);
		if (budget <= 0)
			return -cap;
		least = MIN(least, budget);
		cap = cap_above(g);
	}
	return least;
}

/* A task that is being killed or frozen must reach the end of its kernel code, quota or not. */
static __always_inline bool is_leaving(struct task_struct *p)
{
	return (p->flags & PF_EXITING) || (untrusted(p)->signal->flags & SIGNAL_GROUP_EXIT) ||
	       (p->jobctl & JOBCTL_TRAP_FREEZE);
}

static __always_inline s32 allowance_of(struct task_struct *p, struct task_state *t)
{
	struct tt_group *g = group_at(t->group);

	return !g || is_leaving(p) ? SECOND : allowance(g->cap);
}

/* Never fails: a cgroup that cannot have a slot is billed to its parent, and counted. */
static void add_group(struct cgroup *cgroup, u32 weight)
{
	struct tt_settings *settings = settings_at(0);
	u64 address = address_of(cgroup);
	struct tt_group *g;
	u32 slot = 0;
	s32 error;

	if (cgroup->level == 0)
		return;
	if (cgroup->level <= MAX_DEPTH && bpf_map_pop_elem(&sched_vacant, &slot) && settings &&
	    TT_FIRST_CGROUP + settings->cgroup_slots < TT_MAX_GROUPS)
		slot = TT_FIRST_CGROUP + __sync_fetch_and_add(&settings->cgroup_slots, 1);
	g = group_at(slot);
	if (!slot || !g) {
		COUNT(untracked_cgroups);
		return;
	}

	/* A slot's queue, counts and place in the pass carry over to its next cgroup. */
	error = scx_bpf_create_dsq(HELD_QUEUES + slot, -1);
	g->parent = slot_of(address);
	if ((error && error != -EEXIST) || bpf_map_update_elem(&sched_slots, &address, &slot, 0)) {
		bpf_map_push_elem(&sched_vacant, &slot, 0);
		COUNT(untracked_cgroups);
		return;
	}
	g->id = BPF_CORE_READ(cgroup, kn, id);
	g->weight = weight;
	g->cap = cap_above(g);
	g->family = g->parent;
	g->returning = true;
	g->rules_revision = 0;
	g->penalty_ns = g->lead_ns = g->ahead_ns = g->quota_ns = g->period_used_ns = 0;
	g->nr_periods = g->nr_throttled = g->throttled_ns = g->throttled_at = 0;
	g->last_period_used_ns = 0;
	*share_at(slot) = (struct share){
		.stretch = g->parent ? share_at(g->parent)->stretch : ROOT_STRETCH,
		.load = NORMAL_WEIGHT,
		.weight = NORMAL_WEIGHT,
		.idle = share_at(g->parent)->idle,
	};
	g->address = address;
}

static void remove_group(struct cgroup *cgroup)
{
	u64 address = address_of(cgroup);
	u32 *found = bpf_map_lookup_elem(&sched_slots, &address);
	u32 slot = found ? *found : 0;
	struct tt_group *g = group_at(slot);

	if (!slot || !g)
		return;
	bpf_map_delete_elem(&sched_slots, &address);
	g->address = g->id = 0;
	bpf_map_push_elem(&sched_vacant, &slot, 0);
}
