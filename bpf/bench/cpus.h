/* SPDX-License-Identifier: GPL-2.0-only */
/* Sets of CPUs, and the kernel's account of which are idle. */
#pragma once

static u32 cpu_limit;
static struct cpumask online_cpus, idle_cpus, idle_cores;
/* For each CPU, those of its core and those of its cache. */
static struct cpumask *core_mates, *cache_mates;

#define EACH_WORD(word) for (u32 word = 0; word * 64 < cpu_limit; word++)
#define EACH_CPU(cpu) for (u32 cpu = 0; cpu < cpu_limit; cpu++)

#define cast_mask(cpus) (cpus)
#define bpf_cpumask_create() allot(sizeof(struct cpumask))
#define bpf_cpumask_release free
#define bpf_cpumask_empty(cpus) (!bpf_cpumask_weight(cpus))
#define bpf_cpumask_intersects(a, b) (first_of(a, b, &online_cpus) >= 0)
#define bpf_kptr_xchg(place, value) __atomic_exchange_n(place, value, __ATOMIC_RELAXED)
#define scx_bpf_get_idle_cpumask() (&idle_cpus)
#define scx_bpf_get_idle_smtmask() (&idle_cores)
#define scx_bpf_get_online_cpumask() (&online_cpus)
#define scx_bpf_put_cpumask(cpus) ((void)(cpus))
#define scx_bpf_put_idle_cpumask(cpus) ((void)(cpus))
#define scx_bpf_nr_cpu_ids() cpu_limit
#define __COMPAT_HAS_scx_bpf_select_cpu_and true

static inline bool bpf_cpumask_test_cpu(u32 cpu, const struct cpumask *cpus)
{
	return (cpus->bits[cpu / 64] >> (cpu % 64)) & 1;
}

static inline void bpf_cpumask_set_cpu(u32 cpu, struct cpumask *cpus)
{
	cpus->bits[cpu / 64] |= 1ULL << (cpu % 64);
}

static u32 bpf_cpumask_weight(const struct cpumask *cpus)
{
	u32 count = 0;

	EACH_WORD(word)
		count += __builtin_popcountll(cpus->bits[word]);
	return count;
}

/* The lowest CPU that is in all three, or -1. */
static s32 first_of(const struct cpumask *a, const struct cpumask *b, const struct cpumask *c)
{
	EACH_WORD(word) {
		u64 bits = a->bits[word] & b->bits[word] & c->bits[word];

		if (bits)
			return word * 64 + __builtin_ctzll(bits);
	}
	return -1;
}

static u32 bpf_cpumask_any_and_distribute(const struct cpumask *a, const struct cpumask *b)
{
	static u32 last;

	EACH_CPU(step) {
		last = (last + 1) % cpu_limit;
		if (bpf_cpumask_test_cpu(last, a) && bpf_cpumask_test_cpu(last, b))
			return last;
	}
	return cpu_limit;
}

static void mark_idle(u32 cpu, bool idle)
{
	const u64 *core = core_mates[cpu].bits;
	bool whole = true;

	idle_cpus.bits[cpu / 64] &= ~(1ULL << (cpu % 64));
	idle_cpus.bits[cpu / 64] |= (u64)idle << (cpu % 64);
	EACH_WORD(word)
		whole &= !(core[word] & ~idle_cpus.bits[word]);
	EACH_WORD(word)
		idle_cores.bits[word] =
			(idle_cores.bits[word] & ~core[word]) | (whole ? core[word] : 0);
}

static bool scx_bpf_test_and_clear_cpu_idle(u32 cpu)
{
	bool was = bpf_cpumask_test_cpu(cpu, &idle_cpus);

	mark_idle(cpu, false);
	return was;
}

/* Claims an idle CPU that is in both, by choice one of an idle core. */
static s32 take_idle_of(const struct cpumask *a, const struct cpumask *b)
{
	s32 cpu = first_of(a, b, &idle_cores);

	cpu = cpu >= 0 ? cpu : first_of(a, b, &idle_cpus);
	if (cpu >= 0)
		mark_idle(cpu, false);
	return cpu;
}

#define scx_bpf_pick_idle_cpu(cpus, flags) take_idle_of(cpus, &online_cpus)

static s32 scx_bpf_select_cpu_and(struct task_struct *p, u32 near, u64 wake_flags,
				  const struct cpumask *cpus, u64 flags)
{
	struct cpumask allowed;

	EACH_WORD(word)
		allowed.bits[word] = cpus->bits[word] & p->cpus_ptr->bits[word];
	for (struct cpumask *idle = &idle_cores; idle;
	     idle = idle == &idle_cores ? &idle_cpus : NULL) {
		const struct cpumask *circles[] = {&core_mates[near], &cache_mates[near],
						   &online_cpus};
		s32 cpu = bpf_cpumask_test_cpu(near, idle) && bpf_cpumask_test_cpu(near, &allowed)
				  ? near
				  : -1;

		for (u32 circle = 0; cpu < 0 && circle < 3; circle++)
			cpu = first_of(circles[circle], &allowed, idle);
		if (cpu >= 0) {
			mark_idle(cpu, false);
			return cpu;
		}
	}
	return -1;
}
