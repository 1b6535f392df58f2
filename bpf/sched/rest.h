/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * On an idle host the periodic pass rests, so that the CPUs can sleep. A task that wakes brings the
 * pass forward, and if every CPU is soon idle again, the last of them puts it back.
 */
#pragma once

#define REST_PERIOD (2 * SECOND)
/* Moving the timer twice is worth it for so many wake-ups in a rest, with so much work in all. */
#define REST_WAKES 200
#define REST_WORK (5 * MSEC)

enum rest_state {
	RESTING, /* also at the start, so that the first CPU to dispatch sets the timer */
	ROUSED,
	AWAKE,
};

ARRAY(sched_pass, struct timer_slot, 1, 0);

struct {
	u64 until;
	u64 roused_at;
	u64 work;
	u32 wakes;
	u32 forbidden; /* until the next pass */
} rest;

static __always_inline void schedule_pass(u64 delay)
{
	u32 zero = 0;
	struct timer_slot *slot = bpf_map_lookup_elem(&sched_pass, &zero);

	if (slot)
		bpf_timer_start(&slot->timer, delay, 0);
}

/* The timer stays on the CPU that sets it, and a CPU of nohz_full must not have it. */
__noinline int rouse(u64 now)
{
	if (is_nohz_full(bpf_get_smp_processor_id())) {
		scx_bpf_kick_cpu(housekeeper, 0);
	} else if (__sync_val_compare_and_swap(&chores.rest, RESTING, ROUSED) == RESTING) {
		rest.roused_at = now;
		schedule_pass(BUSY_PERIOD);
	}
	return 0;
}

static __always_inline void need_pass(u64 now)
{
	if (unlikely(chores.rest == RESTING))
		rouse(now);
}

static __always_inline void rest_until_due(u64 now)
{
	schedule_pass(rest.until - now);
	/* Pairs with forbid_rest(): either we see its flag, or it sees this. */
	__sync_lock_test_and_set(&chores.rest, RESTING);
	if (LOAD(rest.forbidden))
		rouse(now);
}

/* For a task that may wait while every CPU idles, so that only a pass would come for it. */
__noinline int forbid_rest(u64 now)
{
	__sync_lock_test_and_set(&rest.forbidden, 1);
	need_pass(now);
	return 0;
}

/* For a CPU that is about to idle while the pass is roused. */
__noinline int rest_again(u32 cpu, u64 now)
{
	const struct cpumask *idle = scx_bpf_get_idle_cpumask();
	u32 nr_idle = bpf_cpumask_weight(idle) + !bpf_cpumask_test_cpu(cpu, idle);

	scx_bpf_put_idle_cpumask(idle);
	if (nr_idle < nr_online || is_nohz_full(cpu) || LOAD(rest.forbidden) ||
	    __sync_val_compare_and_swap(&chores.rest, ROUSED, AWAKE) != ROUSED)
		return 0;
	rest.work += time_delta(now, rest.roused_at);
	if (++rest.wakes <= REST_WAKES && rest.work <= REST_WORK && time_before(now, rest.until))
		rest_until_due(now);
	return 0;
}

static __always_inline void begin_rest(u64 now)
{
	rest.until = now + REST_PERIOD;
	rest.work = rest.wakes = 0;
	rest_until_due(now);
}
