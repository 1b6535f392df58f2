/* SPDX-License-Identifier: GPL-2.0-only */
/* Trimtab's sched_ext program: the kernel's callbacks. state.h describes the queues. */
#include <scx/common.bpf.h>
#include <bpf/bpf_core_read.h>

#include "abi.h"
#include "../include/context.h"
#include "../include/held.h"
#include "../include/maps.h"
#include "../include/marks.h"
#include "../include/waits.h"
#include "state.h"
#include "tickets.h"
#include "events.h"
#include "alarm.h"
#include "cores.h"
#include "quotas.h"
#include "groups.h"
#include "hints.h"
#include "traits.h"
#include "loans.h"
#include "shares.h"
#include "siblings.h"
#include "terms.h"
#include "vtime.h"
#include "order.h"
#include "holds.h"
#include "route.h"
#include "wakers.h"
#include "heirs.h"
#include "parts.h"
#include "frequency.h"
#include "idle.h"
#include "placing.h"
#include "capacity.h"
#include "slices.h"
#include "boost.h"
#include "watchdog.h"
#include "tickless.h"
#include "active.h"
#include "rest.h"
#include "txn.h"
#include "guests.h"
#include "serving.h"
#include "extras.h"
#include "admit.h"
#include "weights.h"
#include "pass.h"
#include "sweep.h"
#include "pick.h"
#include "control.h"

char _license[] SEC("license") = "GPL";

/* Has enqueue() do the rest, and tells it whether the CPU was claimed as an idle one. */
static __always_inline s32 leave_to_enqueue(struct task_state *t, s32 idle, s32 otherwise)
{
	t->idle_cpu = MAX(idle + 1, 0);
	return idle >= 0 ? idle : otherwise;
}

/* An ordinary task is sent on its way from here, and the kernel then skips enqueue(). */
s32 BPF_STRUCT_OPS(trimtab_select_cpu, struct task_struct *p, s32 prev_cpu, u64 wake_flags)
{
	u32 here = bpf_get_smp_processor_id();
	struct task_state *t = task_of(p);
	struct cpu_state *waker = cpu_at(here);
	struct task_route r = {.cpu = prev_cpu};
	bool marked, handoff = false, borrows = false;
	s64 direct = MUST_QUEUE;
	s32 cpu;

	if (!t)
		return prev_cpu;
	refresh(p, t);
	if (unlikely(t->own))
		return leave_to_enqueue(t, claim_idle(p, t, prev_cpu), prev_cpu);
	r.now = scx_bpf_now();
	marked = mark_of(p);
	cpu = unlikely(marked) ? completion_cpu(p, t, r.now) : -1;
	if (cpu >= 0)
		return cpu;
	/* The policy will choose. Claiming an idle CPU now would only wake the wrong one. */
	if (unlikely(t->by_engine))
		return prev_cpu;

	begin_wait(t, !(wake_flags & SCX_WAKE_FORK), r.now);
	if (unlikely(t->split))
		choose_part(p, t, &r);
	if (t->woke && is_waker(waker, t)) {
		handoff = hands_off(waker, r.now);
		r.streamed = (wake_flags & SCX_WAKE_SYNC) && add_to_streak(waker, r.now) &&
			     !handoff && !t->is_server &&
			     shard_at(shard_index(domain_of(here), t->enclave))->total > 0;
		borrows = may_borrow(t, waker);
	}
	find_route(p, t, &r);
	if (unlikely(r.lane == OWN_LANE || t->by_engine))
		return prev_cpu;
	if (unlikely(marked || t->exclusive)) {
		cpu = leave_to_enqueue(t, claim_idle(p, t, r.cpu), r.cpu);
		forward_mark(p, cpu);
		return cpu;
	}
	take_route(t, &r);

	cpu = has_little ? find_big_victim(p, t, &r) : -1;
	if (cpu >= 0 && (direct = try_preempt(t, &r, cpu)) != MUST_QUEUE)
		goto send;
	cpu = claim_idle(p, t, r.cpu);
	handoff = handoff && cpu < 0 && may_use(p, t, here);
	/* Two tasks that take turns belong in one domain. */
	if (handoff && domain_of(here) != domain_of(r.cpu)) {
		r.cpu = here;
		find_route(p, t, &r);
		take_route(t, &r);
	}
	if (borrows && domain_of(here) == domain_of(r.cpu))
		r.lender = here + 1;

	if (cpu >= 0) {
		direct = take_idle(cpu, r.now);
	} else if (handoff && r.lender && judge_victim(p, t, &r, here) == LENDER) {
		cpu = here;
		direct = try_preempt(t, &r, here);
	} else if (handoff && may_follow(t, &r, here)) {
		set_alarm(here, r.now + HANDOFF_GRACE, r.now);
		cpu = here;
		direct = 0;
	} else if (t->woke) {
		cpu = find_victim(p, t, &r);
		direct = try_preempt(t, &r, cpu >= 0 ? cpu : r.cpu);
		cpu = cpu >= 0 ? cpu : r.cpu;
	}
	if (direct == MUST_QUEUE) {
		send_to_queue(p, t, &r, false);
		return r.cpu;
	}
send:
	t->cpu = cpu;
	send_to_cpu(p, t, direct, r.now);
	return cpu;
}

void BPF_STRUCT_OPS(trimtab_enqueue, struct task_struct *p, u64 flags)
{
	struct task_state *t = task_of(p);
	u32 cpu = cpu_of(p);
	struct task_route r = {.now = scx_bpf_now(), .cpu = cpu};
	struct cpu_state *c = cpu_at(cpu);
	s64 direct = MUST_QUEUE;
	bool idle, moves;

	if (!t) {
		scx_bpf_dsq_insert(p, SCX_DSQ_LOCAL, TICK_SLICE, 0);
		scx_bpf_kick_cpu(cpu, 0);
		return;
	}
	retract(p, t, t->ticket);
	leave_queue(t);
	idle = t->idle_cpu == cpu + 1;
	t->idle_cpu = 0;
	moves = (has_little || has_nohz_full) && t->next_cpu;
	if (moves) {
		r.cpu = may_run_on(p, t->next_cpu - 1) ? t->next_cpu - 1 : cpu;
		t->next_cpu = 0;
	}
	refresh(p, t);
	begin_wait(t, flags & SCX_ENQ_WAKEUP, r.now);
	if (unlikely(t->split))
		choose_part(p, t, &r);
	/* The kernel gives no flags for a pinned task's wake-up. It would preempt its own waker. */
	if (t->woke && p->nr_cpus_allowed == 1 && cpu == bpf_get_smp_processor_id() &&
	    is_waker(c, t)) {
		r.streamed = add_to_streak(c, r.now) && !t->is_server;
		r.lender = may_borrow(t, c) ? cpu + 1 : 0;
	}
	find_route(p, t, &r);
	take_route(t, &r);

	if (t->woke && unlikely(mark_of(p) != NULL))
		direct = boost(p, t, &r, idle);
	if (direct == MUST_QUEUE && (t->woke || idle))
		direct = shortcut(p, t, &r, cpu, idle);
	if (direct != MUST_QUEUE) {
		send_to_cpu(p, t, direct, r.now);
		return;
	}
	send_to_queue(p, t, &r, !idle && !moves);
	if (moves && r.queue < HELD_QUEUES)
		scx_bpf_kick_cpu(r.cpu, SCX_KICK_PREEMPT);
	/* After a wake-up the kernel itself reschedules an idle CPU. */
	if (r.queue < HELD_QUEUES &&
	    (r.cpu != cpu || ((flags & SCX_ENQ_LAST) && !awaits_engine(t, &r) && !c->blocked)))
		scx_bpf_kick_cpu(r.cpu, 0);
}

/*
 * The CPU for which a task that could go on should leave its own, or -1. That is a faster one, or
 * the same one, since only a switch stops the tick.
 */
static __always_inline s32 better_cpu(struct task_struct *p, struct task_state *t,
				      struct task_route *r)
{
	s32 cpu = is_little(r->cpu) ? find_faster(p, t, r) : -1;

	if (cpu < 0 && is_nohz_full(r->cpu) && !cpu_at(r->cpu)->tickless &&
	    is_lone(t, r->cpu, r->now))
		return r->cpu;
	return cpu;
}

/* Bills the task that is on the CPU, and enters it in the search if it may go on here. */
__noinline int reconsider(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			  struct search *s __arg_nonnull)
{
	struct task_route r = {.now = s->now, .cpu = s->cpu};
	struct cpu_state *c = cpu_at(s->cpu);

	if (c->pid == p->pid)
		charge(p, t, c, s->cpu);
	else
		c->slice_end = s->now;
	c->charged_at = s->now;
	if (unlikely(t->extras))
		charge_extras(t, s->cpu);
	t->holdable = !c->in_kernel;
	refresh(p, t);
	keep_pace(p, t, s->cpu, s->now);
	if (unlikely(c->yielded) && t->order == TT_ORDER_LEAST_SERVICE) {
		t->attained = MAX(t->attained, maturity(t));
		end_turn(t);
	}
	find_route(p, t, &r);
	s->mid_slice = time_before(s->now, c->slice_end);
	if (s->mid_slice && (t->rescued || t->boost_ns)) {
		s->lane = OWN_LANE;
		s->shielded = true;
		return 0;
	}
	t->boost_ns = 0;
	if (unlikely(t->visits) && t->enclave != s->enclave && r.lane != OWN_LANE &&
	    may_run_on(p, s->cpu))
		s->visiting = t->lane = r.lane;
	if (r.queue >= HELD_QUEUES || r.cpu != s->cpu || core_is_wanted(s->cpu, c))
		return 0;
	/* may_use() goes by it. */
	if (unlikely(t->shuns) && t->lane != r.lane) {
		t->lane = r.lane;
		c->slice_end = s->now;
	}
	if (r.misfit ? t->shuns && is_barred_from(t, r.lane, s->cpu)
		     : r.lane != OWN_LANE && !may_use(p, t, s->cpu))
		return 0;
	if ((has_little || has_nohz_full) && (t->next_cpu = better_cpu(p, t, &r) + 1))
		return 0;
	s->mid_slice &= r.lane == c->lane && t->enclave == c->enclave;
	s->lane = r.lane;
	s->key = r.key + t->key_base;
	if (unlikely(c->yielded))
		s->key += yield_handicap(t, r.lane);
	t->lane = r.lane;
	t->rescued = false;
	if (!s->mid_slice)
		t->key = r.key;
	set_standing(c, t);
	return 0;
}

/* Lets the task go on, if it can have its core. */
__noinline bool keep(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
		     struct search *s __arg_nonnull)
{
	struct tt_plan *plan = plan_at(s->plan);
	struct cpu_state *c = cpu_at(s->cpu);

	if (!plan || (plan->exclusive && !t->own && c->tenant != tenant_of(t, plan) &&
		      !claim_core(s->cpu, tenant_of(t, plan), false)))
		return false;
	c->claimed = false;
	if (!s->mid_slice) {
		t->committed = false;
		begin_slice(p, t, c, s->cpu, s->now, false);
	} else if (unlikely(t->capped) && !t->rescued) {
		u64 most = quota_slice(p, t);

		if (most < PRECISE_BELOW)
			set_alarm(s->cpu, s->now + most, s->now);
	}
	if (unlikely(t->extras))
		begin_extras(t, s->cpu, s->now, false);
	if (is_nohz_full(s->cpu))
		time_slice(p, t, s->cpu, s->now, false);
	else
		scx_bpf_task_set_slice(p, TICK_SLICE + t->class);
	return true;
}

/* For a CPU that its enclave has no use for. Returns true if it took a new guest. */
__noinline bool host_guest(struct search *s __arg_nonnull)
{
	bool has_guest = s->visiting != NO_LANE;

	if (!has_room_for_guest(s->cpu, s->enclave, s->plan))
		return false;
	s->spare = true;
	cpu_at(s->cpu)->unwanted = shard_at(shard_index(domain_of(s->cpu), s->enclave))->total;
	if (!(has_guest && s->mid_slice) && take_guest(s->cpu, s->visiting, s->now))
		return true;
	s->lane = s->visiting;
	return false;
}

void BPF_STRUCT_OPS(trimtab_dispatch, s32 cpu, struct task_struct *prev)
{
	struct search s = {.now = scx_bpf_now(), .cpu = cpu, .lane = NO_LANE, .visiting = NO_LANE};
	struct domain_state *domain = domain_at(domain_of(cpu));
	struct cpu_state *c = cpu_at(cpu);
	struct task_state *t = NULL;
	struct tt_plan *plan;
	bool lost, busy;

	c->dispatched_at = s.now;
	c->lender = 0;
	c->lends = false;
	need_pass(s.now);
	if (unlikely(LOAD(chores.releases_due)))
		release_held(cpu, s.now);
	if (unlikely(!time_before(s.now, domain->sweep_at) || domain->shifts_seen != chores.shifts))
		sweep_domain(cpu, domain_of(cpu), s.now);
	if (unlikely(c->debtor))
		hasten_debtor(cpu, s.now);

	s.enclave = enclave_of_cpu(cpu);
	s.plan = plan_index(s.enclave);
	if (prev && (prev->scx.flags & SCX_TASK_QUEUED))
		t = task_of(prev);
	if (prev && t)
		reconsider(prev, t, &s);
	else if (prev && unlikely(!time_before(s.now, c->pace_at)))
		report_rest(cpu, s.now);
	c->yielded = false;
	/* Pairs with send_to_queue(): either we see its count, or it sees this. */
	if (!t && shard_at(shard_index(domain_of(cpu), s.enclave))->total <= 0)
		__sync_lock_test_and_set(&domain->dozing, cpu + 1);

	lost = !s.shielded && pick(&s);
	if (unlikely(s.enclave) && !lost && s.lane == NO_LANE)
		lost = host_guest(&s);
	plan = plan_at(s.plan);
	if (!plan)
		return;
	if (!lost && prev && t && s.lane != NO_LANE && keep(prev, t, &s)) {
		busy = true;
		s.spare |= s.lane == SPARE_LANE;
	} else {
		busy = lost && !s.owed && !s.pending;
		if (lost && s.lane != NO_LANE && !s.owed)
			COUNT(preemptions);
		/* A task that could not have its core must not make the CPU try for ever. */
		c->blocked = plan->exclusive;
		if (!busy && unlikely(c->tenant))
			release_core(cpu);
		if (unlikely(chores.rest == ROUSED) && !lost && !t)
			rest_again(cpu, s.now);
	}
	/* To an engine, a CPU that runs a spare task is free. */
	if (plan->engine_class != TT_NO_CLASS && !s.pending &&
	    (!busy || (s.spare && !plan->exclusive)))
		report_idle(cpu, s.enclave, plan->epoch, s.owed);
}

void BPF_STRUCT_OPS(trimtab_running, struct task_struct *p)
{
	struct task_state *t = task_of(p);
	u64 now = switch_time(p);
	u32 cpu = cpu_of(p);
	struct cpu_state *c = cpu_at(cpu);

	if (!t)
		return;
	retract(p, t, t->ticket);
	leave_queue(t);
	if (unlikely(c->offered) && (t->lane != SPARE_LANE || t->exclusive) &&
	    !(t->visits && t->enclave != enclave_of_cpu(cpu))) {
		struct tt_mailbox *mailbox = mailbox_of(cpu);

		if (mailbox)
			mailbox->idle = 0;
		c->offered = false;
	}
	begin_slice(p, t, c, cpu, now, is_on_cpu(p));
	if (unlikely(t->extras))
		begin_extras(t, cpu, now, true);
	if (t->queued_at && !t->own && !(p->flags & (PF_KTHREAD | PF_EXITING)))
		count_dispatch(t, cpu, now);
	watch_for_crowd(t, c, now);
	t->queued_at = 0;
	waker_starts(c, t, cpu, now);
	c->starts++;
	if (is_nohz_full(cpu))
		time_slice(p, t, cpu, now, true);
	keep_pace(p, t, cpu, now);
}

void BPF_STRUCT_OPS(trimtab_stopping, struct task_struct *p, bool runnable)
{
	struct task_state *t = task_of(p);
	u32 cpu = cpu_of(p);
	struct cpu_state *c = cpu_at(cpu);

	if (!t)
		return;
	if (c->pid == p->pid) {
		charge(p, t, c, cpu);
		waker_stops(c, t, runnable);
		if (runnable && !t->own && !time_before(c->charged_at, c->served_until))
			c->rival_at = c->charged_at;
		if (runnable && !t->committed && !t->rescued && !c->boosted)
			t->slice = time_delta(c->slice_end, c->charged_at);
	}
	if (unlikely(p->flags & PF_EXITING))
		bequeath(t, c->charged_at);
	t->holdable = runnable && !c->in_kernel;
	t->committed = t->rescued = false;
	t->boost_ns = 0;
	c->pid = 0;
	set_rank(c, cpu, 0);
	if (unlikely(t->extras))
		end_extras(p, t, runnable);
	/* An alarm past the slice's end is the watchdog's. */
	if (time_before_eq(c->alarm, c->slice_end))
		c->alarm = 0;
	/* A claim that dispatch() made on the core is the next task's. */
	if (unlikely(c->tenant) && !c->claimed)
		release_core(cpu);
	/*
	 * With slice left, the kernel parks the task on this CPU's local queue. Only a lender wants
	 * that: another would wait for a real-time task, and go ahead of whatever wakes meanwhile.
	 */
	if (runnable)
		scx_bpf_task_set_slice(p, lend(p, t, c) ? TICK_SLICE + t->class : 0);
}

/* A waiting task that is taken off its queue comes back through enqueue(), unless it leaves us. */
void BPF_STRUCT_OPS(trimtab_disable, struct task_struct *p)
{
	struct task_state *t = task_of(p);

	if (t) {
		retract(p, t, t->ticket);
		leave_queue(t);
		t->queued_at = 0;
		if (t->known_to)
			say_farewell(p, t);
	}
}

bool BPF_STRUCT_OPS(trimtab_yield, struct task_struct *from, struct task_struct *to)
{
	struct cpu_state *c = cpu_at(cpu_of(from));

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

static void forget_terms(struct task_struct *p)
{
	struct task_state *t = task_of(p);

	if (t)
		t->cgroup = t->generation = 0;
}

void BPF_STRUCT_OPS(trimtab_set_cpumask, struct task_struct *p, const struct cpumask *cpus)
{
	forget_terms(p);
}

void BPF_STRUCT_OPS(trimtab_cgroup_move, struct task_struct *p, struct cgroup *from,
		    struct cgroup *to)
{
	forget_terms(p);
}

/* The kernel calls this for a change of policy too. */
void BPF_STRUCT_OPS(trimtab_set_weight, struct task_struct *p, u32 weight)
{
	forget_terms(p);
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
	t->weight = NORMAL_WEIGHT;
	t->rate = 1 << RATE_SHIFT;
	t->holdable = args->fork;
	if (args->fork)
		inherit(p, t, bpf_get_current_task_btf(), scx_bpf_now());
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
		/* The kernel starts every CPU at full speed. */
		cpu_at(i)->reported = places[BOUNDED(i, TT_MAX_CPUS)].online ? TT_FULL_SPEED : 0;
	}

	i = 0;
	alarm = bpf_map_lookup_elem(&sched_pass, &i);
	if (!alarm || !root_tasks)
		return -ENOENT;
	root_tasks->weight = 100;
	share_at(ROOT_TASKS)->stretch = ROOT_STRETCH;
	return bpf_timer_init(&alarm->timer, &sched_pass, CLOCK_MONOTONIC)
		       ?: bpf_timer_set_callback(&alarm->timer, run_pass);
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
	       .set_cpumask = (void *)trimtab_set_cpumask, .set_weight = (void *)trimtab_set_weight,
	       .cgroup_move = (void *)trimtab_cgroup_move, .init_task = (void *)trimtab_init_task,
	       .cgroup_init = (void *)trimtab_cgroup_init,
	       .cgroup_exit = (void *)trimtab_cgroup_exit, .init = (void *)trimtab_init,
	       .exit = (void *)trimtab_exit, .flags = SCX_OPS_ENQ_LAST | SCX_OPS_ENQ_EXITING,
	       .timeout_ms = 30000, .name = "trimtab");
