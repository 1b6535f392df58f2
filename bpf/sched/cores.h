/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The owner of each physical core, for plans that keep tenants apart. A CPU claims its core before
 * it takes a task and lets go when the task stops. Interrupts, kernel threads and exiting tasks
 * ignore the owner, so this is no security boundary.
 */
#pragma once

static __always_inline struct cpu_state *core_of(u32 cpu)
{
	return cpu_at(places[BOUNDED(cpu, TT_MAX_CPUS)].core);
}

static __always_inline void kick_siblings(u32 cpu, u64 flags)
{
	const volatile struct tt_cpu_place *place = &places[BOUNDED(cpu, TT_MAX_CPUS)];
	u32 i;

	bpf_for(i, 0, place->nr_siblings)
		scx_bpf_kick_cpu(place->siblings[BOUNDED(i, TT_MAX_SIBLINGS)], flags);
}

__noinline int release_core(u32 cpu)
{
	struct cpu_state *c = cpu_at(cpu), *core = core_of(cpu);

	if (!c->tenant)
		return 0;
	c->tenant = 0;
	c->claimed = false;
	/* The last to leave calls those who wait for the core. */
	if ((u32)__sync_fetch_and_add(&core->core, -1) == 1 && LOAD(core->wanted))
		kick_siblings(cpu, SCX_KICK_IDLE);
	return 0;
}

/* With insist, a claim that fails has the siblings cleared, and they kick this CPU when done. */
__noinline bool claim_core(u32 cpu, u32 tenant, bool insist)
{
	struct cpu_state *c = cpu_at(cpu), *core = core_of(cpu);
	u32 wanted;

	release_core(cpu);
	if (insist)
		__sync_lock_test_and_set(&core->wanted, tenant);
	bpf_repeat(2 * TT_MAX_SIBLINGS) {
		u64 word = LOAD(core->core);
		u32 holders = word;

		wanted = LOAD(core->wanted);
		if (holders && (word >> 32 != tenant || (wanted && wanted != tenant)))
			break;
		if (__sync_val_compare_and_swap(&core->core, word,
						(u64)tenant << 32 | (holders + 1)) != word)
			continue;
		c->tenant = tenant;
		c->claimed = true;
		core->wanted = 0;
		return true;
	}
	if (insist)
		kick_siblings(cpu, SCX_KICK_PREEMPT);
	return false;
}

/* Whether the CPU's task must leave because the core is being cleared for another tenant. */
static __always_inline bool core_is_wanted(u32 cpu, struct cpu_state *c)
{
	struct cpu_state *core = core_of(cpu);
	u32 wanted = LOAD(core->wanted);

	return c->tenant && wanted && wanted != c->tenant;
}
