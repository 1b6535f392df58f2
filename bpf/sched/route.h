/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Where a task waits: its lane, its queue and its key.
 * Quotas, weights and affinity are applied here, so every policy gets them.
 */
#pragma once

/* In the spare lane: the most that a task's own service counts, and what being idle does. */
#define MAX_AGE (200 * MSEC)
/* There too, a group waits this many times its lead behind one that has none. */
#define PENALTY_FACTOR 4

/* Chooses a CPU whose queues suit the task, if the one it is on does not. Returns its lane. */
__noinline u32 relocate(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			struct task_route *r __arg_nonnull)
{
	struct tt_plan *plan = plan_at(t->plan);
	const struct cpumask *cpus;
	bool starved;
	u32 cpu;

	if (!plan || class_has_cpu(class_of(plan, t->class), r->cpu))
		return t->class;
	if (is_anchored(p))
		return OWN_LANE;
	cpus = class_mask(t->plan, t->class);
	cpu = cpus ? bpf_cpumask_any_and_distribute(cpus, p->cpus_ptr) : nr_cpus;
	if (cpu < nr_cpus) {
		r->cpu = cpu;
		return t->class;
	}
	starved = cpus && bpf_cpumask_empty(cpus);
	cpus = enclave_mask(t->enclave);
	cpu = cpus ? bpf_cpumask_any_and_distribute(cpus, p->cpus_ptr) : nr_cpus;
	if (cpu >= nr_cpus)
		return OWN_LANE;
	r->cpu = cpu;
	/* Affinity wins over a class's CPUs, but a class that was given none is meant to wait. */
	r->misfit = !starved;
	return starved ? t->class : SPARE_LANE;
}

/* Whether the weights have the task wait for CPU time that nobody else wants. */
static __always_inline bool is_deferred(struct task_state *t, struct tt_group *g)
{
	/* A lock's holder would keep its waiter behind with it. */
	if (t->proportional || t->borrows)
		return share_at(t->group)->far_ahead;
	return g->penalty_ns || t->idle;
}

/* The spare lane mixes classes, so its keys are all times. */
static __always_inline u64 spare_key(struct task_state *t, struct tt_group *g, u64 now)
{
	u64 age = 0;

	if (t->order == TT_ORDER_VIRTUAL_TIME)
		age = debt_of(t->vtime + t->class_slice, t->clock, t->rate);
	else if (t->order == TT_ORDER_LEAST_SERVICE)
		age = time_delta(t->attained, youth(t)) * AGEING;
	return now + MIN(age, MAX_AGE) + (t->idle ? 2 * MAX_AGE : 0) +
	       g->penalty_ns * PENALTY_FACTOR;
}

/* Fills in the route of a task whose terms are fresh. */
__noinline int find_route(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			  struct task_route *r __arg_nonnull)
{
	struct share *share = share_at(t->group);
	struct tt_group *g = group_at(t->group);
	u32 shard, holder;

	t->capped = g && g->cap && !t->own;
	t->overdrawn = false;
	/* An exiting task may have lost its pid, which is how the other queues' tasks are found. */
	if (unlikely(!g || t->exempt || (p->flags & PF_EXITING)))
		goto own_lane;
	activate(g, t->group);
	t->rate = rate_of(share, t->weight);
	t->idle = share->idle || t->weight == IDLE_WEIGHT;
	if (unlikely(t->capped) && (holder = holder_of(p, t))) {
		r->queue = HELD_QUEUES + holder;
		goto no_lane;
	}

	r->lane = likely(t->everywhere) ? t->class : relocate(p, t, r);
	/* The engine may wait for a lock that such a thread holds, as for the address space. */
	if (r->lane == OWN_LANE || (unlikely(t->by_engine) && p->tgid == own_process &&
				    p->static_prio == own_priority + 1))
		goto own_lane;
	shard = shard_index(domain_of(r->cpu), t->enclave);
	r->key = key_of(p, t, r, shard);
	if (unlikely(is_deferred(t, g) || r->lane == SPARE_LANE)) {
		r->key = spare_key(t, g, r->now);
		r->lane = SPARE_LANE;
	}
	r->queue = lane_queue(shard, r->lane);
	return 0;

own_lane:
	r->queue = CPU_QUEUES + r->cpu;
no_lane:
	r->lane = OWN_LANE;
	r->key = r->now;
	return 0;
}

static __always_inline bool awaits_engine(struct task_state *t, struct task_route *r)
{
	return t->by_engine && r->lane == t->class;
}

/* The key that the kernel sorts by. */
static __always_inline u64 queue_key(struct task_state *t, struct task_route *r)
{
	return r->key + (r->queue < CPU_QUEUES ? t->key_base : 0);
}
