/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Runs a task ahead of every queue for one short slice, because a completion has woken it.
 *
 * The wake program marks such a wake-up in the entry of the CPU that makes it. The kernel goes from
 * there to select_cpu() on the same CPU, and to enqueue() on that one or on the task's.
 */
#pragma once

/* A task that hands its CPU over has this long to go to sleep, or else it is preempted. */
#define HANDOVER_GRACE (20 * USEC)
/* A CPU gives no boosts for a while with so many boosted tasks in line, or so many others late. */
#define BOOSTED_CROWD 4
#define OVERDUE_CROWD 8
#define OVERDUE (200 * USEC)
#define CROWD_REST (100 * MSEC)
#define WHOLE_BUDGET (1U << 31)
/* A task that lost the CPU is taken to be waiting for this long. So boosts keep it off no longer.
 */
#define RIVALRY (12 * MSEC)
/* Kernel priorities under this are real-time ones. */
#define FIRST_NORMAL_PRIO 100

struct mark_table {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, TT_MAX_CPUS);
	__uint(key_size, sizeof(u32));
	__uint(value_size, sizeof(struct tt_wake_cpu));
};

/* While the wake subsystem is on, the host puts its wake_cpus here. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, u32);
	__array(values, struct mark_table);
} sched_marks SEC(".maps");

static __always_inline void *marks(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&sched_marks, &zero);
}

static __always_inline struct tt_wake_cpu *mark_on(struct task_struct *p, u32 cpu)
{
	void *table = marks();
	struct tt_wake_cpu *mark =
		unlikely(table != NULL) ? bpf_map_lookup_elem(table, &cpu) : NULL;

	return mark && mark->marked == p->pid ? mark : NULL;
}

static __always_inline struct tt_wake_cpu *mark_of(struct task_struct *p)
{
	return mark_on(p, bpf_get_smp_processor_id());
}

/* A copy that stayed would boost the task's next wake-up too. */
static __always_inline void drop_mark(struct task_struct *p, u32 cpu)
{
	struct tt_wake_cpu *mark = mark_on(p, cpu);

	if (mark)
		mark->marked = 0;
}

static __always_inline void forward_mark(struct task_struct *p, u32 cpu)
{
	struct tt_wake_cpu *mark = mark_of(p);
	void *table = marks();

	if (mark && table)
		pass_mark(mark, table, cpu);
}

static __always_inline bool has_boost_left(struct cpu_state *c, struct tt_wake_cpu *mark, u64 now)
{
	return !time_before(now, c->boost_until) || c->boost_used < mark->budget_ns;
}

/*
 * Where tasks that serve completions wait only for one another, a boost for each is a boost for
 * none, and costs switches.
 */
static __always_inline bool is_needless(struct cpu_state *c, struct tt_wake_cpu *mark, u64 now)
{
	return c->pid && mark->marked_by != TT_SOURCE_HANDOFF &&
	       time_before(now, c->served_until) && !time_before(now, c->rival_at + RIVALRY);
}

static __always_inline void rest_boosts(struct cpu_state *c, u64 now)
{
	c->boost_until = now + CROWD_REST;
	c->boost_used = WHOLE_BUDGET;
}

/* As a task begins to run. In such a crowd, a boost for one would only delay the rest. */
static __always_inline void watch_for_crowd(struct task_state *t, struct cpu_state *c, u64 now)
{
	if (likely(!time_before(now, c->served_until)) || c->boosted)
		c->overdue = 0;
	else if (t->queued_at && time_delta(now, t->queued_at) > OVERDUE &&
		 ++c->overdue >= OVERDUE_CROWD)
		rest_boosts(c, now);
}

/* Quotas, weights, enclaves and the owners of cores all come before a boost. */
static __always_inline bool may_boost(struct task_state *t, struct task_route *r, u32 cpu)
{
	return !t->exclusive && !t->overdrawn && r->cpu == cpu && r->lane != SPARE_LANE;
}

/* The CPU that took a marked task's completion, if the task can be boosted there. Otherwise -1. */
__noinline s32 completion_cpu(struct task_struct *p __arg_trusted,
			      struct task_state *t __arg_nonnull, u64 now)
{
	struct task_struct *current = bpf_get_current_task_btf();
	u32 here = bpf_get_smp_processor_id();
	struct tt_wake_cpu *mark = mark_of(p);
	struct task_route r = {.now = now, .cpu = here};

	if (!mark || mark->marked_by == TT_SOURCE_PROVIDER || t->own || !may_run_on(p, here) ||
	    current->prio < FIRST_NORMAL_PRIO || !has_boost_left(cpu_at(here), mark, now) ||
	    is_needless(cpu_at(here), mark, now))
		return -1;
	find_route(p, t, &r);
	if (!may_boost(t, &r, here) || r.lane == OWN_LANE)
		return -1;
	scx_bpf_test_and_clear_cpu_idle(here);
	return here;
}

/* The flags with which a marked task goes straight to its CPU, or -1 if it is not boosted. */
__noinline s64 boost(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
		     struct task_route *r __arg_nonnull, bool idle)
{
	u32 cpu = cpu_of(p);
	u64 now = r->now;
	struct tt_wake_cpu *mark = mark_of(p);
	struct cpu_state *c = cpu_at(cpu);
	bool local = cpu == bpf_get_smp_processor_id();

	if (!mark || t->own)
		return -1;
	mark->marked = 0;
	drop_mark(p, cpu);
	t->served_up_to = p->se.sum_exec_runtime + mark->slice_ns;
	if (is_needless(c, mark, now))
		return -1;
	idle |= local && !bpf_get_current_task_btf()->pid;
	/* A CPU that runs no task of ours and is not known to be idle may have a real-time one. */
	if (!may_boost(t, r, cpu) || !(c->pid || idle)) {
		mark->passed_over++;
		return -1;
	}
	if (c->boosted && scx_bpf_dsq_nr_queued(SCX_DSQ_LOCAL_ON | cpu) >= BOOSTED_CROWD)
		rest_boosts(c, now);
	if (!has_boost_left(c, mark, now)) {
		mark->over_budget++;
		return -1;
	}
	if (!time_before(now, c->boost_until)) {
		c->boost_until = now + mark->period_ns;
		c->boost_used = 0;
	}
	mark->boosted++;
	t->boost_ns = mark->slice_ns;

	/* Boosted tasks take their turns in order, and each has an alarm for the end of its own. */
	if (!c->pid || c->boosted)
		return 0;
	if (c->shielded)
		return SCX_ENQ_HEAD;
	/* A waker that is preempted waits in the queue, where its answer cannot wake it. */
	if (local && !in_interrupt() &&
	    (mark->marked_by == TT_SOURCE_HANDOFF || mark->marked_by == TT_SOURCE_PROVIDER)) {
		set_alarm(cpu, now + HANDOVER_GRACE, now);
		return SCX_ENQ_HEAD;
	}
	COUNT(preemptions);
	return SCX_ENQ_PREEMPT;
}
