/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The CPUs of nohz_full. A task that is alone on one gets a slice with no end, and the kernel stops
 * the tick. The kernel looks at a slice only when it switches to a task, so the tick cannot be
 * counted on there: every other slice ends by an alarm, and whoever queues a task sets one.
 */
#pragma once

static __always_inline bool is_nohz_full(u32 cpu)
{
	return has_nohz_full && places[BOUNDED(cpu, TT_MAX_CPUS)].nohz_full;
}

/* Whether a task waits that could run on the CPU. */
__noinline bool is_awaited(u32 cpu, u64 now)
{
	u32 index = shard_index(domain_of(cpu), enclave_of_cpu(cpu)), lane;
	struct shard *shard = shard_at(index);

	if (cpu_at(cpu)->own_waiting > 0 || scx_bpf_dsq_nr_queued(SCX_DSQ_LOCAL_ON | cpu) > 0)
		return true;
	bpf_for(lane, 0, shard->total > 0 ? NR_LANES : 0) {
		if (waiting_in(shard, lane) > 0 &&
		    has_overdue(lane_queue(index, lane), cpu, now + SECOND))
			return true;
	}
	return false;
}

/* A task on a little CPU needs its ticks to find a big one. */
static __always_inline bool is_lone(struct task_state *t, u32 cpu, u64 now)
{
	return !t->capped && !t->exempt && !t->rescued && !t->boost_ns &&
	       (t->confined || t->packs || !is_little(cpu)) && !is_awaited(cpu, now);
}

/* Sets the kernel's slice for the task on such a CPU. With switched, it has just got there. */
__noinline int time_slice(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			  u32 cpu, u64 now, bool switched)
{
	struct cpu_state *c = cpu_at(cpu);

	/* A task can be stopped and started while it is being preempted; see begin_slice(). */
	if (switched && is_on_cpu(p) && !p->scx.slice) {
		c->tickless = false;
		return 0;
	}
	c->lone = (switched || c->tickless) && is_lone(t, cpu, now);
	if (switched)
		c->tickless = c->lone;
	c->prepaid = 0;
	c->generation = t->generation;
	scx_bpf_task_set_slice(p, c->lone ? SCX_SLICE_INF : TICK_SLICE + t->class);
	if (!c->lone)
		set_alarm(cpu, c->slice_end, now);
	return 0;
}

/* For a task that now waits for the CPU. */
static __always_inline void end_solitude(u32 cpu, u64 now)
{
	struct cpu_state *c = cpu_at(cpu);

	if (has_nohz_full && c->lone)
		set_alarm(cpu, later(c->slice_end, now), now);
}

__noinline bool needs_review(u32 pid)
{
	struct task_struct *p = bpf_task_from_pid(pid);
	struct task_state *t;
	bool moved;

	if (!p)
		return false;
	t = task_of(p);
	moved = t && t->restless && may_have_moved(p, t);
	bpf_task_release(p);
	return moved;
}

/*
 * For the periodic pass, which bills a lone task from afar, and interrupts it if it has missed a
 * waiting task, a new quota, a new plan or a change of its class.
 */
__noinline int watch_lone(u32 cpu, u64 now)
{
	struct tt_settings *settings = settings_at(0);
	struct cpu_state *c = cpu_at(cpu);
	struct tt_group *g = group_at(c->group);
	u64 ran = time_delta(now, c->charged_at + c->prepaid);

	if (!c->lone || !g || !settings)
		return 0;
	c->prepaid += ran;
	bill(cpu, c->group, c->class, ran);
	if (is_awaited(cpu, now) || g->cap || c->generation != settings->generation ||
	    needs_review(c->pid))
		scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	return 0;
}
