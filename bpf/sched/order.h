/* SPDX-License-Identifier: GPL-2.0-only */
/* The orders that a class can have: a waiting task's key, and whom a waking task preempts. */
#pragma once

/* Under least service, a task waits this many times its excess behind a fresh one. */
#define AGEING 16
/* In slices: the service after which a task is mature, and waits its turn with the long ones. */
#define MATURITY 16
/* How long that turn is. Long requests that ran side by side would all finish late. */
#define LONG_TURN (16 * MSEC)
/* How far the keys of young tasks, which are times, are before those of mature ones. */
#define YOUNG_LEAD (1ULL << 60)
/* While others wait, a waking task preempts in virtual time only when it is this far behind. */
#define WAKE_GRANULARITY (500 * USEC)
/* In virtual time, a task that yields lets those go first that are up to this far ahead. */
#define YIELD_LEAD (3 * MSEC)

/*
 * Under least service, tasks that have had less than this are served in order of arrival, a slice
 * at a time. It is two slices because a worker that takes its next request without sleeping looks
 * like one request, and is also billed for the switches and interrupts in between.
 */
static __always_inline u64 youth(struct task_state *t)
{
	return 2ULL * t->class_slice;
}

static __always_inline u64 maturity(struct task_state *t)
{
	return (u64)MATURITY * t->class_slice;
}

/* The key of a task that has had no service. */
static __always_inline u64 fresh_key(struct task_state *t, u32 shard, u64 now)
{
	return clock_at(shard_clock(shard, t->class))->now + now - YOUNG_LEAD;
}

/* A mature task's virtual time stands still until its turn ends, so that it keeps its place. */
static __always_inline void end_turn(struct task_state *t)
{
	t->vtime += weigh(t->turn, t->rate);
	t->turn = 0;
}

static __always_inline u64 key_of(struct task_struct *p, struct task_state *t, struct task_route *r,
				  u32 shard)
{
	u64 handicap = 0;
	bool earns = false;

	if (likely(t->order == TT_ORDER_VIRTUAL_TIME)) {
		earns = !t->idle;
		/* The slice of credit that it may have, and one more. */
		if (r->streamed)
			handicap = 2 * MIN(weigh(t->class_slice, t->rate), t->class_slice);
	} else if (t->order == TT_ORDER_LEAST_SERVICE) {
		if (r->streamed || t->meek)
			t->attained = MAX(t->attained, maturity(t));
		if (t->attained < maturity(t))
			return fresh_key(t, shard, r->now) +
			       time_delta(t->attained, youth(t)) * AGEING;
		if (t->turn >= LONG_TURN)
			end_turn(t);
		/* One that has begun its turn comes before those that arrived meanwhile. */
		handicap = t->turn ? -1 : 0;
	} else if (t->order == TT_ORDER_DEADLINE) {
		return due_time(p, t, r->now);
	} else {
		return r->now;
	}
	return place(p, t, shard, earns) + handicap;
}

/* What a task adds to its key when it offers its CPU to others. */
static __always_inline u64 yield_handicap(struct task_state *t, u32 lane)
{
	bool virtual = t->order == TT_ORDER_VIRTUAL_TIME || t->order == TT_ORDER_LEAST_SERVICE;

	return virtual && lane < SPARE_LANE ? weigh(YIELD_LEAD, t->rate) : SECOND;
}

/* Whether a task that lost its CPU in mid-slice goes back to where it stood in the queue. */
static __always_inline bool keeps_place(struct task_state *t)
{
	if (t->order == TT_ORDER_LEAST_SERVICE)
		return t->attained < youth(t);
	return t->order == TT_ORDER_FIFO || (t->order == TT_ORDER_DEADLINE && !t->dated);
}

/* That of a task on a CPU that is lent. */
#define GUEST_RANK 4

/* Ordinary tasks have 0. A task preempts any of a higher rank, and none of a lower one. */
static __always_inline u32 rank_of(struct task_state *t, u32 lane)
{
	return lane == OWN_LANE ? 0 : t->idle + 2 * (lane == SPARE_LANE);
}

/* The virtual time of the task on a CPU, as its shard sees it. */
static __always_inline u64 standing_of(struct cpu_state *c, u64 ran)
{
	return c->standing + clock_at(c->clock)->offset + weigh(ran, c->rate);
}

/*
 * When a waking task should take the CPU from the one that runs there: now, later, or 0 for not
 * before the slice ends.
 */
static __always_inline u64 preempt_time(struct cpu_state *c, struct task_state *t,
					struct task_route *r, bool borrows)
{
	u32 rank = rank_of(t, r->lane);
	u64 now = r->now, ran;

	if (!c->pid || c->shielded || c->lane == OWN_LANE)
		return 0;
	if (unlikely(c->enclave != t->enclave))
		return c->rank == GUEST_RANK ? now : 0;
	if (unlikely(c->rank != rank) && (t->proportional || c->lane == SPARE_LANE || rank > 1))
		return c->rank > rank ? now : 0;
	if (t->meek)
		return 0;
	if (c->lane != r->lane) {
		if (t->has_shares)
			return preempt_by_share(t, c->lane, now);
		return (t->preempts >> c->lane) & 1 ? now : 0;
	}
	if (r->streamed || c->class != t->class || !((t->preempts >> t->class) & 1))
		return 0;
	ran = time_delta(now, c->charged_at);
	if (t->order == TT_ORDER_LEAST_SERVICE)
		return now + MIN(time_delta(youth(t), c->attained + ran), t->class_slice);
	if (r->lane == SPARE_LANE)
		return 0;
	if (t->order == TT_ORDER_VIRTUAL_TIME) {
		/* Time since the running task last slept counts twice, which favours sleepers. */
		u64 awake = weigh(MIN(c->attained, t->class_slice) + ran, MIN(c->rate, t->rate));
		bool queue = shard_at(shard_index(domain_of(r->cpu), t->enclave))->total > 0;
		u64 key = r->key + (queue && !borrows ? weigh(WAKE_GRANULARITY, t->rate) : 0);

		return time_before(key, standing_of(c, ran) + awake) ? now : 0;
	}
	return t->order == TT_ORDER_DEADLINE && time_before(r->key, c->standing) ? now : 0;
}
