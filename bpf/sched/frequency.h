/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What the cpufreq governor hears. Under sched_ext the kernel tracks no utilisation, and a governor
 * runs only when the scheduler calls it. This follows the kernel's own account, so that a governor
 * acts as it did: a mean in which the past halves every 32 ms, for each CPU and for each task.
 */
#pragma once

/* A CPU reports no more often than this, unless its class's bounds change. */
#define PACE_PERIOD MSEC
/* Levels have this many more bits than the kernel's scale. */
#define LEVEL_SHIFT 10
#define FULL_LEVEL (TT_FULL_SPEED << LEVEL_SHIFT)
/* Less than this asks for any CPU's lowest frequency. */
#define NEGLIGIBLE (TT_FULL_SPEED / 16)
/* The first boost for a task that has waited for I/O. It doubles while such waits go on. */
#define IO_BOOST (TT_FULL_SPEED / 8)
#define IO_GAP (4 * MSEC)
/* A call on an idle CPU itself makes ondemand take a sample. In a shorter pause it must not. */
#define LONG_PAUSE (128 * MSEC)

/* Between two halvings, a parabola is within 0.4% of the curve. */
static __always_inline u32 decay(u32 level, u64 ns)
{
	u64 steps = ns >> 15, part = steps % 1024;

	if (steps >= 20 * 1024)
		return 0;
	return (level >> steps / 1024) * ((1ULL << 30) - part * (704512 - 176 * part)) >> 30;
}

/*
 * Takes in the time since the last call, as work and then rest. Work on a slow CPU counts as the
 * shorter time that a fast one would need, and what that leaves over is added to the next rest.
 */
__noinline u32 follow_usage(struct usage *u __arg_nonnull, u64 runtime, u64 now, u32 speed)
{
	u64 window = time_delta(now, u->at), ran = MIN(runtime - u->runtime, window);
	u64 work = ran * speed / TT_FULL_SPEED;
	u32 level = FULL_LEVEL - decay(FULL_LEVEL - u->level, work);

	u->at = now;
	u->runtime = runtime;
	u->spare = level > FULL_LEVEL / 32 * 31 ? 0 : MIN(u->spare + ran - work, SECOND);
	if (window - ran > window / 8) {
		u->peak = MAX(level, (3 * u->peak + level) / 4);
		level = decay(level, window - ran + u->spare);
		u->spare = 0;
	}
	u->level = level;
	return level >> LEVEL_SHIFT;
}

/* What a task is likely to need: it often does again what it did before its last sleep. */
static __always_inline u32 demand_of(struct task_state *t)
{
	return MAX(t->usage.level, t->usage.peak) >> LEVEL_SHIFT;
}

/* schedutil adds a quarter to what it is told, and a bound is on the outcome. */
static __always_inline u32 within_bounds(u32 demand, union speeds bounds, u32 capacity)
{
	u32 scale = capacity * 4 / 5;

	if (bounds.most)
		demand = MIN(demand, bounds.most * scale / TT_FULL_SPEED);
	if (bounds.least == TT_FULL_SPEED)
		return TT_FULL_SPEED;
	return MAX(demand, bounds.least * scale / TT_FULL_SPEED);
}

static __always_inline u32 speed_of(u32 cpu)
{
	return scx_bpf_cpuperf_cur(cpu) * scx_bpf_cpuperf_cap(cpu) / TT_FULL_SPEED;
}

static __always_inline void tell_governor(u32 cpu, u32 demand)
{
	struct cpu_state *c = cpu_at(cpu);

	demand = within_bounds(demand, c->speeds, scx_bpf_cpuperf_cap(cpu));
	c->reported = MIN(demand, TT_FULL_SPEED);
	scx_bpf_cpuperf_set(cpu, MIN(demand, TT_FULL_SPEED));
}

/* For a CPU whose task has just gone to sleep. */
__noinline int report_rest(u32 cpu, u64 now)
{
	struct cpu_state *c = cpu_at(cpu);

	c->pace_at = now + PACE_PERIOD;
	tell_governor(cpu, follow_usage(&c->usage, c->busy, now, speed_of(cpu)));
	return 0;
}

__noinline int report_demand(struct task_struct *p __arg_trusted,
			     struct task_state *t __arg_nonnull, u32 cpu, u64 now)
{
	struct cpu_state *c = cpu_at(cpu);
	u32 boost = time_before(now, c->usage.at + IO_GAP) ? c->io_boost : 0;
	u32 speed = speed_of(cpu), demand = follow_usage(&c->usage, c->busy, now, speed);

	follow_usage(&t->usage, p->se.sum_exec_runtime, now, speed);
	boost = BPF_CORE_READ_BITFIELD_PROBED(p, in_iowait) ? MAX(2 * boost, IO_BOOST) : boost / 2;
	c->io_boost = MIN(boost, TT_FULL_SPEED);
	c->pace_at = now + PACE_PERIOD;
	c->speeds = t->speeds;
	/* For a lone task, no tick will come to raise it. */
	tell_governor(cpu, c->lone ? TT_FULL_SPEED : MAX(MAX(demand, demand_of(t)), c->io_boost));
	return 0;
}

static __always_inline void keep_pace(struct task_struct *p, struct task_state *t, u32 cpu, u64 now)
{
	struct cpu_state *c = cpu_at(cpu);

	if (unlikely(!time_before(now, c->pace_at) || c->speeds.both != t->speeds.both))
		report_demand(p, t, cpu, now);
}

/*
 * For the periodic pass. CPUs that share a clock run as fast as the neediest asks, so what an idle
 * one last said must fade. Returns whether there is more of that to do.
 */
static __always_inline bool fade_demand(u32 cpu, u64 now)
{
	struct cpu_state *c = cpu_at(cpu);
	u64 pause = time_delta(now, c->usage.at);

	if (!c->pid && c->reported >= NEGLIGIBLE &&
	    pause > (cpu == bpf_get_smp_processor_id() ? LONG_PAUSE : PACE_PERIOD)) {
		c->speeds.least = 0;
		tell_governor(cpu, decay(c->usage.level, pause) >> LEVEL_SHIFT);
	}
	return c->reported >= NEGLIGIBLE;
}
