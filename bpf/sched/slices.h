/* SPDX-License-Identifier: GPL-2.0-only */
/* The time that a task spends on a CPU: how much it gets, and who is billed for it. */
#pragma once

/* Enough to make progress, and too little to matter to the policy or a quota. */
#define RESCUE_SLICE (250 * USEC)
#define BOUNCE_SLICE (20 * USEC)
/* How long a CPU's own queue may be ahead of its enclave's lanes. */
#define OWN_CREDIT (2 * MSEC)

static __always_inline void bill(u32 cpu, u32 group, u32 class, u64 ran)
{
	struct tally *tally = tally_at(domain_of(cpu) * TT_MAX_GROUPS + group);
	struct tt_stats *stats = stats_of(cpu);

	if (!tally || !stats)
		return;
	class_stats(stats, class)->run_ns += ran;
	__sync_fetch_and_add(&tally->used_ns, ran);
}

/* Forgets the service that the task had before it took its request; see serving.h. */
static __always_inline void begin_request(struct task_state *t, struct cpu_state *c)
{
	t->attained = MIN(t->attained, (u64)time_delta(c->charged_at, c->renewed_at));
	c->renewed_at = 0;
	end_turn(t);
}

/* Bills the task on a CPU for what the kernel has counted since the last time. */
static __always_inline void charge(struct task_struct *p, struct task_state *t, struct cpu_state *c,
				   u32 cpu)
{
	u64 ran = p->se.sum_exec_runtime - c->runtime;

	c->runtime += ran;
	c->charged_at += ran;
	c->busy += ran;
	t->attained += ran;
	/* A lone task has kept nobody waiting, and the periodic pass has billed its group. */
	if (has_nohz_full && c->lone) {
		c->lone = false;
		bill(cpu, t->group, c->class, time_delta(ran, c->prepaid));
		return;
	}
	if (likely(t->order == TT_ORDER_VIRTUAL_TIME) && t->clock)
		t->vtime += weigh(ran, t->rate);
	else if (c->renewed_at)
		begin_request(t, c);
	else if (t->order == TT_ORDER_LEAST_SERVICE && t->attained >= maturity(t))
		t->turn = MIN(t->turn + ran, MAX_DEBT);
	/* A busy engine's short steps must not keep the own queue in debt, and so unserved. */
	if (likely(c->lane != OWN_LANE))
		c->own_debt = time_delta(c->own_debt, ran);
	else if (!t->own || t->attained > OWN_CREDIT)
		c->own_debt = MIN(c->own_debt + ran, 8 * OWN_CREDIT);
	if (unlikely(c->boosted))
		c->boost_used += ran;
	if (t->own)
		return;
	bill(cpu, t->group, c->class, ran);
	if (unlikely(t->capped)) {
		struct tt_group *g = group_at(t->group);

		t->overrun += t->overdrawn ? ran : 0;
		spend(g ? g->cap : 0, ran, c->charged_at);
	}
}

static __always_inline void set_standing(struct cpu_state *c, struct task_state *t)
{
	c->attained = t->attained;
	c->standing = t->order == TT_ORDER_VIRTUAL_TIME ? t->vtime : t->key;
	c->clock = t->clock;
	c->rate = t->rate;
}

/*
 * The slice of a young task under least service. There is no point in stopping before it has had
 * as much as the next one, and for a mature one the tick is soon enough.
 */
__noinline u32 young_slice(struct task_state *t __arg_nonnull, u32 shard, u64 now)
{
	struct task_struct *next = __COMPAT_scx_bpf_dsq_peek(lane_queue(shard, t->lane));
	u64 excess;

	if (!next)
		return PRECISE_BELOW;
	excess = time_delta(next->scx.dsq_vtime, t->key_base + fresh_key(t, shard, now)) / AGEING;
	if (excess > maturity(t))
		return MAX(PRECISE_BELOW, t->class_slice);
	return t->class_slice + time_delta(excess, t->attained);
}

/*
 * How long a task may run before its quota must be looked at. With none left, the task is in the
 * kernel, and a slice of random length cannot keep missing its returns to user mode.
 */
static __always_inline u64 quota_slice(struct task_struct *p, struct task_state *t)
{
	s32 left = allowance_of(p, t);

	if (left < 0)
		return 2 * ALARM_SLOP + bpf_get_prandom_u32() % (u32)(2 * BOUNCE_SLICE);
	return MAX(left, BOUNCE_SLICE);
}

/*
 * Starts a slice for the task that is on the CPU, or about to be. With resumed, the kernel stopped
 * it only to change it, which earns no time. Some kernels do so each time they try to preempt a
 * task that has migration disabled.
 */
static __always_inline void begin_slice(struct task_struct *p, struct task_state *t,
					struct cpu_state *c, u32 cpu, u64 now, bool resumed)
{
	u32 shard_id = shard_index(domain_of(cpu), t->enclave);
	struct shard *shard = shard_at(shard_id);
	u64 slice = t->slice ?: t->class_slice;
	bool timed = true, shielded = t->own;

	if (unlikely(t->rescued || t->boost_ns)) {
		/* Out of its turn, so it does not move the virtual clock. */
		slice = t->rescued ? RESCUE_SLICE : t->boost_ns;
		shielded = true;
	} else if (unlikely(t->lane == OWN_LANE)) {
		slice = OWN_CREDIT;
	} else {
		bool least = t->order == TT_ORDER_LEAST_SERVICE;

		timed = (waiting_in(shard, t->lane) > 0 && !t->follows) || t->committed;
		if (least && t->attained < maturity(t)) {
			slice = timed && t->lane != SPARE_LANE ? young_slice(t, shard_id, now)
							       : MAX(PRECISE_BELOW, slice);
		} else if (least || t->order == TT_ORDER_VIRTUAL_TIME) {
			struct clock *clock = clock_for(p, t, shard_id);

			if (!t->follows &&
			    (t->lane != SPARE_LANE || shard->total == shard->waiting[SPARE_LANE]))
				advance_clock(t, clock, shard_id);
			if (least)
				slice = MAX(PRECISE_BELOW, slice);
		}
	}
	if (unlikely(t->capped) && !t->rescued) {
		u64 most = quota_slice(p, t);

		if (most < PRECISE_BELOW) {
			slice = MIN(slice, most);
			timed = true;
		}
	}
	if (unlikely(resumed))
		slice = MIN(slice, time_delta(c->slice_end, now));
	t->slice = 0;
	t->follows = false;

	c->pid = p->pid;
	c->group = t->group;
	c->weight = t->weight;
	c->enclave = t->enclave;
	c->class = t->class;
	c->lane = t->lane;
	c->boosted = t->boost_ns;
	c->shielded = shielded;
	c->elusive = t->overdrawn && t->overrun > ELUSIVE;
	c->charged_at = now;
	c->runtime = p->se.sum_exec_runtime;
	c->served_until = now + t->served_up_to - c->runtime;
	c->slice_end = now + slice;
	c->alarm = 0;
	c->claimed = false;
	set_rank(c, cpu, rank_of(t, t->lane));
	set_standing(c, t);
	if (timed && slice < PRECISE_BELOW)
		set_alarm(cpu, c->slice_end, now);
}

/* Counts the dispatch of an ordinary task. */
static __always_inline void count_dispatch(struct task_state *t, u32 cpu, u64 now)
{
	u64 waited = time_delta(now, t->queued_at);
	struct tt_stats *stats = stats_of(cpu);
	u32 bucket = wait_bucket(waited);
	struct tt_class_stats *class;

	if (!stats)
		return;
	if (t->rescued)
		stats->rescues++;
	else if (t->committed || t->boost_ns)
		; /* counted with its transaction, or its mark */
	else if (t->by_fallback || (t->by_engine && t->lane == t->class))
		stats->fallback_dispatches++;
	else
		stats->plan_dispatches++;

	class = class_stats(stats, cpu_at(cpu)->class);
	class->dispatches++;
	class->wait_ns += waited;
	barrier_var(bucket);
	if (bucket < TT_WAIT_BUCKETS)
		class->waits[bucket]++;
}
