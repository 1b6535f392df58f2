/* SPDX-License-Identifier: GPL-2.0-only */
/* Which idle CPU a task gets. To claim one is to clear its bit in the kernel's idle mask. */
#pragma once

static __always_inline u32 capacity_of(u32 cpu)
{
	return places[BOUNDED(cpu, TT_MAX_CPUS)].capacity;
}

static __always_inline u32 ranked_cpu(u32 rank)
{
	return ranked[BOUNDED(rank, TT_MAX_CPUS)];
}

static __always_inline bool is_little(u32 cpu)
{
	return has_little && capacity_of(cpu) < capacity_of(ranked_cpu(0));
}

static __always_inline bool may_use(struct task_struct *p, struct task_state *t, u32 cpu)
{
	struct tt_plan *plan;

	if ((t->confined || p->migration_disabled) && !may_run_on(p, cpu))
		return false;
	if (t->everywhere || t->own)
		return true;
	plan = plan_at(t->plan);
	return plan && class_has_cpu(class_of(plan, t->class), cpu) &&
	       !(t->shuns && is_barred_from(t, t->lane, cpu));
}

/* With whole, every CPU of the core must be idle. */
static __always_inline bool is_idle(u32 cpu, bool whole)
{
	const struct cpumask *cpus =
		whole ? scx_bpf_get_idle_smtmask() : scx_bpf_get_idle_cpumask();
	bool idle = bpf_cpumask_test_cpu(cpu, cpus);

	scx_bpf_put_idle_cpumask(cpus);
	return idle;
}

__noinline bool claim(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
		      u32 cpu, bool whole)
{
	return is_idle(cpu, whole) && may_use(p, t, cpu) && scx_bpf_test_and_clear_cpu_idle(cpu);
}

/* The fastest whole core that is idle and has more than this capacity, or -1. */
__noinline s32 claim_fastest(struct task_struct *p __arg_trusted,
			     struct task_state *t __arg_nonnull, u32 near, u32 above)
{
	u32 rank;

	bpf_for(rank, 0, nr_online) {
		u32 cpu = ranked_cpu(rank);

		if (capacity_of(cpu) <= above)
			break;
		if (capacity_of(near) == capacity_of(cpu) && claim(p, t, near, true))
			return near;
		if (claim(p, t, cpu, true))
			return cpu;
	}
	return -1;
}

/* Always from the slow end, so that the same few CPUs do light work and the rest sleep deeply. */
__noinline s32 claim_packed(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	u32 rank;

	bpf_for(rank, 0, nr_online) {
		u32 cpu = ranked_cpu(nr_online - 1 - rank);

		if (claim(p, t, cpu, false))
			return cpu;
	}
	return -1;
}

/* What scx_bpf_select_cpu_and() does, for a kernel that lacks it or a task that may be barred. */
__noinline s32 claim_nearest(struct task_struct *p __arg_trusted,
			     struct task_state *t __arg_nonnull, u32 near, bool whole)
{
	const struct cpumask *cpus =
		whole ? scx_bpf_get_idle_smtmask() : scx_bpf_get_idle_cpumask();
	bool any = bpf_cpumask_intersects(cpus, p->cpus_ptr);
	u32 rank;

	scx_bpf_put_idle_cpumask(cpus);
	bpf_for(rank, 0, any ? nr_domains : 0) {
		u32 first = rank ? first_cpu(neighbour(domain_of(near), rank - 1)) : near;
		u32 cpu = first;

		bpf_repeat(TT_MAX_CPUS) {
			if (claim(p, t, cpu, whole))
				return cpu;
			cpu = next_cpu(cpu);
			if (cpu == first)
				break;
		}
	}
	return -1;
}

/* Of the first class, under any plan but one that shares the CPUs evenly. */
static __always_inline bool is_urgent(struct task_state *t)
{
	return !t->proportional && !t->class;
}

/* A task that needs little of the CPU that it had may as well stay there. */
static __always_inline bool wants_speed(struct task_state *t, u32 near)
{
	return !t->idle && (is_urgent(t) || !t->woke || demand_of(t) > capacity_of(near) / 4);
}

/* Claims an idle CPU of the task's class: a whole core first, then by cache, then by NUMA node. */
static __always_inline s32 claim_idle(struct task_struct *p, struct task_state *t, u32 near)
{
	const struct cpumask *cpus = scx_bpf_get_idle_cpumask();
	bool none = bpf_cpumask_empty(cpus);
	s32 cpu;

	/* The kernel would try each level of the topology before it gave up. */
	scx_bpf_put_idle_cpumask(cpus);
	if (none)
		return -1;
	if (unlikely(t->packs))
		return claim_packed(p, t);
	cpu = has_little && wants_speed(t, near) ? claim_fastest(p, t, near, 0) : -1;
	if (cpu >= 0)
		return cpu;
	if (!__COMPAT_HAS_scx_bpf_select_cpu_and || unlikely(t->shuns)) {
		cpu = claim_nearest(p, t, near, true);
		return cpu >= 0 ? cpu : claim_nearest(p, t, near, false);
	}
	/* With SCX_WAKE_SYNC the waker's CPU would pass for idle, though the waker may go on. */
	if (t->everywhere || t->own)
		return scx_bpf_select_cpu_and(p, near, 0, p->cpus_ptr, 0);
	cpus = class_mask(t->plan, t->class);
	return cpus ? scx_bpf_select_cpu_and(p, near, 0, cpus, 0) : -1;
}
