/* SPDX-License-Identifier: GPL-2.0-only */
/* The time that a task spends on a CPU: how much it gets, and who is billed for it. */
#pragma once

/* Enough to make progress, and too little to matter to the policy or a quota. */
#define RESCUE_SLICE (250 * USEC)
#define BOUNCE_SLICE (20 * USEC)
/* How long a CPU's own queue may be ahead of its enclave's lanes. */
#define OWN_CREDIT (2 * MSEC)

static __always_inline void set_standing(struct cpu_state *c, struct task_state *t,
					 struct tt_class *class)
{
	c->attained = MIN(t->attained, class->slice_ns);
	if (class->order == TT_ORDER_VIRTUAL_TIME)
		c->standing = t->vtime;
	else
		c->standing = class->order == TT_ORDER_LEAST_SERVICE ? t->attained : t->key;
}

__noinline int charge(struct task_state *t __arg_nonnull, u32 cpu, u64 now)
{
	struct tally *tally = tally_at(domain_of(cpu) * TT_MAX_GROUPS + t->group);
	struct tt_group *g = group_at(t->group);
	struct tt_stats *stats = stats_of(cpu);
	struct cpu_state *c = cpu_at(cpu);
	u64 ran;

	if (!g || !tally || !stats)
		return 0;
	ran = time_delta(now, c->charged_at);
	c->charged_at = now;
	t->attained += ran;
	t->vtime += ran * 100 / (c->weight ?: 1);
	/* A busy engine's short steps would otherwise keep the own queue in debt, and so unserved.
	 */
	if (c->lane != OWN_LANE)
		c->own_debt = time_delta(c->own_debt, ran);
	else if (!t->own || t->attained > OWN_CREDIT)
		c->own_debt = MIN(c->own_debt + ran, 8 * OWN_CREDIT);
	if (unlikely(c->boosted))
		c->boost_used += ran;
	if (t->own)
		return 0;
	stats->classes[BOUNDED(t->class, TT_MAX_CLASSES)].run_ns += ran;
	__sync_fetch_and_add(&tally->used_ns, ran);
	if (unlikely(g->cap))
		spend(g->cap, ran, now);
	return 0;
}

/* The service that the first task of a queue has attained, or the most that matters. */
__noinline u32 least_attained(u32 queue)
{
	struct task_struct *head = __COMPAT_scx_bpf_dsq_peek(queue);
	struct task_state *t = head ? task_of(head) : NULL;

	return t ? MIN(t->attained, PRECISE_BELOW) : PRECISE_BELOW;
}

/* Starts a slice for the task that is on the CPU, or about to be. */
__noinline int begin_slice(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			   u32 cpu, u64 now)
{
	u32 shard_id = shard_index(domain_of(cpu), t->enclave);
	struct tt_plan *plan = plan_at(plan_index(t->enclave));
	struct shard *shard = shard_at(shard_id);
	struct tt_group *g = group_at(t->group);
	struct cpu_state *c = cpu_at(cpu);
	struct tt_class *class;
	bool timed;
	u64 slice;
	s32 left;

	if (!plan || !g)
		return 0;
	class = class_of(plan, t->class);
	slice = t->slice ?: class->slice_ns;
	t->slice = 0;
	timed = waiting_in(shard, t->lane) > 0 || t->committed;

	if (t->rescued) {
		slice = RESCUE_SLICE;
		timed = true;
	} else if (unlikely(t->boost_ns)) {
		/* Out of its turn, so it does not move the virtual clock. */
		slice = t->boost_ns;
		timed = true;
	} else if (t->lane == OWN_LANE) {
		slice = OWN_CREDIT;
	} else if (class->order == TT_ORDER_VIRTUAL_TIME) {
		u64 *clock = &shard->clock[BOUNDED(t->class, TT_MAX_CLASSES)];

		if (t->clock != clock_id(shard_id, t->class))
			rebase(t, shard_id, t->class, class->slice_ns);
		if (t->lane != SPARE_LANE || shard->total == shard->waiting[SPARE_LANE])
			*clock = time_before(*clock, t->vtime) ? t->vtime : *clock;
	} else if (class->order == TT_ORDER_LEAST_SERVICE) {
		/*
		 * There is no point in stopping before the task has had as much as the next one.
		 * So long tasks take long turns, and a wake-up cuts the turn short.
		 */
		u64 next = timed ? least_attained(lane_queue(shard_id, t->lane)) : PRECISE_BELOW;

		slice = MAX(class->slice_ns, next);
	}

	left = allowance_of(p, t, g);
	if (unlikely(left < (s64)PRECISE_BELOW) && !t->rescued) {
		slice = MIN(slice, MAX(left, (s64)BOUNCE_SLICE));
		timed = true;
	}

	c->pid = p->pid;
	c->group = t->group;
	c->weight = p->scx.weight;
	c->enclave = t->enclave;
	c->class = t->class;
	c->lane = t->lane;
	c->boosted = t->boost_ns;
	c->shielded = t->rescued || t->own || t->boost_ns;
	c->charged_at = now;
	c->slice_end = now + slice;
	c->alarm = 0;
	c->claimed = false;
	set_standing(c, t, class);
	if (timed && slice < PRECISE_BELOW)
		set_alarm(cpu, c->slice_end, now);
	return 0;
}

/* Counts the dispatch of an ordinary task. */
static __always_inline int count_dispatch(struct task_state *t, u32 cpu, u64 now)
{
	u64 waited = time_delta(now, t->queued_at);
	struct tt_stats *stats = stats_of(cpu);
	struct tt_class_stats *class;
	u32 bucket = wait_bucket(waited), plan_id = plan_index(t->enclave);
	struct tt_plan *plan = plan_at(plan_id);

	if (!stats || !plan)
		return 0;
	if (t->rescued)
		stats->rescues++;
	else if (t->committed || t->boost_ns)
		; /* counted with its transaction, or its mark */
	else if (is_fallback(plan_id) || t->lane == plan->engine_class)
		stats->fallback_dispatches++;
	else
		stats->plan_dispatches++;

	class = &stats->classes[BOUNDED(t->class, TT_MAX_CLASSES)];
	class->dispatches++;
	class->wait_ns += waited;
	barrier_var(bucket);
	if (bucket < TT_WAIT_BUCKETS)
		class->waits[bucket]++;

	return 0;
}
