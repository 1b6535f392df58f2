/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Keeps a class with whole_cores and the classes after it off the same core. Of two such tasks, the
 * one that a CPU would take first stays, so shares and weights divide a core as they do a CPU.
 *
 * A task looks at its siblings after it has shown itself on its own CPU, so of two that start at
 * once, at least one sees the other. The kernel's own threads and rescued tasks take no part.
 */
#pragma once

/* Lower goes first. */
static __always_inline u32 precedence(u32 tier, u32 class)
{
	return tier * 2 * TT_MAX_CLASSES + class;
}

/* Not 0 if a sibling's task cannot share a core with this class: less than 0 if it should leave. */
__noinline s32 rival_on(u32 sibling, u32 plan_id, u32 class, u32 tier)
{
	struct tt_plan *plan = plan_at(plan_id);
	struct cpu_state *c = cpu_at(sibling);
	u32 theirs = c->class, first = MIN(class, theirs);

	if (!plan || !c->pid || c->lane == OWN_LANE || theirs == class ||
	    enclave_of_cpu(sibling) != plan_id / TT_PLAN_SLOTS ||
	    !((plan->whole_cores >> (first & 15)) & 1))
		return 0;
	return (s32)precedence(tier, class) -
	       precedence(c->tier == VISITING ? VISITING : tier_of(plan_id, c->lane, scx_bpf_now()),
			  theirs);
}

/* Whether a sibling's task keeps this class from the CPU. */
__noinline bool is_barred(u32 cpu, u32 plan_id, u32 class, u32 tier)
{
	const volatile struct tt_cpu_place *place = &places[BOUNDED(cpu, TT_MAX_CPUS)];

	for (u32 i = 0; i < TT_MAX_SIBLINGS && i < place->nr_siblings; i++) {
		if (rival_on(place->siblings[i], plan_id, class, tier) > 0)
			return true;
	}
	return false;
}

static __always_inline bool is_barred_from(struct task_state *t, u32 lane, u32 cpu)
{
	return is_barred(cpu, t->plan, t->class, tier_of(t->plan, lane, scx_bpf_now()));
}

/* For a CPU whose task begins a slice. Whoever is kicked finds itself barred. */
__noinline int clear_core(u32 cpu, u32 plan_id)
{
	const volatile struct tt_cpu_place *place = &places[BOUNDED(cpu, TT_MAX_CPUS)];
	struct cpu_state *c = cpu_at(cpu);

	__sync_lock_test_and_set(&c->guards, 1);
	for (u32 i = 0; i < TT_MAX_SIBLINGS && i < place->nr_siblings; i++) {
		s32 rival = rival_on(place->siblings[i], plan_id, c->class, c->tier);

		if (rival < 0 || (rival && !c->shielded))
			scx_bpf_kick_cpu(rival < 0 ? place->siblings[i] : cpu, SCX_KICK_PREEMPT);
	}
	return 0;
}

/* For a CPU whose task has left. A sibling that has nothing to do looks at its queues again. */
static __always_inline void free_core(u32 cpu, struct cpu_state *c)
{
	if (c->guards && __sync_lock_test_and_set(&c->guards, 0))
		kick_siblings(cpu, SCX_KICK_IDLE);
}
