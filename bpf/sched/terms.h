/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A task's terms: its cgroup, its enclave, its class and what its plan asks of a switch. They are
 * kept with the task, so a switch pays one comparison for all that its plan does not use.
 */
#pragma once

#define SCHED_BATCH 3
#define SCHED_IDLE 5
#define NICE_0_PRIO 120

/* Every thread of this process starts as one of ours. */
u32 own_process = -1;
/* Of the daemon's first thread. Those that do bulk work are one step nicer. */
s32 own_priority;

/* The enclave, or the part of a split one, that has a CPU for the task. Otherwise -1. */
__noinline s32 part_for(struct task_struct *p __arg_trusted, u32 enclave)
{
	struct tt_enclave *e = enclave_at(enclave);
	u32 parts = e && e->parts ? e->parts : 1 << BOUNDED(enclave, TT_MAX_ENCLAVES);
	u32 here = enclave_of_cpu(cpu_of(p)), step;

	bpf_for(step, 0, TT_MAX_ENCLAVES) {
		u32 part = (here + step) % TT_MAX_ENCLAVES;
		const struct cpumask *cpus = (parts >> part) & 1 ? enclave_mask(part) : NULL;

		if (cpus && bpf_cpumask_intersects(cpus, p->cpus_ptr))
			return part;
	}
	return -1;
}

static __always_inline u64 cgroup_id_of(struct task_struct *p)
{
	return untrusted(p)->cgroups->dfl_cgrp->kn->id;
}

/* Gives the task the rule of its cgroup, or of the nearest above that has one. */
__noinline int find_rule(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	struct cgroup *cgroup = BPF_CORE_READ(p, cgroups, dfl_cgrp);

	t->matched_at = 0;
	bpf_repeat(MAX_LEVELS) {
		u64 id = BPF_CORE_READ(cgroup, kn, id);
		struct tt_rule *rule = bpf_map_lookup_elem(&sched_rules, &id);

		if (rule) {
			t->rule = *rule;
			return 0;
		}
		cgroup = BPF_CORE_READ(cgroup, self.parent, cgroup);
		if (!cgroup)
			break;
	}
	t->rule = (struct tt_rule){.class = {TT_NO_CLASS, TT_NO_CLASS}};
	return 0;
}

/* A task that can use no CPU of its rule's enclave belongs to the top level. */
static __always_inline void settle_enclave(struct task_struct *p, struct task_state *t)
{
	if (t->rule.enclave && (t->own || part_for(p, t->rule.enclave) < 0))
		t->rule = (struct tt_rule){.class = {TT_NO_CLASS, TT_NO_CLASS}};
}

/* Finds the task's rule, cgroup slot and enclave anew. */
__noinline int classify(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	s32 part;

	t->group = group_of_task(p);
	find_rule(p, t);
	settle_enclave(p, t);
	part = part_for(p, t->rule.enclave);
	t->enclave = MAX(part, 0);
	t->pen_shard = 0;
	return 0;
}

static __always_inline bool may_have_moved(struct task_struct *p, struct task_state *t)
{
	struct tt_settings *settings = settings_at(0);

	return t->cgroup != cgroup_id_of(p) || (t->inspected && has_changed(p, t)) ||
	       (settings && t->matched_at != settings->generation);
}

/* Each step of nice is a factor of 1.25. sched_ext's own figure is too coarse for light tasks. */
__noinline u32 weight_of(s32 priority)
{
	u64 weight = 88818ULL << 16; /* at nice -20 */

	for (s32 step = NICE_0_PRIO - 20; step < priority && step < NICE_0_PRIO + 20; step++)
		weight = weight * 4 / 5;
	return (weight + (1 << 15)) >> 16;
}

/* The kernel's own work for a CPU, such as softirqs, cannot wait for a policy. */
static __always_inline bool is_cpu_kthread(struct task_struct *p)
{
	return (p->flags & PF_KTHREAD) && p->nr_cpus_allowed == 1;
}

static __always_inline u32 class_for(struct task_struct *p, struct task_state *t,
				     struct tt_plan *plan)
{
	u32 bank = BOUNDED(plan->rule_bank, 2), class, claim;

	if (plan->nr_classes <= 1)
		return 0;
	class = plan->first_match ? t->matched : t->rule.class[bank];
	if (class >= plan->nr_classes)
		class = plan->default_class;
	claim = plan->hints ? read_hint(p, t, false) : 0;
	if (!claim--)
		return class;
	/* Stepping down needs no permission. */
	if (claim < plan->nr_classes &&
	    (claim >= class || ((t->rule.may_claim[bank] >> claim) & 1)))
		return claim;
	COUNT(hints_refused);
	return class;
}

/* Whether the task may run on a CPU that is lent. Its plan must leave the choice of CPU open. */
static __always_inline bool may_visit(struct task_state *t, struct tt_plan *plan)
{
	struct tt_plan *whole = plan_at(t->enclave * TT_PLAN_SLOTS + TT_FALLBACK_SLOT);

	return whole && !t->rule.enclave && !t->exempt && !t->by_engine && !plan->exclusive &&
	       !((plan->whole_cores >> (t->class & 7)) & 1) &&
	       class_of(plan, t->class)->nr_cpus == whole->classes[0].nr_cpus;
}

/* Takes on the plan that is in force in the task's enclave. */
__noinline int adopt_plan(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	struct tt_enclave *e = enclave_at(t->enclave);
	struct tt_settings *settings = settings_at(0);
	/* A plan is in force before its generation begins. */
	u64 generation = settings ? LOAD(settings->generation) : 0;
	u32 index = plan_index(t->enclave);
	struct tt_plan *plan = plan_at(index);
	struct tt_class *class;

	if (!plan || !e || !settings)
		return 0;
	t->inspected = (plan->hooks & TT_HOOK_RENAMES) || plan->introduces;
	if (t->inspected)
		inspect(p, t);
	if (t->plan != index || t->matched_at != generation) {
		t->plan = index;
		t->matched_at = generation;
		if (plan->first_match)
			match(t);
	}
	if (plan->introduces || t->known_to)
		introduce(p, t);
	t->class = t->exempt ? 0 : class_for(p, t, plan);
	if (t->loan.creditor || t->borrows)
		t->class = class_with_loan(p, t, t->class);
	class = class_of(plan, t->class);
	t->key_base = plan->key_base;
	t->class_slice = class->slice_ns;
	t->order = class->order;
	t->preempts = class->preempts;
	t->shuns = plan->whole_cores;
	t->everywhere = class->everywhere && !t->shuns;
	t->speeds.least = plan->least_speeds[BOUNDED(t->class, TT_MAX_CLASSES)];
	t->speeds.most = plan->most_speeds[BOUNDED(t->class, TT_MAX_CLASSES)];
	t->packs = plan->packs[BOUNDED(t->class, TT_MAX_CLASSES)];
	/* The kernel's own work says nothing of what the first class asks for. */
	if (t->exempt)
		t->speeds.least = 0;
	t->proportional = plan->nr_classes == 1 && class->order == TT_ORDER_VIRTUAL_TIME;
	t->by_engine = t->class == plan->engine_class && !t->exempt;
	t->by_fallback = is_fallback(index);
	t->watched = plan->watch && !t->own;
	t->exclusive = plan->exclusive;
	t->split = e->parts && !t->exempt;
	t->has_shares = plan->has_shares;
	t->serves = plan->hooks & TT_HOOK_REQUESTS;
	t->by_port = plan->has_ports;
	t->visits = settings->lenders && may_visit(t, plan);
	t->extras = t->has_shares || t->shuns || t->visits || t->by_port || plan->loan_ns ||
		    t->socket || plan->introduces;
	t->restless = settings->watch_cgroups || plan->hints || t->watched || t->by_engine ||
		      t->inspected || t->loan.creditor;
	return 0;
}

/* The task must be in no queue. */
__noinline int review(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	struct tt_settings *settings = settings_at(0);
	u64 cgroup = cgroup_id_of(p), generation;

	if (!settings)
		return 0;
	if (t->lock)
		leave_lock(p, t);
	generation = LOAD(settings->generation);
	if (!t->generation) {
		/* A thread of ours that has been made nicer hangs or does bulk work. */
		t->own &= p->static_prio <= own_priority;
		t->exempt = t->own || is_cpu_kthread(p);
		t->confined = p->nr_cpus_allowed < nr_online;
		t->meek = p->policy == SCHED_BATCH || p->policy == SCHED_IDLE;
		t->weight = p->policy == SCHED_IDLE ? IDLE_WEIGHT : weight_of(p->static_prio);
	}
	if (t->cgroup != cgroup || t->rules_revision != settings->rules_revision) {
		t->cgroup = cgroup;
		t->rules_revision = settings->rules_revision;
		classify(p, t);
	} else if (t->generation == generation) {
		struct tt_plan *plan = plan_at(t->plan);

		if (plan && !plan->hints && !t->loan.creditor &&
		    !(t->inspected && has_changed(p, t)))
			return 0;
	}
	t->generation = generation;
	return adopt_plan(p, t);
}

static __always_inline void refresh(struct task_struct *p, struct task_state *t)
{
	struct tt_settings *settings = settings_at(0);

	if (settings && (t->generation != settings->generation || t->restless))
		review(p, t);
}
