/* SPDX-License-Identifier: GPL-2.0-only */
/* On a host with big and little cores: when a task takes a big one from another, or moves to one.
 */
#pragma once

/* A task that has run this long since it woke is worth moving. */
#define LONG_RUNNING (2 * MSEC)

/* A big CPU that the task may take from a later class, or -1. It is -1 too if one is idle. */
__noinline s32 find_big_victim(struct task_struct *p __arg_trusted,
			       struct task_state *t __arg_nonnull,
			       struct task_route *r __arg_nonnull)
{
	s32 found = -1;
	u32 rank;

	if (!is_urgent(t) || t->packs)
		return -1;
	bpf_for(rank, 0, nr_online) {
		u32 cpu = ranked_cpu(rank);

		if (is_little(cpu))
			break;
		if (is_idle(cpu, true) && may_use(p, t, cpu))
			return -1;
		if (cpu_at(cpu)->lane > r->lane && judge_victim(p, t, r, cpu) != NO_VICTIM)
			found = cpu;
	}
	return found;
}

/* For the task on a little CPU, at a tick: a faster one that it should move to, or -1. */
__noinline s32 find_faster(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			   struct task_route *r __arg_nonnull)
{
	s32 cpu;

	if (t->packs || t->by_engine || t->exclusive || t->overdrawn || r->lane == OWN_LANE ||
	    (t->attained < LONG_RUNNING && !is_urgent(t)))
		return -1;
	cpu = claim_fastest(p, t, r->cpu, capacity_of(r->cpu));
	return cpu >= 0 ? cpu : find_big_victim(p, t, r);
}
