/* SPDX-License-Identifier: GPL-2.0-only */
/* Trimtab's sched_ext program: the kernel's callbacks. state.h describes the queues. */
#include <scx/common.bpf.h>
#include <bpf/bpf_core_read.h>

#include "abi.h"
#include "../include/waits.h"
#include "state.h"
#include "tickets.h"
#include "events.h"
#include "alarm.h"
#include "cores.h"
#include "quotas.h"
#include "groups.h"
#include "hints.h"
#include "route.h"
#include "slices.h"
#include "boost.h"
#include "watchdog.h"
#include "txn.h"
#include "pass.h"
#include "sweep.h"
#include "pick.h"
#include "control.h"

char _license[] SEC("license") = "GPL";

/* Tasks skip the queues only while the CPU still gets to its queues this often. */
#define SHORTCUT_LIMIT (10 * MSEC)

s32 BPF_STRUCT_OPS(trimtab_select_cpu, struct task_struct *p, s32 prev_cpu, u64 wake_flags)
{
	struct task_route r = {.cpu = prev_cpu};
	struct task_state *t = task_of(p);
	u64 now = scx_bpf_now();
	struct tt_class *class;
	struct tt_plan *plan;
	s32 cpu;

	if (!t)
		return prev_cpu;
	t->attained = 0;
	refresh(p, t);
	cpu = unlikely(mark_of(p) != NULL) ? completion_cpu(p, t, now) : -1;
	if (cpu >= 0)
		return cpu;
	find_route(p, t, &r, now);
	plan = plan_at(r.plan);
	if (!plan || (r.lane == OWN_LANE && !t->own))
		return prev_cpu;
	class = class_of(plan, r.class);
	/* The policy will choose. Claiming an idle CPU now would only wake the wrong one. */
	if (r.lane == plan->engine_class)
		return r.cpu;

	/* With SCX_WAKE_SYNC the waker's CPU may pass for idle, though the waker goes on. */
	if (t->own)
		cpu = scx_bpf_select_cpu_and(p, prev_cpu, 0, p->cpus_ptr, 0);
	else
		cpu = claim_idle(p, r.cpu, wake_flags & ~SCX_WAKE_SYNC, class,
				 class_mask(r.plan, r.class));
	if (cpu >= 0) {
		t->idle_cpu = cpu + 1;
		return cpu;
	}
	if (!t->own && (plan->nr_classes > 1 || class->order != TT_ORDER_VIRTUAL_TIME) &&
	    class->preempts)
		cpu = find_victim(p, &r, t->enclave, now);
	return cpu >= 0 ? cpu : r.cpu;
}

/* The flags with which one of our own threads goes straight to its CPU. */
static __always_inline u64 own_flags(struct cpu_state *c)
{
	struct tt_plan *plan = plan_at(plan_index(c->enclave));
	struct tt_enclave *e = enclave_at(c->enclave);

	if (!plan || !e || !c->pid || c->lane != plan->engine_class || plan->prompt || e->urgent)
		return SCX_ENQ_PREEMPT;
	/* An engine that only tops up a stage gains nothing by stopping the task that it just
	 * chose. */
	return SCX_ENQ_HEAD;
}

/* The flags with which a waking task goes straight to its CPU, or -1 if it must queue. */
static __always_inline s64 shortcut(struct task_struct *p, struct task_state *t,
				    struct task_route *r, struct tt_plan *plan, u32 cpu, bool idle,
				    u64 now)
{
	struct tt_class *class = class_of(plan, r->class);
	struct cpu_state *c = cpu_at(cpu);
	u64 due;

	/* A real-time task may have this CPU, and no sweep finds a task on a local queue. */
	if (t->own)
		return idle || c->pid || p->nr_cpus_allowed == 1 ? (s64)own_flags(c) : -1;
	if (!idle && time_delta(now, c->dispatched_at) > SHORTCUT_LIMIT && c->pid)
		return -1;
	if (is_cpu_kthread(p))
		return 0;
	if (r->cpu != cpu || r->lane == OWN_LANE || r->lane == plan->engine_class ||
	    plan->exclusive)
		return -1;
	if (idle)
		return 0;

	due = preempt_time(c, r, class, t->enclave, now);
	if (due == now) {
		COUNT(preemptions);
		return SCX_ENQ_PREEMPT;
	}
	if (due)
		set_alarm(cpu, due, now);
	return -1;
}

/* With no other task waiting, the engine can have staged nothing, so it should decide at once. */
static __always_inline void mark_urgent(struct task_state *t, struct task_route *r)
{
	struct shard *shard = shard_at(shard_index(domain_of(r->cpu), t->enclave));
	struct tt_enclave *e = enclave_at(t->enclave);

	if (e && t->woke && waiting_in(shard, r->lane) == 1)
		e->urgent = true;
}

/* Sees to it that someone comes for a task that has just been queued. */
static __always_inline void call_for(struct task_struct *p, struct task_state *t,
				     struct task_route *r, struct tt_plan *plan, u32 cpu, u64 flags,
				     u64 now)
{
	struct tt_class *class = class_of(plan, r->class);
	struct tt_mailbox *mailbox = mailbox_of(r->cpu);
	struct cpu_state *c = cpu_at(r->cpu);
	s32 idle;

	if (!mailbox)
		return;
	if (r->lane == plan->engine_class) {
		/* With a task staged on the only CPU, the engine can wait until that runs out. */
		if (plan->prompt || class->nr_cpus > 1 || !is_staged(&mailbox->next)) {
			mark_urgent(t, r);
			wake_engine(t->enclave);
		}
	} else if (r->lane == OWN_LANE) {
		/* dispatch() may have dropped the CPU's lock, past its look at this queue. */
		if (!c->pid && t->woke)
			scx_bpf_kick_cpu(r->cpu, SCX_KICK_PREEMPT);
	} else if (!(flags & SCX_ENQ_WAKEUP) && p->nr_cpus_allowed > 1) {
		idle = claim_idle(p, r->cpu, 0, class, class_mask(r->plan, r->class));
		if (idle >= 0)
			scx_bpf_kick_cpu(idle, SCX_KICK_IDLE);
	}
	/* After a wake-up the kernel itself reschedules an idle CPU. */
	if (r->cpu != cpu ||
	    ((flags & SCX_ENQ_LAST) && r->lane != plan->engine_class && !c->blocked))
		scx_bpf_kick_cpu(r->cpu, 0);
	if (c->pid && c->lane == r->lane && class->slice_ns < PRECISE_BELOW &&
	    class->order != TT_ORDER_LEAST_SERVICE)
		set_alarm(r->cpu, c->slice_end, now);
}

void BPF_STRUCT_OPS(trimtab_enqueue, struct task_struct *p, u64 flags)
{
	u32 cpu = scx_bpf_task_cpu(p);
	struct task_route r = {.cpu = cpu};
	struct task_state *t = task_of(p);
	u64 now = scx_bpf_now();
	struct tt_plan *plan;
	s64 direct = -1;
	bool idle;

	if (!t)
		goto unknown;
	retract(p, t, t->ticket);
	leave_queue(t);
	idle = t->idle_cpu == cpu + 1;
	t->idle_cpu = 0;
	t->woke = flags & SCX_ENQ_WAKEUP;
	if (t->woke)
		t->attained = t->slice = 0;
	refresh(p, t);
	find_route(p, t, &r, now);
	plan = plan_at(r.plan);
	if (!plan)
		goto unknown;

	/* A task that was interrupted keeps its place and the rest of its slice. */
	if (t->slice && t->lane == r.lane && r.lane < SPARE_LANE &&
	    keeps_place(class_of(plan, r.class), t))
		r.key = t->key;
	else
		t->slice = 0;
	t->key = r.key;
	t->class = r.class;
	t->lane = r.lane;
	t->cpu = r.cpu;
	t->misfit = r.misfit;
	/* The kernel's stall clock runs on through a change of affinity, nice or cgroup. */
	if (t->woke || !t->queued_at)
		t->queued_at = now;
	t->committed = t->rescued = false;
	t->boost_ns = 0;

	if (t->woke && unlikely(mark_of(p) != NULL))
		direct = boost(p, t, &r, idle, now);
	if (direct < 0 && r.queue < HELD_QUEUES && (t->woke || idle))
		direct = shortcut(p, t, &r, plan, cpu, idle, now);
	if (direct >= 0) {
		t->ticket = next_ticket(t->ticket, 0);
		if (unlikely(plan->watch) && !t->own)
			announce(p, t, plan);
		scx_bpf_dsq_insert(p, SCX_DSQ_LOCAL, TICK_SLICE + r.class, direct);
		return;
	}

	count_waiting(r.queue, t->group, 1);
	STORE(t->ticket, next_ticket(t->ticket, r.queue));
	scx_bpf_dsq_insert_vtime(p, r.queue, TICK_SLICE + r.class,
				 r.key + (r.queue < CPU_QUEUES ? plan->key_base : 0), 0);
	if (r.queue >= HELD_QUEUES) {
		COUNT(throttled);
		return;
	}
	if (r.lane == SPARE_LANE)
		COUNT(deferred);
	if (r.lane == plan->engine_class || (unlikely(plan->watch) && !t->own))
		announce(p, t, plan);
	call_for(p, t, &r, plan, cpu, flags, now);
	return;
unknown:
	scx_bpf_dsq_insert(p, SCX_DSQ_LOCAL, TICK_SLICE, 0);
	scx_bpf_kick_cpu(cpu, 0);
}

/* Bills the task that is on the CPU, and enters it in the search if it may go on here. */
__noinline int reconsider(struct task_struct *p __arg_trusted, struct search *s __arg_nonnull)
{
	struct task_route r = {.cpu = s->cpu};
	struct cpu_state *c = cpu_at(s->cpu);
	struct task_state *t = task_of(p);
	struct tt_plan *plan;

	if (!t)
		return 0;
	if (c->pid == p->pid)
		charge(t, s->cpu, s->now);
	else
		c->slice_end = s->now;
	refresh(p, t);
	find_route(p, t, &r, s->now);
	plan = plan_at(r.plan);
	if (!plan)
		return 0;
	s->mid_slice = time_before(s->now, c->slice_end);
	if (s->mid_slice && (t->rescued || t->boost_ns)) {
		s->lane = OWN_LANE;
		s->shielded = true;
		return 0;
	}
	t->boost_ns = 0;
	if (r.queue >= HELD_QUEUES || r.cpu != s->cpu || core_is_wanted(s->cpu, c))
		return 0;
	if (r.lane != OWN_LANE && !r.misfit && !class_has_cpu(class_of(plan, r.class), s->cpu))
		return 0;
	s->mid_slice &= r.lane == c->lane && t->enclave == c->enclave;
	s->lane = r.lane;
	s->key = r.key + plan->key_base;
	if (c->yielded)
		s->key += SECOND;
	t->class = r.class;
	t->lane = r.lane;
	t->rescued = false;
	if (!s->mid_slice)
		t->key = r.key;
	set_standing(c, t, class_of(plan, r.class));
	return 0;
}

/* Lets the task go on, if it can have its core. */
static __always_inline bool keep(struct task_struct *p, struct search *s, struct cpu_state *c)
{
	struct tt_plan *plan = plan_at(s->plan);
	struct task_state *t = task_of(p);
	struct tt_group *g = t ? group_at(t->group) : NULL;

	if (!t || !plan || !g)
		return false;
	if (plan->exclusive && !t->own && c->tenant != tenant_of(t, plan) &&
	    !claim_core(s->cpu, tenant_of(t, plan), false))
		return false;
	c->claimed = false;
	if (!s->mid_slice) {
		t->committed = false;
		begin_slice(p, t, s->cpu, s->now);
	} else if (unlikely(g->cap) && !t->rescued) {
		s32 left = allowance_of(p, t, g);

		if (left < (s64)PRECISE_BELOW)
			set_alarm(s->cpu, s->now + MAX(left, (s64)BOUNCE_SLICE), s->now);
	}
	scx_bpf_task_set_slice(p, TICK_SLICE + t->class);
	return true;
}

void BPF_STRUCT_OPS(trimtab_dispatch, s32 cpu, struct task_struct *prev)
{
	struct search s = {.now = scx_bpf_now(), .cpu = cpu, .lane = NO_LANE};
	struct domain_state *domain = domain_at(domain_of(cpu));
	struct cpu_state *c = cpu_at(cpu);
	struct tt_plan *plan;
	bool lost;

	c->dispatched_at = s.now;
	if (unlikely(LOAD(chores.releases_due)))
		release_held(cpu, s.now);
	if (unlikely(!time_before(s.now, domain->sweep_at) || domain->shifts_seen != chores.shifts))
		sweep_domain(cpu, domain_of(cpu), s.now);

	s.enclave = enclave_of_cpu(cpu);
	s.plan = plan_index(s.enclave);
	if (prev && (prev->scx.flags & SCX_TASK_QUEUED))
		reconsider(prev, &s);
	c->yielded = false;

	lost = !s.shielded && pick(&s);
	if (!lost && prev && s.lane != NO_LANE && keep(prev, &s, c))
		return;
	if (lost && s.lane != NO_LANE && !s.owed)
		COUNT(preemptions);

	plan = plan_at(s.plan);
	if (!plan)
		return;
	/* A task that could not have its core must not kick the CPU into trying for ever. */
	c->blocked = plan->exclusive;
	if (lost && !s.owed && !s.pending)
		return;
	if (unlikely(c->tenant))
		release_core(cpu);
	if (plan->engine_class != TT_NO_CLASS && !s.pending)
		report_idle(cpu, s.enclave, plan->epoch, s.owed);
}

void BPF_STRUCT_OPS(trimtab_running, struct task_struct *p)
{
	u32 cpu = scx_bpf_task_cpu(p);
	struct tt_mailbox *mailbox = mailbox_of(cpu);
	struct task_state *t = task_of(p);
	u64 now = scx_bpf_now();

	if (!t || !mailbox)
		return;
	retract(p, t, t->ticket);
	leave_queue(t);
	if (mailbox->idle)
		mailbox->idle = 0;
	if (t->queued_at && !t->own && !(p->flags & (PF_KTHREAD | PF_EXITING)))
		count_dispatch(t, cpu, now);
	t->queued_at = 0;
	begin_slice(p, t, cpu, now);
}

void BPF_STRUCT_OPS(trimtab_stopping, struct task_struct *p, bool runnable)
{
	u32 cpu = scx_bpf_task_cpu(p);
	struct cpu_state *c = cpu_at(cpu);
	struct task_state *t = task_of(p);
	u64 now = scx_bpf_now();

	if (!t)
		return;
	if (c->pid == p->pid) {
		charge(t, cpu, now);
		t->slice = t->committed || t->rescued || c->boosted ? 0
								    : time_delta(c->slice_end, now);
	}
	t->committed = t->rescued = false;
	t->boost_ns = 0;
	c->pid = 0;
	/* An alarm past the slice's end is the watchdog's. */
	if (time_before_eq(c->alarm, c->slice_end))
		c->alarm = 0;
	/* If dispatch() has claimed the core for the next task, the claim is no longer this one's.
	 */
	if (unlikely(c->tenant) && !c->claimed)
		release_core(cpu);
	/*
	 * With slice left, the kernel would park the task on this CPU's local queue, behind the
	 * real-time task that took the CPU and ahead of whatever wakes meanwhile.
	 */
	if (runnable)
		scx_bpf_task_set_slice(p, 0);
}

/* A waiting task that is taken off its queue comes back through enqueue(), unless it leaves us. */
void BPF_STRUCT_OPS(trimtab_disable, struct task_struct *p)
{
	struct task_state *t = task_of(p);

	if (t) {
		retract(p, t, t->ticket);
		leave_queue(t);
		t->queued_at = 0;
	}
}

bool BPF_STRUCT_OPS(trimtab_yield, struct task_struct *from, struct task_struct *to)
{
	struct cpu_state *c = cpu_at(scx_bpf_task_cpu(from));

	if (!to) {
		c->slice_end = c->charged_at;
		c->yielded = true;
		scx_bpf_task_set_slice(from, 0);
	}
	return false;
}

/* A real-time task has taken the CPU. The host leaves this out where the pass can do it. */
void BPF_STRUCT_OPS(trimtab_cpu_release, s32 cpu, struct scx_cpu_release_args *args)
{
	scx_bpf_reenqueue_local();
}

static void forget_class(struct task_struct *p)
{
	struct task_state *t = task_of(p);

	if (t)
		t->cgroup = 0;
}

void BPF_STRUCT_OPS(trimtab_set_cpumask, struct task_struct *p, const struct cpumask *cpus)
{
	forget_class(p);
}

void BPF_STRUCT_OPS(trimtab_cgroup_move, struct task_struct *p, struct cgroup *from,
		    struct cgroup *to)
{
	forget_class(p);
}

s32 BPF_STRUCT_OPS_SLEEPABLE(trimtab_init_task, struct task_struct *p,
			     struct scx_init_task_args *args)
{
	struct task_state *t =
		bpf_task_storage_get(&sched_tasks, p, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);

	if (!t)
		return -ENOMEM;
	t->group = ROOT_TASKS;
	t->own = p->tgid == own_process;
	return 0;
}

s32 BPF_STRUCT_OPS_SLEEPABLE(trimtab_cgroup_init, struct cgroup *cgroup,
			     struct scx_cgroup_init_args *args)
{
	add_group(cgroup, args->weight);
	return 0;
}

void BPF_STRUCT_OPS(trimtab_cgroup_exit, struct cgroup *cgroup)
{
	remove_group(cgroup);
}

s32 BPF_STRUCT_OPS_SLEEPABLE(trimtab_init)
{
	struct tt_group *root_tasks = group_at(ROOT_TASKS);
	struct timer_slot *alarm;
	u32 i = 0;
	s32 error;

	bpf_for(i, 0, nr_domains * TT_MAX_ENCLAVES * NR_LANES) {
		error = scx_bpf_create_dsq(lane_queue(i / NR_LANES, i % NR_LANES), -1);
		if (error)
			return error;
	}
	bpf_for(i, 0, nr_cpus) {
		alarm = alarm_of(i);
		if (!alarm)
			return -ENOENT;
		error = scx_bpf_create_dsq(CPU_QUEUES + i, -1) ?:
				bpf_timer_init(&alarm->timer, &sched_alarms, CLOCK_MONOTONIC) ?:
				bpf_timer_set_callback(&alarm->timer, ring_alarm);
		if (error)
			return error;
	}

	i = 0;
	alarm = bpf_map_lookup_elem(&sched_pass, &i);
	if (!alarm || !root_tasks)
		return -ENOENT;
	root_tasks->weight = 100;
	return bpf_timer_init(&alarm->timer, &sched_pass, CLOCK_MONOTONIC) ?:
		       bpf_timer_set_callback(&alarm->timer, run_pass) ?:
		       bpf_timer_start(&alarm->timer, BUSY_PERIOD, 0);
}

void BPF_STRUCT_OPS(trimtab_exit, struct scx_exit_info *info)
{
	u32 zero = 0;
	struct tt_exit *exit = bpf_map_lookup_elem(&sched_exit, &zero);

	if (!exit)
		return;
	bpf_probe_read_kernel_str(exit->reason, sizeof(exit->reason), info->reason);
	bpf_probe_read_kernel_str(exit->message, sizeof(exit->message), info->msg);
	bpf_probe_read_kernel_str(exit->dump, sizeof(exit->dump), info->dump);
	exit->restart =
		info->kind == SCX_EXIT_UNREG_KERN && (info->exit_code & SCX_ECODE_ACT_RESTART);
	__sync_lock_test_and_set(&exit->kind, info->kind);
	notify_host();
}

/*
 * There are no hotplug callbacks, so the kernel detaches us when a CPU comes or goes, and the host
 * attaches again with the new topology. No task can be stranded on the queue of an offline CPU.
 */
SCX_OPS_DEFINE(trimtab_ops, .select_cpu = (void *)trimtab_select_cpu,
	       .enqueue = (void *)trimtab_enqueue, .dispatch = (void *)trimtab_dispatch,
	       .running = (void *)trimtab_running, .stopping = (void *)trimtab_stopping,
	       .disable = (void *)trimtab_disable, .yield = (void *)trimtab_yield,
	       .cpu_release = (void *)trimtab_cpu_release,
	       .set_cpumask = (void *)trimtab_set_cpumask,
	       .cgroup_move = (void *)trimtab_cgroup_move, .init_task = (void *)trimtab_init_task,
	       .cgroup_init = (void *)trimtab_cgroup_init,
	       .cgroup_exit = (void *)trimtab_cgroup_exit, .init = (void *)trimtab_init,
	       .exit = (void *)trimtab_exit, .flags = SCX_OPS_ENQ_LAST | SCX_OPS_ENQ_EXITING,
	       .timeout_ms = 30000, .name = "trimtab");
