/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Each CPU's timer, for slices shorter than a tick. It is never cancelled: clearing the alarm is
 * a store, and a timer that fires early only sets itself again.
 */
#pragma once

/* Setting a timer for less than this costs more than it gains. */
#define ALARM_SLOP (2 * USEC)

static int ring_alarm(void *map, u32 *cpu, struct timer_slot *alarm)
{
	struct cpu_state *c = cpu_at(*cpu);
	u64 now = scx_bpf_now(), due;

	/* Pairs with set_alarm(): one of the two sees the other's store. */
	__sync_lock_test_and_set(&c->timer_at, 0);
	due = LOAD(c->alarm);
	if (!due)
		return 0;
	if (time_before(now + ALARM_SLOP, due)) {
		c->timer_at = due;
		bpf_timer_start(&alarm->timer, due - now, BPF_F_TIMER_CPU_PIN);
	} else {
		c->alarm = 0;
		c->slice_end = MIN(c->slice_end, now);
		scx_bpf_kick_cpu(*cpu, SCX_KICK_PREEMPT);
	}
	return 0;
}

/* Makes the CPU call dispatch() at due, or sooner, with its slice over. */
__noinline int set_alarm(u32 cpu, u64 due, u64 now)
{
	struct timer_slot *alarm = alarm_of(cpu);
	struct cpu_state *c = cpu_at(cpu);
	u64 armed;

	if (!alarm || (c->alarm && time_before_eq(c->alarm, due)))
		return 0;
	__sync_lock_test_and_set(&c->alarm, due);
	armed = LOAD(c->timer_at);
	if (armed && time_before_eq(armed, due) && time_before(now, armed + MSEC))
		return 0;
	c->timer_at = due;
	bpf_timer_start(&alarm->timer, time_delta(due, now), BPF_F_TIMER_CPU_PIN);
	return 0;
}
