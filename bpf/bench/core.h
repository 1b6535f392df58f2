/* SPDX-License-Identifier: GPL-2.0-only */
/* The kernel's side of a wake-up, a switch and a tick: which callbacks it makes, and when. */
#pragma once

#define ASLEEP 1
#define SCHED_FIFO 1
#define SCHED_RR 2

static u64 tick_ns;
/* What a task loses by being preempted, and the least that a wait takes. */
static u64 switch_ns;

static void finish_burst(void *subject, u64 serial);

static inline bool is_realtime(struct task_struct *p)
{
	return p->policy == SCHED_FIFO || p->policy == SCHED_RR;
}

static inline bool is_ours(struct task_struct *p)
{
	return p->pid && !is_realtime(p);
}

static void update_current(u32 cpu)
{
	struct task_struct *p = on_cpus[cpu];
	u64 ran = clock_now - runqueues[cpu].billed_at;

	runqueues[cpu].billed_at = clock_now;
	if (!p->pid)
		return;
	p->se.sum_exec_runtime += ran;
	p->left -= MIN(p->left, ran);
	p->scx.slice -= MIN(p->scx.slice, ran);
	p->cgroups->dfl_cgrp->runtime += ran;
}

static void end_wait(struct task_struct *p)
{
	struct cgroup *cgroup = p->cgroups->dfl_cgrp;
	u64 waited = clock_now - p->waiting_since + switch_ns;

	cgroup->waited += waited;
	cgroup->waits[wait_bucket(waited)]++;
	p->longest_wait = MAX(p->longest_wait, waited);
	p->waiting_since = 0;
}

/* Puts a task where select_cpu() has sent it or, if that has not, where enqueue() does. */
static void enqueue_task(struct task_struct *p, u64 flags)
{
	u32 cpu = cpu_of(p);
	struct queue *local = &runqueues[cpu].local;
	struct task_struct *current = on_cpus[cpu];

	if (!sent.id)
		trimtab_enqueue(p, flags);
	if (sent.sorted)
		link_by_key(queue_of(sent.id), p);
	else
		link_after(local,
			   sent.flags & (SCX_ENQ_HEAD | SCX_ENQ_PREEMPT) ? NULL : local->last, p);
	if (!current->pid || ((sent.flags & SCX_ENQ_PREEMPT) && is_ours(current) && current != p)) {
		current->scx.slice = 0;
		unsettle(cpu)->resched = true;
	}
	sent = (typeof(sent)){};
}

/* Real-time tasks run in the order of their arrival, on a CPU that has no other if there is one. */
static void wake_realtime(struct task_struct *p)
{
	u32 cpu = cpu_of(p);

	EACH_CPU(other) {
		if ((is_realtime(on_cpus[cpu]) || runqueues[cpu].realtime.first) &&
		    bpf_cpumask_test_cpu(other, p->cpus_ptr))
			cpu = other;
	}
	p->thread_info.cpu = cpu;
	link_after(&runqueues[cpu].realtime, runqueues[cpu].realtime.last, p);
	unsettle(cpu)->resched = true;
}

/* From this_cpu. */
static void wake_task(struct task_struct *p, u64 flags)
{
	p->__state = 0;
	p->registers.syscallno = -1;
	/* It had not yet left its CPU, so it goes on. */
	if (p->on_cpu) {
		runqueues[cpu_of(p)].burst = appoint(clock_now, finish_burst, p);
		return;
	}
	p->waiting_since = clock_now;
	if (is_realtime(p)) {
		wake_realtime(p);
		return;
	}
	if (enclave_at(0)->hooks & TT_HOOK_WAKERS)
		trimtab_waking(p);
	if (p->nr_cpus_allowed > 1)
		p->thread_info.cpu = trimtab_select_cpu(p, cpu_of(p), flags);
	p->scx.flags |= SCX_TASK_QUEUED;
	enqueue_task(p, flags & SCX_WAKE_FORK ? 0 : SCX_ENQ_WAKEUP);
}

static struct task_struct *choose_task(struct runqueue *rq, struct task_struct *prev)
{
	bool queued = prev->scx.flags & SCX_TASK_QUEUED;

	if (is_realtime(prev) && !prev->__state)
		return prev;
	if (rq->realtime.first)
		return rq->realtime.first;
	if (!(queued && prev->scx.slice) && !rq->local.first)
		trimtab_dispatch(this_cpu, is_ours(prev) ? prev : NULL);
	return queued && prev->scx.slice ? prev : rq->local.first ?: &rq->idle;
}

static void put_back(struct runqueue *rq, struct task_struct *prev, struct task_struct *next)
{
	trimtab_stopping(prev, true);
	prev->waiting_since = clock_now;
	prev->left += switch_ns;
	if (prev->scx.slice)
		link_after(&rq->local, NULL, prev);
	else
		enqueue_task(prev, next->pid ? 0 : SCX_ENQ_LAST);
}

static void schedule(u32 cpu)
{
	struct runqueue *rq = &runqueues[cpu];
	struct task_struct *prev = on_cpus[cpu], *next;

	this_cpu = cpu;
	update_current(cpu);
	if (prev->__state && is_ours(prev)) {
		trimtab_stopping(prev, false);
		prev->scx.flags &= ~SCX_TASK_QUEUED;
	}
	next = choose_task(rq, prev);
	rq->resched = false;
	mark_idle(cpu, !next->pid);
	if (next == prev)
		return;
	if (next->pid)
		unlink_task(next);
	if (prev->scx.flags & SCX_TASK_QUEUED)
		put_back(rq, prev, next);
	for (s32 left = is_realtime(next) ? rq->local.length : 0; left > 0; left--) {
		struct task_struct *p = rq->local.first;

		unlink_task(p);
		enqueue_task(p, 0);
	}
	if (is_ours(next))
		trimtab_running(next);
	prev->on_cpu = false;
	next->on_cpu = true;
	on_cpus[cpu] = next;
	rq->burst = next->pid ? appoint(clock_now + next->left, finish_burst, next) : 0;
	if (next->pid)
		end_wait(next);
	else if (rq->local.first)
		unsettle(cpu)->resched = true;
	if (prev->__state == TASK_DEAD)
		by_pid[prev->pid] = NULL;
}

/* Carries out kicks and switches. False if CPUs keep calling one another, which takes time. */
static bool settle_cpus(void)
{
	for (u32 turns = 0; nr_unsettled; turns++) {
		u32 cpu = unsettled[first_unsettled];
		struct runqueue *rq = &runqueues[cpu];

		if (turns > 64 * cpu_limit)
			return false;
		first_unsettled = (first_unsettled + 1) % TT_MAX_CPUS;
		nr_unsettled--;
		rq->listed = false;
		if (rq->kicks & 1 << SCX_KICK_PREEMPT)
			on_cpus[cpu]->scx.slice = 0;
		rq->resched |= rq->kicks & ~(on_cpus[cpu]->pid ? 1 << SCX_KICK_IDLE : 0);
		rq->kicks = 0;
		if (rq->resched && bpf_cpumask_test_cpu(cpu, &online_cpus))
			schedule(cpu);
	}
	return true;
}

static void tick(void *subject, u64 serial)
{
	EACH_CPU(cpu) {
		update_current(cpu);
		if (is_ours(on_cpus[cpu]) && !on_cpus[cpu]->scx.slice)
			unsettle(cpu)->resched = true;
	}
	appoint(clock_now + tick_ns, tick, NULL);
}
