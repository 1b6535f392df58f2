/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * An enclave whose engine is split is several here: parts, with CPUs and an engine each, that serve
 * the same tasks. An engine hears only of the tasks in its part, so BPF evens the parts out.
 */
#pragma once

static __always_inline bool has_idle_cpu(u32 part)
{
	const struct cpumask *cpus = enclave_mask(part), *idle = scx_bpf_get_idle_cpumask();
	bool found = cpus && bpf_cpumask_intersects(cpus, idle);

	scx_bpf_put_idle_cpumask(idle);
	return found;
}

static __always_inline s32 backlog_at(u32 cpu, u32 part)
{
	return shard_at(shard_index(domain_of(cpu), part))->total + (has_idle_cpu(part) ? 0 : 2);
}

/* Compares the task's part with one other, and moves the task there if it would wait less. */
__noinline int choose_part(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			   struct task_route *r __arg_nonnull)
{
	struct tt_enclave *e = enclave_at(t->enclave);
	s32 backlog = backlog_at(r->cpu, t->enclave);
	const struct cpumask *cpus;
	u32 part, cpu;

	if (!e || backlog < 2 || is_anchored(p))
		return 0;
	part = cpu_at(r->cpu)->balance_turn;
	bpf_repeat(TT_MAX_ENCLAVES) {
		part = (part + 1) % TT_MAX_ENCLAVES;
		if (part != t->enclave && (e->parts >> part) & 1)
			break;
	}
	cpu_at(r->cpu)->balance_turn = part;
	cpus = (e->parts >> part) & 1 ? enclave_mask(part) : NULL;
	cpu = cpus ? bpf_cpumask_any_and_distribute(cpus, p->cpus_ptr) : nr_cpus;
	if (cpu >= nr_cpus || backlog_at(cpu, part) + 2 > backlog)
		return 0;
	COUNT(steals);
	r->cpu = cpu;
	t->enclave = part;
	return adopt_plan(p, t);
}
