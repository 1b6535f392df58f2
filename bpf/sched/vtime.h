/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Virtual time. A task's grows by its CPU time times its rate, which weights.h derives from the
 * cgroup tree. A clock follows the tasks that start to run, and a task's distance past its clock is
 * its debt.
 *
 * Tasks that their affinity pens up on a few CPUs may be more or less crowded than the rest, so
 * they have a clock of their own. Whenever none of them waits, it is brought up to the shard's,
 * less the credit that a task may have.
 */
#pragma once

/* A rate of one, which is that of a task at nice 0 in the root cgroup, is 1 << RATE_SHIFT. */
#define RATE_SHIFT 16
#define MIN_RATE 16
#define MAX_RATE 0xffffffffULL
/* In CPU time. More can only be left from a higher rate. */
#define MAX_DEBT (100 * MSEC)
/* In slices: the most further credit, for a task that has slept and for one that has not. */
#define SLEEPERS_CREDIT 8
#define RUNNERS_CREDIT 32
#define UNPENNED TT_MAX_CPUS

static __always_inline u32 rate_of(struct share *share, u32 weight)
{
	u64 rate = share->stretch * ((NORMAL_WEIGHT << RATE_SHIFT) / ROOT_STRETCH) / weight;

	return MIN(MAX(rate, MIN_RATE), MAX_RATE);
}

/* The weight that a rate stands for. */
static __always_inline u32 heft_of(u32 rate)
{
	return (u32)MAX_RATE / rate;
}

static __always_inline u64 weigh(u64 ns, u32 rate)
{
	return ns * rate >> RATE_SHIFT;
}

/* In CPU time. */
static __always_inline u64 debt_of(u64 vtime, u32 clock, u32 rate)
{
	u64 lag;

	if (!clock)
		return 0;
	lag = time_delta(vtime, clock_at(clock)->now);
	return (MIN(lag, weigh(MAX_DEBT, rate)) << RATE_SHIFT) / rate;
}

static __always_inline u32 shard_clock(u32 shard, u32 class)
{
	return shard * TT_MAX_CLASSES + class + 1;
}

/* The first CPU of a shard that the task may use, unless it may use them all. */
__noinline u32 find_pen(struct task_struct *p __arg_trusted, u32 shard)
{
	u32 first = first_cpu(shard / TT_MAX_ENCLAVES), cpu = first, pen = UNPENNED;
	bool barred = false;

	bpf_repeat(TT_MAX_CPUS) {
		if (enclave_of_cpu(cpu) == shard % TT_MAX_ENCLAVES) {
			if (!may_run_on(p, cpu))
				barred = true;
			else if (pen == UNPENNED)
				pen = cpu;
		}
		cpu = next_cpu(cpu);
		if (cpu == first)
			break;
	}
	return barred ? pen : UNPENNED;
}

/* A task keeps its credit or its debt. */
__noinline int change_clock(struct task_state *t __arg_nonnull, u32 id)
{
	t->vtime = t->clock ? t->vtime - clock_at(t->clock)->now : weigh(t->vtime, t->rate);
	t->vtime += clock_at(id)->now;
	t->clock = id;
	return 0;
}

/* Puts the task on the clock that it has in a shard. */
static __always_inline struct clock *clock_for(struct task_struct *p, struct task_state *t,
					       u32 shard)
{
	u32 id = shard_clock(shard, t->class);

	if (unlikely(t->confined)) {
		if (t->pen_shard != shard + 1) {
			t->pen = find_pen(p, shard);
			t->pen_shard = shard + 1;
		}
		if (t->pen != UNPENNED)
			id = FIRST_PEN + t->pen * TT_MAX_CLASSES + t->class;
	}
	if (unlikely(t->clock != id))
		change_clock(t, id);
	return clock_at(id);
}

/*
 * How far behind its clock a task may be. It is a slice, and with more, light tasks would go first.
 * But light tasks take long strides, so some of them are well behind the clock that another has
 * moved on. A heavier task that gets less than its share must be able to stay behind those too.
 */
static __always_inline u64 credit_of(struct task_state *t, struct clock *clock)
{
	u64 slice = weigh(t->class_slice, t->rate), credit = MIN(slice, t->class_slice);

	if (unlikely(clock->stride > slice))
		credit += MIN(clock->stride - slice, slice) *
			  (t->attained ? RUNNERS_CREDIT : SLEEPERS_CREDIT);
	return credit;
}

/* Bounds the task's credit and its debt, and returns its virtual time as its shard sees it. */
static __always_inline u64 place(struct task_struct *p, struct task_state *t, u32 shard, bool earns)
{
	struct clock *clock = clock_for(p, t, shard);
	u64 now = LOAD(clock->now), credit = earns ? credit_of(t, clock) : 0;
	s64 lag = t->vtime - now;

	if (lag < -(s64)credit)
		t->vtime = now - credit;
	else if (lag > (s64)weigh(MAX_DEBT, t->rate))
		t->vtime = now + weigh(MAX_DEBT, t->rate);
	if (unlikely(t->clock >= FIRST_PEN) && clock->waiting <= 0) {
		struct clock *shared = clock_at(shard_clock(shard, t->class));
		u64 behind = time_delta(shared->now, now + clock->offset);

		credit = earns ? credit_of(t, shared) : 0;
		clock->offset = shared->now - MIN(behind, credit) - now;
	}
	return t->vtime + clock->offset;
}

/* For a task that starts to run in its turn. */
static __always_inline void advance_clock(struct task_state *t, struct clock *clock, u32 shard)
{
	if (time_before(clock->now, t->vtime)) {
		clock->now = t->vtime;
		clock->stride = weigh(t->class_slice, t->rate);
	}
	if (unlikely(t->clock >= FIRST_PEN)) {
		struct clock *shared = clock_at(shard_clock(shard, t->class));

		shared->now = later(shared->now, t->vtime + clock->offset);
	}
}
