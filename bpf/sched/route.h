/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Where a task waits and in what order: its enclave, its class, its lane and its key.
 * Quotas, weights and affinity are applied here, so every policy gets them.
 */
#pragma once

/* Under least attained service, a task waits this many times its excess behind a fresh one. */
#define AGEING 16
#define MAX_AGE (200 * MSEC)
/* In the spare lane, a group waits this many times its lead behind one that has none. */
#define PENALTY_FACTOR 4
/* While others wait, a waking task preempts in virtual time only when it is this far behind. */
#define WAKE_GRANULARITY (500 * USEC)

struct task_route {
	u64 key; /* without the plan's base */
	u32 queue;
	u32 plan;
	u32 cpu; /* one that may serve the queue */
	u32 class;
	u32 lane;
	u32 misfit; /* its affinity has none of its class's CPUs */
};

/*
 * Under least attained service, tasks that have had less than this are served in order of arrival,
 * a slice at a time. It is two slices because a worker that takes its next request without sleeping
 * looks like one request, and is also billed for the switches and interrupts in between.
 */
static __always_inline u64 youth(struct tt_class *class)
{
	return 2 * class->slice_ns;
}

/* Finds the task's rule, cgroup slot and enclave anew. It must be in no queue. */
__noinline int classify(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	struct cgroup *cgroup = BPF_CORE_READ(p, cgroups, dfl_cgrp);
	const struct cpumask *cpus;

	t->group = group_of_task(p);
	t->rule = (struct tt_rule){.class = {TT_NO_CLASS, TT_NO_CLASS}};
	bpf_repeat(MAX_DEPTH) {
		u64 id = BPF_CORE_READ(cgroup, kn, id);
		struct tt_rule *rule = bpf_map_lookup_elem(&sched_rules, &id);

		if (rule)
			t->rule = *rule;
		cgroup = BPF_CORE_READ(cgroup, self.parent, cgroup);
		if (rule || !cgroup)
			break;
	}

	t->enclave = t->rule.enclave;
	cpus = enclave_mask(t->enclave);
	if (t->enclave && (t->own || !cpus || !bpf_cpumask_intersects(cpus, p->cpus_ptr))) {
		t->enclave = 0;
		t->rule = (struct tt_rule){.class = {TT_NO_CLASS, TT_NO_CLASS}};
	}
	return 0;
}

static __always_inline void refresh(struct task_struct *p, struct task_state *t)
{
	struct tt_settings *settings = settings_at(0);
	u64 cgroup = untrusted(p)->cgroups->dfl_cgrp->kn->id;

	if (!settings || (t->cgroup == cgroup && t->rules_revision == settings->rules_revision))
		return;
	t->cgroup = cgroup;
	t->rules_revision = settings->rules_revision;
	classify(p, t);
}

static __always_inline u32 class_for(struct task_struct *p, struct task_state *t,
				     struct tt_plan *plan)
{
	u32 bank = BOUNDED(plan->rule_bank, 2), class, claim;

	if (plan->nr_classes <= 1)
		return 0;
	class = t->rule.class[bank];
	if (class >= plan->nr_classes)
		class = plan->default_class;
	claim = plan->hints ? read_hint(p, t) : 0;
	if (!claim--)
		return class;
	/* Stepping down needs no permission. */
	if (claim < plan->nr_classes &&
	    (claim >= class || ((t->rule.may_claim[bank] >> claim) & 1)))
		return claim;
	COUNT(hints_refused);
	return class;
}

static __always_inline u32 clock_id(u32 shard, u32 class)
{
	return shard * TT_MAX_CLASSES + class + 1;
}

/* The task's virtual time by the clock of a shard's class. Sleep earns one slice of credit. */
static __always_inline int rebase(struct task_state *t, u32 shard_id, u32 class, u64 credit)
{
	u32 id = clock_id(shard_id, class);
	struct shard *shard = shard_at(shard_id), *old;
	u64 clock;

	clock = shard->clock[BOUNDED(class, TT_MAX_CLASSES)];
	if (t->clock != id) {
		old = t->clock ? shard_at((t->clock - 1) / TT_MAX_CLASSES) : NULL;
		t->vtime =
			old ? t->vtime - old->clock[BOUNDED(t->clock - 1, TT_MAX_CLASSES)] + clock
			    : clock;
		t->clock = id;
	}
	if (time_before(t->vtime, clock - credit))
		t->vtime = clock - credit;
	return 0;
}

/* Chooses a CPU whose queues suit the task, when the one it is on does not. Returns its lane. */
__noinline u32 relocate(struct task_struct *p __arg_trusted, struct task_route *r __arg_nonnull,
			u32 enclave)
{
	const struct cpumask *cpus = class_mask(r->plan, r->class);
	u32 cpu = cpus ? bpf_cpumask_any_and_distribute(cpus, p->cpus_ptr) : nr_cpus;
	bool starved = cpus && bpf_cpumask_empty(cpus);

	if (cpu < nr_cpus) {
		r->cpu = cpu;
		return r->class;
	}
	cpus = enclave_mask(enclave);
	cpu = cpus ? bpf_cpumask_any_and_distribute(cpus, p->cpus_ptr) : nr_cpus;
	if (cpu >= nr_cpus)
		return OWN_LANE;
	r->cpu = cpu;
	/* Affinity wins over a class's CPUs, but a class that was given none is meant to wait. */
	r->misfit = !starved;
	return starved ? r->class : SPARE_LANE;
}

/* The kernel's own work for a CPU, such as softirqs, cannot wait for a policy. */
static __always_inline bool is_cpu_kthread(struct task_struct *p)
{
	return (p->flags & PF_KTHREAD) && p->nr_cpus_allowed == 1;
}

/* Every thread of this process starts as one of ours. */
u32 own_process = -1;
/* Of the daemon's first thread. Those that do bulk work are one step nicer. */
s32 own_priority;

/* Fills in the route of a task that is on r->cpu. */
__noinline int find_route(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			  struct task_route *r __arg_nonnull, u64 now)
{
	struct tt_group *g = group_at(t->group);
	struct tt_class *class;
	struct tt_plan *plan;
	u64 offset = 0;
	u32 shard;
	s32 left;

	r->plan = plan_index(t->enclave);
	plan = plan_at(r->plan);
	r->key = now;
	r->lane = OWN_LANE;
	r->queue = CPU_QUEUES + r->cpu;
	r->class = 0;
	/* A thread of ours that has been made nicer hangs or does bulk work, and stops running
	 * first. */
	if (unlikely(t->own) && p->static_prio > own_priority)
		t->own = false;
	/* An exiting task may have lost its pid, which is how the other queues' tasks are found. */
	if (!plan || !g || t->own || is_cpu_kthread(p) || (p->flags & PF_EXITING))
		return 0;
	r->class = class_for(p, t, plan);
	class = class_of(plan, r->class);

	activate(g, t->group);
	left = allowance_of(p, t, g);
	if (unlikely(left < 0)) {
		r->queue = HELD_QUEUES - left;
		return 0;
	}

	r->lane = likely(class_has_cpu(class, r->cpu)) ? r->class : relocate(p, r, t->enclave);
	/* The engine may be waiting for a lock that such a thread holds, as for the address space.
	 */
	if (r->lane == plan->engine_class && unlikely(p->tgid == own_process) &&
	    p->static_prio == own_priority + 1) {
		r->lane = OWN_LANE;
		r->queue = CPU_QUEUES + r->cpu;
	}
	if (r->lane == OWN_LANE)
		return 0;
	shard = shard_index(domain_of(r->cpu), t->enclave);

	if (class->order == TT_ORDER_VIRTUAL_TIME) {
		rebase(t, shard, r->class, class->slice_ns);
		r->key = t->vtime;
	} else if (class->order == TT_ORDER_LEAST_SERVICE) {
		offset = MIN(time_delta(t->attained, youth(class)) * AGEING, MAX_AGE);
		r->key = now + offset;
	} else if (class->order == TT_ORDER_DEADLINE) {
		r->key = now + class->deadline_ns;
	}

	if (unlikely(g->penalty_ns || r->lane == SPARE_LANE)) {
		struct shard *s = shard_at(shard);

		/* The spare lane mixes classes, so its keys are all times. */
		if (class->order == TT_ORDER_VIRTUAL_TIME)
			offset = time_delta(t->vtime + class->slice_ns,
					    s->clock[BOUNDED(r->class, TT_MAX_CLASSES)]);
		r->key = now + MIN(offset, MAX_AGE) + g->penalty_ns * PENALTY_FACTOR;
		r->lane = SPARE_LANE;
	}
	r->queue = lane_queue(shard, r->lane);
	return 0;
}

/* Whether a task that lost its CPU in mid-slice goes back to where it stood in the queue. */
static __always_inline bool keeps_place(struct tt_class *class, struct task_state *t)
{
	if (class->order == TT_ORDER_LEAST_SERVICE)
		return t->attained < youth(class);
	return class->order == TT_ORDER_FIFO || class->order == TT_ORDER_DEADLINE;
}

/*
 * When a waking task should take the CPU from the one that runs there: now, later, or 0 for not
 * before the slice ends.
 */
static __always_inline u64 preempt_time(struct cpu_state *c, struct task_route *r,
					struct tt_class *class, u32 enclave, u64 now)
{
	u64 ran = time_delta(now, c->charged_at);

	if (!c->pid || c->shielded || c->enclave != enclave || c->lane == OWN_LANE)
		return 0;
	if (c->lane != r->lane) {
		if (c->lane == SPARE_LANE)
			return now;
		return r->lane != SPARE_LANE && ((class->preempts >> c->lane) & 1) ? now : 0;
	}
	if (c->class != r->class || !((class->preempts >> r->class) & 1))
		return 0;
	if (class->order == TT_ORDER_LEAST_SERVICE)
		return now + MIN(time_delta(youth(class), c->standing + ran), class->slice_ns);
	if (r->lane == SPARE_LANE)
		return 0;
	if (class->order == TT_ORDER_VIRTUAL_TIME) {
		/* Time since the running task last slept counts twice, which favours sleepers. */
		u64 vtime = c->standing + (2 * ran + c->attained) * 100 / (c->weight ?: 1);
		bool queue = shard_at(shard_index(domain_of(r->cpu), enclave))->total > 0;

		return time_before(r->key + (queue ? WAKE_GRANULARITY : 0), vtime) ? now : 0;
	}
	return class->order == TT_ORDER_DEADLINE && time_before(r->key, c->standing) ? now : 0;
}

/* Claims an idle CPU of the mask: a whole core first, then by cache, then by NUMA node. */
static __always_inline s32 claim_idle(struct task_struct *p, u32 near, u64 wake_flags,
				      struct tt_class *class, const struct cpumask *cpus)
{
	if (class->everywhere)
		return scx_bpf_select_cpu_and(p, near, wake_flags, p->cpus_ptr, 0);
	return cpus ? scx_bpf_select_cpu_and(p, near, wake_flags, cpus, 0) : -1;
}

/* Looks through the cache domain for a CPU that the task may preempt at once. */
__noinline s32 find_victim(struct task_struct *p __arg_trusted, struct task_route *r __arg_nonnull,
			   u32 enclave, u64 now)
{
	const volatile struct tt_cpu_place *place;
	struct tt_plan *plan = plan_at(r->plan);
	u32 cpu = r->cpu;

	if (!plan)
		return -1;
	bpf_repeat(32) {
		struct tt_class *class = class_of(plan, r->class);
		struct cpu_state *c = cpu_at(cpu);

		if (class_has_cpu(class, cpu) && preempt_time(c, r, class, enclave, now) == now &&
		    may_run_on(p, cpu))
			return cpu;
		place = &places[BOUNDED(cpu, TT_MAX_CPUS)];
		cpu = place->next;
		if (cpu == r->cpu)
			break;
	}
	return -1;
}
