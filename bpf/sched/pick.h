/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What a CPU runs next: its own queue, its shard's lanes in order, then other domains' shards.
 * The deepest calls from here and from sweep.h use seven of BPF's eight stack frames.
 */
#pragma once

#define BALANCE_PERIOD (2 * MSEC)
#define NO_LANE (OWN_LANE + 1)

/* The task that is on the CPU and could go on. With none, lane is NO_LANE. */
struct search {
	u64 now;
	u64 key; /* with the plan's base */
	u32 lane;
	u32 cpu;
	u32 enclave;
	u32 plan;
	u32 seen;
	u32 visiting; /* the lane of the task if it is a guest that could go on, or NO_LANE */
	bool mid_slice;
	bool shielded; /* it was rescued or boosted, and has its slice whatever else waits */
	bool owed;     /* set by the search: the CPU is waiting for the engine */
	bool pending;  /* likewise: for a transaction that it cannot carry out yet */
	bool spare;    /* likewise: it took a task from a spare lane */
};

/* Takes the first task that may run here and, with contest, that comes before the present one. */
__noinline bool take_first(struct search *s __arg_nonnull, u32 queue, bool contest)
{
	struct tt_plan *plan = plan_at(s->plan);
	struct task_struct *p;
	bool mixed;

	if (!plan)
		return false;
	/* The spare lane mixes classes, which keep their CPUs there. */
	mixed = plan->nr_classes > 1 && is_lane(queue, s->enclave, SPARE_LANE);
	if (!contest && !mixed && !plan->exclusive)
		return scx_bpf_dsq_move_to_local(queue, 0);

	s->seen = 0;
	bpf_for_each(scx_dsq, p, queue, 0) {
		struct task_state *t;

		if (contest && time_before(s->key, p->scx.dsq_vtime))
			break;
		/* Behind so many that are pinned elsewhere, the next task gets a turn unseen. */
		if (++s->seen > SCAN_LIMIT)
			return !mixed && !plan->exclusive && scx_bpf_dsq_move_to_local(queue, 0);
		t = may_run_on(p, s->cpu) ? task_of(p) : NULL;
		if (!t || (mixed && !t->misfit && !class_has_cpu(class_of(plan, t->class), s->cpu)))
			continue;
		if (mixed && t->shuns && is_barred(s->cpu, s->plan, t->class, LEFT_OVER))
			continue;
		/* Rescued tasks have waited long enough to clear the core. */
		if (plan->exclusive && !t->own &&
		    !claim_core(s->cpu, tenant_of(t, plan), t->rescued)) {
			if (!t->rescued)
				continue;
			s->pending = true;
			break;
		}
		if (scx_bpf_dsq_move(BPF_FOR_EACH_ITER, p, SCX_DSQ_LOCAL, 0))
			return true;
	}
	return false;
}

/* Returns whether the search is over, with a task taken or because the CPU must wait. */
static __always_inline bool take_from_engine(struct search *s, u32 lane)
{
	struct tt_mailbox *mailbox = mailbox_of(s->cpu);
	u32 staged = NOTHING_STAGED;

	if (!mailbox)
		return false;
	if (is_staged(&mailbox->now))
		staged = take_staged(s->cpu, s->enclave, s->plan, true);
	if (staged == NOTHING_STAGED && lane == s->lane && s->mid_slice)
		return false;
	if (staged == NOTHING_STAGED && is_staged(&mailbox->next))
		staged = take_staged(s->cpu, s->enclave, s->plan, false);
	if (staged == NOTHING_STAGED)
		s->owed = await_engine(s->cpu, s->enclave, lane, s->now);
	s->pending = staged == PENDING;
	return staged != NOTHING_STAGED || s->owed;
}

static __always_inline bool is_barred_lane(struct search *s, struct tt_plan *plan, u32 lane)
{
	return unlikely(plan->whole_cores) &&
	       is_barred(s->cpu, s->plan, lane, tier_of(s->plan, lane, s->now));
}

/* Lanes past the plan's classes are the spare one, or hold what an earlier plan left there. */
static __always_inline bool serves_lane(struct search *s, struct tt_plan *plan, u32 lane)
{
	return lane >= plan->nr_classes ||
	       (class_has_cpu(class_of(plan, lane), s->cpu) && !is_barred_lane(s, plan, lane));
}

/* Goes through a shard's lanes, down to that of the present task. */
__noinline bool take_from_shard(struct search *s __arg_nonnull, u32 index, bool home)
{
	struct tt_plan *plan = plan_at(s->plan);
	struct shard *shard = shard_at(index);
	struct tt_enclave *e = enclave_at(s->enclave);
	u64 order;

	if (!plan || !e || (shard->total <= 0 && plan->engine_class == TT_NO_CLASS))
		return false;
	order = unlikely(plan->has_shares) ? order_lanes(s->plan, s->now) : PLAIN_ORDER;
	for (u32 step = 0; step < NR_LANES; step++, order >>= 4) {
		u32 lane = order & 15;
		bool contest = lane == s->lane;

		if (lane == plan->engine_class && !e->briefing) {
			if (home && !is_barred_lane(s, plan, lane) && take_from_engine(s, lane))
				return true;
		} else if (waiting_in(shard, lane) > 0 && !(contest && s->mid_slice) &&
			   serves_lane(s, plan, lane) &&
			   take_first(s, lane_queue(index, lane), contest && home)) {
			s->spare = lane == SPARE_LANE;
			return true;
		}
		if (contest)
			break;
	}
	return false;
}

/* For a CPU that would idle: takes from the nearest domain that has work. */
static __always_inline bool steal(struct search *s)
{
	u32 rank;

	bpf_for(rank, 0, nr_domains - 1) {
		u32 other = shard_index(neighbour(domain_of(s->cpu), rank), s->enclave);

		if (shard_at(other)->total > 0 && take_from_shard(s, other, false)) {
			COUNT(steals);
			return true;
		}
	}
	return false;
}

/* Whether another shard has a task in a lane that comes before all that this CPU could run. */
__noinline bool has_earlier(struct search *s __arg_nonnull, u32 ours, u32 theirs)
{
	struct tt_plan *plan = plan_at(s->plan);
	u64 order;

	if (!plan || plan->nr_classes <= 1)
		return false;
	order = plan->has_shares ? order_lanes(s->plan, s->now) : PLAIN_ORDER;
	for (u32 step = 0; step < SPARE_LANE; step++, order >>= 4) {
		if ((order & 15) == s->lane || waiting_in(shard_at(ours), order & 15) > 0)
			break;
		if (waiting_in(shard_at(theirs), order & 15) > 0)
			return serves_lane(s, plan, order & 15);
	}
	return false;
}

/*
 * For a busy CPU, now and then: returns one other domain's shard, if that is more crowded or has an
 * earlier class waiting.
 */
__noinline s32 crowded_shard(struct search *s __arg_nonnull)
{
	u32 home = domain_of(s->cpu), other, our_cpus, their_cpus;
	struct shard *ours = shard_at(shard_index(home, s->enclave)), *theirs;
	struct cpu_state *c = cpu_at(s->cpu);
	s64 waiting, one, here;

	if (s->mid_slice || time_before(s->now, c->balance_at))
		return -1;
	c->balance_at = s->now + BALANCE_PERIOD;
	other = neighbour(home, c->balance_turn++ % (nr_domains - 1));
	theirs = shard_at(shard_index(other, s->enclave));
	our_cpus = domain_cpus[BOUNDED(home, TT_MAX_DOMAINS)];
	their_cpus = domain_cpus[BOUNDED(other, TT_MAX_DOMAINS)];
	waiting = LOAD(theirs->total);
	if (waiting <= 0)
		return -1;
	if (has_earlier(s, shard_index(home, s->enclave), shard_index(other, s->enclave)))
		return shard_index(other, s->enclave);
	/* By weight for each CPU after the move, or one task would go to and fro. */
	one = (u64)time_delta(theirs->heft, 0) / waiting;
	here = ours->heft + one + (s->lane < OWN_LANE ? heft_of(c->rate) : one) * (s64)our_cpus;
	if ((theirs->heft - one + one * their_cpus) * our_cpus < here * their_cpus)
		return -1;
	return shard_index(other, s->enclave);
}

/* Returns true if the present task, if any, has lost the CPU. */
static __always_inline bool pick(struct search *s)
{
	struct cpu_state *c = cpu_at(s->cpu);
	bool own_first;
	s32 crowded;

	own_first = c->own_debt < (s64)OWN_CREDIT;
	if (unlikely(c->own_waiting > 0) && own_first &&
	    (take_first(s, CPU_QUEUES + s->cpu, false) || s->pending))
		return true;
	crowded = nr_domains > 1 ? crowded_shard(s) : -1;
	if (crowded >= 0 && take_from_shard(s, crowded, false)) {
		COUNT(steals);
		return true;
	}
	if (take_from_shard(s, shard_index(domain_of(s->cpu), s->enclave), true) && !s->owed)
		return true;
	if (s->lane < OWN_LANE && !s->owed)
		return false;
	if (unlikely(c->own_waiting > 0) && take_first(s, CPU_QUEUES + s->cpu, false)) {
		s->owed = false;
		return true;
	}
	if (s->lane == OWN_LANE)
		return false;
	return s->owed || (nr_domains > 1 && steal(s));
}
