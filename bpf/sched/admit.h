/* SPDX-License-Identifier: GPL-2.0-only */
/* How a runnable task gets to a CPU or into a queue, and who is told. */
#pragma once

/* The longest that a CPU takes from dispatch() to being idle. */
#define DOZE (20 * USEC)

/* Clears what a task had from its last wait. */
static __always_inline void begin_wait(struct task_state *t, bool woke, u64 now)
{
	t->woke = woke;
	if (woke) {
		t->brief = t->attained < BRIEF_RUN;
		t->attained = t->slice = 0;
		if (unlikely(t->turn))
			end_turn(t);
	}
	/* The kernel's stall clock runs on through a change of affinity, nice or cgroup. */
	if (woke || !t->queued_at)
		t->queued_at = now;
	t->committed = t->rescued = t->follows = false;
	t->boost_ns = 0;
}

static __always_inline void take_route(struct task_state *t, struct task_route *r)
{
	/* A task that was interrupted keeps its place and the rest of its slice. */
	if (t->slice && t->lane == r->lane && r->lane < SPARE_LANE && keeps_place(t))
		r->key = t->key;
	else
		t->slice = 0;
	t->key = r->key;
	t->lane = r->lane;
	t->cpu = r->cpu;
	t->misfit = r->misfit;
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

/* For a task whose CPU is settled: the flags with which it goes straight there, or MUST_QUEUE. */
static __always_inline s64 shortcut(struct task_struct *p, struct task_state *t,
				    struct task_route *r, u32 cpu, bool idle)
{
	struct cpu_state *c = cpu_at(cpu);
	s64 flags;

	if (unlikely(r->lane == OWN_LANE)) {
		/* A real-time task may have this CPU, and no sweep looks in local queues. */
		if (t->own)
			return idle || c->pid || p->nr_cpus_allowed == 1 ? (s64)own_flags(c)
									 : MUST_QUEUE;
		if (!t->exempt || (c->pid && !may_skip_queues(c, r->now)))
			return MUST_QUEUE;
		return c->rank && !c->shielded ? SCX_ENQ_PREEMPT : 0;
	}
	if (r->cpu != cpu || awaits_engine(t, r) || t->exclusive)
		return MUST_QUEUE;
	if (idle)
		return take_idle(cpu, r->now);
	flags = try_preempt(t, r, cpu);
	/* No other CPU could take it from a queue. */
	if (flags == MUST_QUEUE && p->nr_cpus_allowed == 1 && c->pid && !c->shielded &&
	    t->proportional && may_follow(t, r, cpu))
		return 0;
	return flags;
}

/* With no other task waiting, the engine can have staged nothing, so it should decide at once. */
static __always_inline void call_engine(struct task_state *t, struct task_route *r)
{
	struct shard *shard = shard_at(shard_index(domain_of(r->cpu), t->enclave));
	struct tt_mailbox *mailbox = mailbox_of(r->cpu);
	struct tt_enclave *e = enclave_at(t->enclave);
	struct tt_plan *plan = plan_at(t->plan);

	if (!mailbox || !e || !plan)
		return;
	/* With a task staged on the only CPU, the engine can wait until that runs out. */
	if (!plan->prompt && class_of(plan, t->class)->nr_cpus == 1 && is_staged(&mailbox->next))
		return;
	if (t->woke && waiting_in(shard, r->lane) == 1)
		e->urgent = true;
	wake_engine(t->enclave);
}

/* Looks for a CPU that is idle, or as good as idle, for a queued task. True if it was idle. */
static __always_inline bool call_any_cpu(struct task_struct *p, struct task_state *t,
					 struct task_route *r)
{
	s32 cpu = claim_idle(p, t, r->cpu);

	if (cpu >= 0) {
		scx_bpf_kick_cpu(cpu, SCX_KICK_IDLE);
		return true;
	}
	if (unlikely(domain_at(domain_of(r->cpu))->lowly > 0) && !t->idle) {
		cpu = find_lowly(p, t, r, r->cpu);
		if (cpu >= 0)
			set_alarm(cpu, r->now, r->now);
	}
	return false;
}

/* A CPU that has just found its queues empty is not yet among the kernel's idle ones. */
static __always_inline void call_dozing_cpu(struct task_route *r)
{
	struct domain_state *domain = domain_at(domain_of(r->cpu));
	u32 cpu = LOAD(domain->dozing);

	if (likely(!cpu--))
		return;
	domain->dozing = 0;
	if (time_before(r->now, cpu_at(cpu)->dispatched_at + DOZE))
		scx_bpf_kick_cpu(cpu, 0);
}

static __always_inline void tell_policy(struct task_struct *p, struct task_state *t)
{
	struct tt_plan *plan = plan_at(t->plan);

	if (plan)
		announce(p, t, plan);
}

static __always_inline void send_to_cpu(struct task_struct *p, struct task_state *t, u64 flags,
					u64 now)
{
	t->ticket = next_ticket(t->ticket, 0);
	need_pass(now);
	if (!(flags & SCX_ENQ_PREEMPT))
		end_solitude(t->cpu, now);
	if (unlikely(t->watched))
		tell_policy(p, t);
	scx_bpf_dsq_insert(p, SCX_DSQ_LOCAL, TICK_SLICE + t->class, flags);
}

/* Queues a task, and sees to it that someone comes for it. With search, that may be any CPU. */
__noinline int send_to_queue(struct task_struct *p __arg_trusted,
			     struct task_state *t __arg_nonnull, struct task_route *r __arg_nonnull,
			     bool search)
{
	struct cpu_state *c = cpu_at(r->cpu);

	t->stake = (struct stake){t->group, t->weight, heft_of(t->rate), t->clock};
	count_waiting(r->queue, &t->stake, 1);
	STORE(t->ticket, next_ticket(t->ticket, r->queue));
	scx_bpf_dsq_insert_vtime(p, r->queue, TICK_SLICE + t->class, queue_key(t, r), 0);
	if (unlikely(r->queue >= HELD_QUEUES)) {
		COUNT(throttled);
		return forbid_rest(r->now);
	}
	if (unlikely(chores.rest != AWAKE)) {
		if (r->lane == OWN_LANE)
			need_pass(r->now);
		else
			forbid_rest(r->now);
	}
	end_solitude(r->cpu, r->now);
	if (unlikely(r->lane == SPARE_LANE))
		COUNT(deferred);
	if (unlikely(t->watched || awaits_engine(t, r)))
		tell_policy(p, t);

	if (awaits_engine(t, r)) {
		call_engine(t, r);
	} else if (r->lane == OWN_LANE) {
		/* dispatch() may have dropped the CPU's lock, past its look at this queue. */
		if (!c->pid && t->woke)
			scx_bpf_kick_cpu(r->cpu, SCX_KICK_PREEMPT);
	} else if (p->nr_cpus_allowed > 1 && !(search && call_any_cpu(p, t, r))) {
		call_dozing_cpu(r);
		if (unlikely(t->visits))
			call_lender(p);
	}
	if (t->class_slice < PRECISE_BELOW && c->pid && c->lane == r->lane &&
	    t->order != TT_ORDER_LEAST_SERVICE)
		set_alarm(r->cpu, c->slice_end, r->now);
	return 0;
}
