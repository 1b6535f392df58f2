/* SPDX-License-Identifier: GPL-2.0-only */
/* The CPU for a task that wakes: its waker's, or one that it may preempt. */
#pragma once

/* Stands in place of the flags with which a task goes straight to a CPU. */
#define MUST_QUEUE (-1)
/* Tasks skip the queues only while the CPU still gets to its queues this often. */
#define SHORTCUT_LIMIT (10 * MSEC)
/* A task that has run this long since it woke loses little by being preempted. */
#define HOG (500 * USEC)

/* How many CPUs run a task that has a rank. */
s32 lowly_cpus __attribute__((aligned(64)));

static __always_inline void set_rank(struct cpu_state *c, u32 cpu, u32 rank)
{
	if (likely(c->rank == rank))
		return;
	if (!c->rank != !rank) {
		__sync_fetch_and_add(&domain_at(domain_of(cpu))->lowly, rank ? 1 : -1);
		__sync_fetch_and_add(&lowly_cpus, rank ? 1 : -1);
	}
	c->rank = rank;
}

static __always_inline bool may_skip_queues(struct cpu_state *c, u64 now)
{
	return time_before(now, c->dispatched_at + SHORTCUT_LIMIT);
}

/*
 * Whether the task can wait on a CPU for the one that runs there, and pass over nobody. Where
 * others wait, it takes over the rest of that one's slice, so the two together get what one would.
 */
static __always_inline bool may_follow(struct task_state *t, struct task_route *r, u32 cpu)
{
	u32 shard = shard_index(domain_of(cpu), t->enclave);
	struct cpu_state *c = cpu_at(cpu);

	if (c->lane != r->lane || c->enclave != t->enclave || c->own_waiting > 0 || c->lender ||
	    c->rank != rank_of(t, r->lane) || !may_skip_queues(c, r->now))
		return false;
	if (shard_at(shard)->total <= 0)
		return t->rate <= c->rate && !t->meek;
	if (!t->proportional || r->queue != lane_queue(shard, 0) || r->streamed ||
	    t->rate > c->rate || !time_before(r->now, c->slice_end) ||
	    !time_before(r->key, standing_of(c, t->class_slice)))
		return false;
	t->slice = c->slice_end - r->now;
	t->follows = true;
	return true;
}

enum victim {
	NO_VICTIM,
	BRIEF,
	OWN_HOG,
	LENDER,
	OTHER_HOG,
	LOWLY
};

__noinline u32 judge_victim(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			    struct task_route *r __arg_nonnull, u32 cpu)
{
	struct cpu_state *c = cpu_at(cpu);

	if (preempt_time(c, t, r, r->lender == cpu + 1) != r->now || !may_use(p, t, cpu))
		return NO_VICTIM;
	if (c->rank > rank_of(t, r->lane))
		return LOWLY;
	if (r->lender == cpu + 1)
		return LENDER;
	if (c->lane == r->lane && c->attained + time_delta(r->now, c->charged_at) < HOG)
		return BRIEF;
	return c->group == t->group ? OWN_HOG : OTHER_HOG;
}

/* A CPU of the domain that runs a task of a higher rank, or -1. */
__noinline s32 find_lowly(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			  struct task_route *r __arg_nonnull, u32 first)
{
	u32 cpu = first;

	bpf_repeat(32) {
		if (cpu_at(cpu)->rank && judge_victim(p, t, r, cpu) == LOWLY)
			return cpu;
		cpu = next_cpu(cpu);
		if (cpu == first)
			break;
	}
	return -1;
}

/* The CPU that the task may preempt at once with least harm, or -1. */
__noinline s32 find_victim(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			   struct task_route *r __arg_nonnull)
{
	u32 home = domain_of(r->cpu), cpu = r->cpu, best = NO_VICTIM, i;
	s32 found = -1;

	if (unlikely(lowly_cpus > 0) && !t->idle) {
		bpf_for(i, 0, nr_domains) {
			u32 domain = i ? neighbour(home, i - 1) : home;

			if (domain_at(domain)->lowly > 0)
				found = find_lowly(p, t, r, i ? first_cpu(domain) : r->cpu);
			if (found >= 0)
				return found;
		}
	}
	if (t->meek || !t->preempts || (r->streamed && t->proportional))
		return -1;
	if (r->lender && judge_victim(p, t, r, r->lender - 1) == LENDER) {
		best = LENDER;
		found = r->lender - 1;
	}
	bpf_repeat(32) {
		bool no_better = best >= OWN_HOG && cpu_at(cpu)->group == t->group;
		u32 victim = no_better ? NO_VICTIM : judge_victim(p, t, r, cpu);

		if (victim > best) {
			best = victim;
			found = cpu;
		}
		cpu = next_cpu(cpu);
		if (best >= OTHER_HOG || cpu == r->cpu)
			break;
	}
	return found;
}

/* The flags with which a task goes to a CPU that it may preempt, if it is to do so now. */
static __always_inline s64 try_preempt(struct task_state *t, struct task_route *r, u32 cpu)
{
	struct cpu_state *c = cpu_at(cpu);
	u64 due = preempt_time(c, t, r, r->lender == cpu + 1);

	if (due == r->now && may_skip_queues(c, due)) {
		/* So that the next wake-up looks elsewhere. */
		c->shielded = true;
		if (r->lender == cpu + 1)
			c->lends = true;
		COUNT(preemptions);
		return SCX_ENQ_PREEMPT;
	}
	if (due)
		set_alarm(cpu, due, r->now);
	return MUST_QUEUE;
}

/* An idle CPU has nothing in its queues to get to. */
static __always_inline s64 take_idle(u32 cpu, u64 now)
{
	cpu_at(cpu)->dispatched_at = now;
	return 0;
}
