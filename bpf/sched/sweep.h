/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Moves tasks that wait in the wrong queue: those whose quota is back, those whose cgroup is no
 * longer ahead, those whose class has changed, and those that have waited too long under any
 * policy.
 *
 * These run in dispatch() without the task's runqueue lock, so the task may be leaving at the same
 * moment. A move counts only if the ticket has not changed meanwhile.
 */
#pragma once

#define SWEEP_LIMIT 512
#define RESCUE_LIMIT 64
#define RELEASE_LIMIT 256
/* The kernel ejects a scheduler that keeps a task waiting for 30 s, whatever its quota. */
#define HELD_LIMIT (5 * SECOND)
/* Any user can rename a thread, so the search for tasks whose class has changed rests this long. */
#define REGROUP_GAP (2 * MSEC)

enum verdict {
	LEAVE,
	REROUTE,
	RESCUE,
	REVIEW, /* its class or its enclave may have changed */
	HASTEN, /* it has been lent a class, by a task that has just left this CPU */
};

static __always_inline void kick_for(struct task_struct *p, u32 cpu)
{
	s32 idle = p->nr_cpus_allowed > 1 ? scx_bpf_pick_idle_cpu(p->cpus_ptr, 0) : -1;

	if (idle >= 0)
		scx_bpf_kick_cpu(idle, SCX_KICK_IDLE);
	scx_bpf_kick_cpu(cpu, SCX_KICK_IDLE);
}

/* Each CPU has one, since BPF's stack is small. */
struct sweep {
	u64 now;
	u64 patience; /* a task that has waited longer is rescued */
	u32 cpu;
	u32 quota; /* how many more tasks may be sent back to their lanes */
	u32 seen;
	u32 rescued;
	bool backwards;
	bool regroup; /* tasks that belong in another class go there */
	bool promote; /* the tasks of a group that is no longer ahead go back too */
	/* Of the task that is being moved. */
	struct task_route route;
	struct stake stake;
};

TABLE(sweep, struct sweep, TT_MAX_CPUS)

static __always_inline struct sweep *begin_sweep(u32 cpu, u64 now, u64 patience)
{
	struct sweep *s = sweep_at(cpu);

	*s = (struct sweep){.now = now, .patience = patience, .cpu = cpu};
	return s;
}

/*
 * Has a task that is to move take on the plan in force, and returns what then becomes of it. This
 * is apart from the move, since both together would outgrow BPF's stack.
 */
__noinline u32 revise(u32 queue, u32 pid, u32 verdict)
{
	struct task_struct *p =
		verdict != LEAVE && verdict != RESCUE ? bpf_task_from_pid(pid) : NULL;
	struct task_state *t;

	if (!p)
		return verdict == RESCUE ? RESCUE : LEAVE;
	t = task_of(p);
	if (!t || (u32)LOAD(t->ticket) != queue) {
		verdict = LEAVE;
	} else if (verdict == REVIEW) {
		u32 enclave = t->rule.enclave;

		find_rule(p, t);
		settle_enclave(p, t);
		/* Its next look at its terms does the rest. */
		t->rules_revision = 0;
		stale_terms(t);
		/* Only a task that is in no queue can change enclaves, so that one gets a turn. */
		verdict = t->rule.enclave == enclave ? REROUTE : RESCUE;
	}
	if (t && verdict != LEAVE && verdict != RESCUE)
		adopt_plan(p, t);
	bpf_task_release(p);
	return verdict;
}

/* Moves a task out of a queue if it belongs elsewhere or, to rescue it, to a CPU's own queue. */
static __always_inline bool move_task(struct sweep *s, u32 from, u32 pid, u32 verdict)
{
	struct task_struct *p = bpf_task_from_pid(pid);
	struct task_route *r = &s->route;
	struct bpf_iter_scx_dsq it;
	bool moved = false;
	struct task_state *t;
	u64 ticket;

	if (!p)
		return false;
	t = task_of(p);
	if (bpf_iter_scx_dsq_new(&it, from, 0) || !t)
		goto out;
	ticket = LOAD(t->ticket);
	s->stake = t->stake;
	if ((u32)ticket != from)
		goto out;

	*r = (struct task_route){.now = s->now, .cpu = cpu_of(p)};
	if (verdict != REROUTE && may_run_on(p, s->cpu) && enclave_of_cpu(s->cpu) == t->enclave)
		r->cpu = s->cpu;
	if (verdict == RESCUE) {
		r->queue = CPU_QUEUES + r->cpu;
		r->lane = OWN_LANE;
		r->key = r->now;
	} else {
		find_route(p, t, r);
	}
	if (r->queue == from) {
		/*
		 * The kernel asks nothing of us for a CPU that is going offline, and waits there
		 * for any task that was stopped while it read under RCU. It still serves the local
		 * queue.
		 */
		if (verdict == RESCUE && r->cpu != s->cpu &&
		    (p->nr_cpus_allowed == 1 || p->migration_disabled) &&
		    scx_bpf_dsq_move(&it, p, SCX_DSQ_LOCAL_ON | r->cpu, 0))
			scx_bpf_kick_cpu(r->cpu, 0);
		goto out;
	}

	count_waiting(r->queue, &s->stake, 1);
	t->lane = r->lane;
	t->misfit = r->misfit;
	t->rescued = verdict == RESCUE;
	scx_bpf_dsq_move_set_vtime(&it, queue_key(t, r));
	moved = scx_bpf_dsq_move_vtime(&it, p, r->queue, 0);
	if (!moved || __sync_val_compare_and_swap(&t->ticket, ticket,
						  next_ticket(ticket, r->queue)) != ticket) {
		count_waiting(r->queue, &s->stake, -1);
		goto out;
	}
	count_waiting(from, &s->stake, -1);
	retract(p, t, ticket);
	/* Time out of quota is not queueing delay. */
	if (from >= HELD_QUEUES && r->queue < HELD_QUEUES) {
		note_held(p, time_delta(r->now, t->queued_at));
		t->queued_at = r->now;
	}
	if (awaits_engine(t, r)) {
		tell_policy(p, t);
		wake_engine(t->enclave);
	} else if (r->queue < HELD_QUEUES) {
		kick_for(p, r->cpu);
		if (verdict == HASTEN && r->cpu != s->cpu)
			scx_bpf_kick_cpu(r->cpu, SCX_KICK_PREEMPT);
	}
out:
	bpf_iter_scx_dsq_destroy(&it);
	bpf_task_release(p);
	return moved;
}

/* Takes a pid, and keeps its tallies in memory, so that the verifier sees one loop body. */
__noinline bool sweep_task(struct sweep *s __arg_nonnull, u32 queue, u32 pid, u32 verdict)
{
	if (verdict != LEAVE && move_task(s, queue, pid, verdict)) {
		if (verdict == RESCUE)
			s->rescued++;
		else if (s->quota)
			s->quota--;
	}
	return ++s->seen < SWEEP_LIMIT && s->rescued < RESCUE_LIMIT;
}

__noinline int sweep_queue(struct sweep *s __arg_nonnull, u32 queue)
{
	struct task_struct *p;

	s->seen = s->rescued = 0;
	bpf_for_each(scx_dsq, p, queue, s->backwards ? SCX_DSQ_ITER_REV : 0) {
		struct task_state *t = task_of(p);
		struct tt_group *g = t ? group_at(t->group) : NULL;
		u32 verdict = LEAVE;

		if (!t || !g)
			continue;
		if (queue >= HELD_QUEUES && (s->quota || is_leaving(p)))
			verdict = REROUTE;
		else if (time_delta(s->now, t->queued_at) > s->patience)
			verdict = RESCUE;
		else if (s->regroup && may_have_moved(p, t))
			verdict = REVIEW;
		else if (s->promote && !is_deferred(t, g))
			verdict = REROUTE;
		if (!sweep_task(s, queue, p->pid, revise(queue, p->pid, verdict)))
			break;
	}
	return 0;
}

/* Moves the holder of a lock to the lane that it has been lent, if it waits in another. */
__noinline int hasten_debtor(u32 cpu, u64 now)
{
	struct cpu_state *c = cpu_at(cpu);
	struct task_struct *p = bpf_task_from_pid(c->debtor);
	u32 pid = c->debtor, queue;
	struct task_state *t;

	c->debtor = 0;
	if (!p)
		return 0;
	t = task_of(p);
	queue = t ? LOAD(t->ticket) : 0;
	bpf_task_release(p);
	if (queue >= SHARD_QUEUES && queue < CPU_QUEUES)
		sweep_task(begin_sweep(cpu, now, 0), queue, pid, revise(queue, pid, HASTEN));
	return 0;
}

/* Lets held tasks go, about as many as the new budget can run. */
__noinline int release_held(u32 cpu, u64 now)
{
	if (!__sync_lock_test_and_set(&chores.releases_due, 0))
		return 0;
	bpf_repeat(16) {
		struct sweep *s = begin_sweep(cpu, now, HELD_LIMIT);
		struct tt_group *g;
		u32 slot;

		if (bpf_map_pop_elem(&sched_releases, &slot))
			return 0;
		g = group_at(slot);
		if (!g)
			return 0;
		g->release_queued = 0;
		g->released_at = now;
		s->quota = RELEASE_LIMIT;
		if (g->quota_ns)
			s->quota = g->budget_ns > 0 ? MIN((u64)g->budget_ns / (100 * USEC) + 1,
							  RELEASE_LIMIT)
						    : 0;
		sweep_queue(s, HELD_QUEUES + slot);
	}
	STORE(chores.releases_due, 1);
	return 0;
}

static __always_inline void sweep_shard(struct sweep *s, u32 index, bool all_lanes)
{
	struct shard *shard = shard_at(index);
	u32 lane;

	if (shard->total <= 0)
		return;
	bpf_for(lane, all_lanes ? 0 : SPARE_LANE, NR_LANES) {
		s->promote = lane == SPARE_LANE;
		if (waiting_in(shard, lane) > 0)
			sweep_queue(s, lane_queue(index, lane));
	}
	s->promote = false;
}

/*
 * One CPU of a domain sweeps it, four times in the longest allowed wait. Long queues are swept
 * from each end in turn: the oldest tasks are at the head and the least favoured at the tail.
 */
__noinline int sweep_domain(u32 cpu, u32 index, u64 now)
{
	struct tt_settings *settings = settings_at(0);
	struct domain_state *domain = domain_at(index);
	struct sweep *s;
	u32 enclave, other;
	bool due;
	u64 at;

	if (!settings)
		return 0;
	if (!calls_may_migrate && !bpf_get_current_task_btf()->migration_disabled)
		calls_may_migrate = true;
	at = LOAD(domain->sweep_at);
	due = !time_before(now, at);
	if (!due && domain->regroups_seen != LOAD(chores.regroups) && now < domain->regroup_at)
		return 0;
	domain->shifts_seen = chores.shifts;
	if (due && __sync_val_compare_and_swap(&domain->sweep_at, at,
					       now + settings->max_wait_ns / 4) != at)
		return 0;
	s = begin_sweep(cpu, now, settings->max_wait_ns);
	s->backwards = due && (domain->sweeps++ & 1);
	s->regroup = domain->regroups_seen != LOAD(chores.regroups);
	domain->regroups_seen = LOAD(chores.regroups);
	if (s->regroup)
		domain->regroup_at = now + REGROUP_GAP;

	bpf_for(enclave, 0, TT_MAX_ENCLAVES)
		sweep_shard(s, shard_index(index, enclave), due || s->regroup);
	if (!due)
		return 0;
	/* A real-time task may have settled on a CPU since a task was sent to it. */
	bpf_for(other, 0, nr_cpus) {
		struct cpu_state *c = cpu_at(other);

		if (domain_of(other) == index && c->own_waiting > 0 && !c->pid && other != cpu)
			sweep_queue(s, CPU_QUEUES + other);
	}
	return 0;
}
