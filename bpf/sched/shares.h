/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Bounds on a class's share of its enclave's CPU time. They change only the order of the lanes: a
 * class that is owed time goes before the others, and one that has had its most goes after them.
 *
 * For each bound a class has the time up to which it has had that share, which running moves on.
 */
#pragma once

/* How long a share that goes unused is kept. It must outlast the longest tick. */
#define SHARE_MEMORY (12 * MSEC)
/* How far a class runs into debt with time that its bound did not give it. */
#define SHARE_OVERDRAFT (4 * MSEC)
/* The longest slice of a task that keeps an earlier class waiting. */
#define SHARE_SLICE MSEC
/* Four bits to a lane, the first lowest. */
#define PLAIN_ORDER 0x876543210ULL

enum tier {
	OWED,
	WITHIN,
	PAST,
	LEFT_OVER, /* the spare lane */
	VISITING,  /* see guests.h */
};

struct account {
	u64 least_until;
	u64 most_until;
} __attribute__((aligned(64)));

TABLE(account, struct account, TT_MAX_ENCLAVES *TT_MAX_CLASSES)

__noinline u32 tier_of(u32 plan_id, u32 lane, u64 now)
{
	struct account *account = account_at(plan_id / TT_PLAN_SLOTS * TT_MAX_CLASSES + lane);
	struct tt_plan *plan = plan_at(plan_id);

	if (lane >= SPARE_LANE || !plan)
		return LEFT_OVER;
	if (plan->least_costs[BOUNDED(lane, TT_MAX_CLASSES)] && account->least_until <= now)
		return OWED;
	if (plan->most_costs[BOUNDED(lane, TT_MAX_CLASSES)] && account->most_until > now)
		return PAST;
	return WITHIN;
}

/* The lanes as a CPU should go through them now. */
__noinline u64 order_lanes(u32 plan_id, u64 now)
{
	u64 order = SPARE_LANE;

	for (u32 tier = LEFT_OVER; tier-- > OWED;) {
		for (u32 lane = SPARE_LANE; lane-- > 0;) {
			u64 fits = tier_of(plan_id, lane, now) == tier;

			barrier_var(fits);
			order = order << (4 * fits) | lane * fits;
		}
	}
	return order;
}

/* CPUs may race to bring an account up to date, which loses one's time at the end of a pause. */
static __always_inline void pay(u64 *until, u32 cost, u64 ran, bool entitled, u64 now)
{
	u64 span = ran * cost >> TT_COST_SHIFT;

	if (!cost)
		return;
	if (LOAD(*until) + SHARE_MEMORY < now)
		STORE(*until, now - SHARE_MEMORY);
	if (!entitled)
		span = MIN(span, (u64)time_delta(now + SHARE_OVERDRAFT, LOAD(*until)));
	__sync_fetch_and_add(until, span);
}

/* Enters what a CPU's task has run since the last time. */
__noinline int pay_share(u32 cpu, u32 plan_id)
{
	struct cpu_state *c = cpu_at(cpu);
	struct account *account = account_at(c->enclave * TT_MAX_CLASSES + c->class);
	struct tt_plan *plan = plan_at(plan_id);
	u32 class = BOUNDED(c->class, TT_MAX_CLASSES);
	/* More than this is from a CPU with no tick, for which nobody contended. */
	u64 ran = MIN(c->busy - c->paid, SHARE_MEMORY);

	c->paid = c->busy;
	if (!plan || c->lane == OWN_LANE || c->tier == VISITING)
		return 0;
	pay(&account->least_until, plan->least_costs[class], ran, c->tier == OWED, c->charged_at);
	pay(&account->most_until, plan->most_costs[class], ran, c->tier < PAST, c->charged_at);
	return 0;
}

/* Whether a task of a class before this one waits in a shard. */
static __always_inline bool holds_up_earlier(struct shard *shard, u32 lane)
{
	s32 waiting = 0;

	for (u32 earlier = 0; earlier < SPARE_LANE - 1; earlier++)
		waiting |= earlier < lane ? LOAD(shard->waiting[earlier]) : 0;
	return waiting > 0;
}

/* As preempt_time(), for a waking task that is in another lane than the one on the CPU. */
__noinline u64 preempt_by_share(struct task_state *t __arg_nonnull, u32 running, u64 now)
{
	u32 ours = tier_of(t->plan, t->class, now), theirs = tier_of(t->plan, running, now);
	bool earlier = (t->preempts >> (running & 7)) & 1;

	if (ours < theirs)
		return t->preempts ? now : 0;
	if (!earlier)
		return 0;
	return ours == theirs ? now : now + SHARE_SLICE;
}
