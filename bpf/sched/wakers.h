/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What a wake-up can learn from the task that makes it, if that is of the same cgroup.
 *
 * One that wakes tasks again and again through pipes or sockets, and does not sleep, is streaming.
 * Those that it feeds do more in each turn if they wait for one, so they preempt nobody.
 *
 * One that nearly always sleeps right after waking a task is trusted to do so again. That task then
 * follows it on its CPU, if no other is idle.
 *
 * One that is preempted by the task that it woke, where that task is brief, only lends its CPU.
 * It stays there, and is spared the way through a queue.
 */
#pragma once

/* A streak grows by one with each wake-up, and halves with a sleep or a longer gap than this. */
#define STREAM_GAP (200 * USEC)
#define STREAMING 4
#define MAX_STREAK 32

/* To sleep within this earns one point of trust. To go on loses one a µs, up to TRUSTED. */
#define HANDOFF (15 * USEC)
#define TRUSTED 128
/* The longest that a task waits for a trusted waker or a borrower that goes on after all. */
#define HANDOFF_GRACE (200 * USEC)

/* A task that slept again within this is taken to be as quick the next time. */
#define BRIEF_RUN (20 * USEC)

static __always_inline bool is_waker(struct cpu_state *c, struct task_state *t)
{
	return c->pid && c->group == t->group && c->lane != OWN_LANE && !in_interrupt();
}

/* Counts a wake-up, and says whether the waker is streaming. */
static __always_inline bool add_to_streak(struct cpu_state *c, u64 now)
{
	if (time_before(c->last_wake + STREAM_GAP, now))
		c->streak /= 2;
	else if (c->streak < MAX_STREAK)
		c->streak++;
	c->last_wake = now;
	return c->streak >= STREAMING;
}

/* Notes a wake-up, and says whether the waker can be expected to sleep now. */
static __always_inline bool hands_off(struct cpu_state *c, u64 now)
{
	if (c->first_wake)
		return false;
	c->first_wake = now;
	return c->trusted;
}

static __always_inline bool may_borrow(struct task_state *t, struct cpu_state *c)
{
	return t->brief && t->proportional && !c->lender;
}

/* For a runnable task that loses its CPU: whether it waits there. Its route must still hold. */
static __always_inline bool lend(struct task_struct *p, struct task_state *t, struct cpu_state *c)
{
	if (!c->lends || !t->slice || t->capped || t->restless)
		return false;
	c->lender = p->pid;
	c->recalls = p->nr_cpus_allowed > 1;
	t->queued_at = c->charged_at;
	return true;
}

static __always_inline void waker_starts(struct cpu_state *c, struct task_state *t, u32 cpu,
					 u64 now)
{
	if (c->lender == c->pid)
		c->lender = 0;
	else if (c->lender && c->recalls)
		set_alarm(cpu, now + HANDOFF_GRACE, now);
	c->lends = false;
	c->first_wake = 0;
	c->last_wake = now;
	c->streak = t->streak;
	c->trusted = t->trust >= TRUSTED;
}

static __always_inline void waker_stops(struct cpu_state *c, struct task_state *t, bool runnable)
{
	u64 went_on = time_delta(c->charged_at, c->first_wake);

	t->streak = runnable ? c->streak : c->streak / 2;
	if (!c->first_wake)
		return;
	if (went_on > HANDOFF)
		t->trust = time_delta(t->trust, MIN(went_on / USEC, TRUSTED));
	else if (!runnable && t->trust < 2 * TRUSTED - 1)
		t->trust++;
}
