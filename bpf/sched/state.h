/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The scheduler's maps and private state, with their accessors.
 *
 * Every waiting task is in a dispatch queue at all times, so BPF can always run it by itself.
 * A shard is the set of queues that one enclave has in one cache domain: a lane to each class
 * and a spare lane, which runs only when the others are empty. Each CPU also has a queue of its
 * own, and each cgroup has one that holds its tasks while it is out of quota.
 */
#pragma once

#define USEC 1000ULL
#define MSEC (1000 * USEC)
#define SECOND (1000 * MSEC)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/*
 * scx's own, with its result hidden from the optimiser. In a loop, clang 19 splits a comparison
 * with a maximum into two, and forgets that this one is signed. A time just ahead then seems ages
 * ago.
 */
#define time_delta(after, before)                                                                  \
	({                                                                                         \
		s64 __delta = time_delta(after, before);                                           \
		barrier_var(__delta);                                                              \
		__delta;                                                                           \
	})

#define LOAD(x) (*(volatile typeof(x) *)&(x))
#define STORE(x, value) (LOAD(x) = (value))

#define SPARE_LANE TT_MAX_CLASSES
#define NR_LANES (SPARE_LANE + 1)
#define LANE_STRIDE 16
#define OWN_LANE NR_LANES /* not in a shard: marks a task that came by a CPU's own queue */

/* Queue ids. 0 stands for none. */
#define SHARD_QUEUES 0x10000
#define CPU_QUEUES 0x20000
#define HELD_QUEUES 0x30000

/*
 * The kernel's slice only makes each tick ask dispatch() whether the task may go on; the real
 * slice is in struct cpu_state. Its low bits carry the class, for tracing tools.
 */
#define TICK_SLICE (1 << 20)

/* A slice shorter than this ends by a timer, since the tick may be 4 ms or 10 ms away. */
#define PRECISE_BELOW (2 * MSEC)

const volatile u32 nr_cpus = 1;
const volatile u32 nr_domains = 1;
const volatile struct tt_cpu_place places[TT_MAX_CPUS];
/* For each domain, the others: those of its NUMA node first. */
const volatile u8 neighbours[TT_MAX_DOMAINS][TT_MAX_DOMAINS];
const volatile u32 domain_cpus[TT_MAX_DOMAINS];

struct task_state {
	/* Its sequence number << 32 | the queue that counts it. Only whole-word atomics change it.
	 */
	u64 ticket;
	u64 key;
	u64 slice;
	u64 queued_at;
	u64 vtime;
	u64 attained; /* since it last woke */
	u64 cgroup;   /* 0 forces refresh() */
	struct tt_rule rule;
	u32 rules_revision;
	u32 group;
	u32 cpu;      /* where it was last queued */
	u32 clock;    /* 1 + the shard and class whose clock vtime is relative to */
	u32 idle_cpu; /* 1 + the idle CPU that select_cpu() claimed */
	u32 hint_slot;
	u32 inner_tid; /* its id in its own pid namespace, once a hint needed it */
	u32 boost_ns;  /* its slice while it is boosted, or 0 */
	u8 enclave;
	u8 class;
	u8 lane;
	bool own; /* one of Trimtab's threads */
	bool announced;
	bool committed;
	bool rescued;
	bool woke;
	bool misfit; /* see struct task_route */
};

/* What a CPU is running. Written under its runqueue's lock. */
struct cpu_state {
	u64 charged_at;
	u64 slice_end;
	u64 standing; /* the task's vtime, attained service or key, at charged_at */
	u64 alarm;    /* when the timer should preempt, or 0 */
	u64 timer_at; /* when it will fire, or 0 */
	u64 dispatched_at;
	u64 balance_at;
	s64 own_debt; /* how far its own queue is ahead of its enclave's */
	u64 core;     /* in a core's first CPU: tenant << 32 | CPUs that run the tenant */
	u32 wanted;   /* likewise: the tenant for which the core is being cleared */
	u32 tenant;   /* not 0 while this CPU counts in its core's word */
	u32 pid;      /* 0 while idle or lent to a real-time task */
	u32 weight;
	s32 own_waiting;
	u32 balance_turn;
	u8 enclave;
	u8 lane;
	bool shielded; /* a rescued or boosted task, or one of ours: wake-ups do not preempt it */
	u8 class;
	bool yielded;
	bool blocked; /* its last task left because another tenant has the core */
	bool claimed; /* tenant is for the task that dispatch() took, not for the present one */
	bool boosted;
	u32 told_idle; /* the epoch whose policy knows that the CPU is free, or 0 */
	u32 attained;  /* by the task, at charged_at, up to its slice */
	u32 group;
	u32 boost_used; /* by boosted tasks, in the period that ends at boost_until */
	u64 boost_until;
};

struct shard {
	s32 waiting[NR_LANES];
	s32 total;
	u32 pad[6];
	u64 clock[TT_MAX_CLASSES];
};

struct domain_state {
	u64 sweep_at;
	u32 shifts_seen;
	u32 sweeps;
	u64 pad[6];
};

/* A cgroup's share of one domain. The periodic pass adds these up, so switches stay local. */
struct tally {
	u64 used_ns;
	s64 waiting;
};

struct timer_slot {
	struct bpf_timer timer;
};

struct mask_slot {
	struct bpf_cpumask __kptr *cpus;
};

#define ARRAY(name, value_type, entries, flags)                                                    \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_ARRAY);                                                  \
		__uint(map_flags, flags);                                                          \
		__uint(max_entries, entries);                                                      \
		__type(key, u32);                                                                  \
		__type(value, value_type);                                                         \
	} name SEC(".maps")

/* The host sizes those with one entry. A mappable array also starts on a cache line. */
ARRAY(sched_settings, struct tt_settings, 1, BPF_F_MMAPABLE);
ARRAY(sched_enclaves, struct tt_enclave, TT_MAX_ENCLAVES, BPF_F_MMAPABLE);
ARRAY(sched_plans, struct tt_plan, TT_MAX_ENCLAVES *TT_PLAN_SLOTS, BPF_F_MMAPABLE);
ARRAY(sched_masks, struct mask_slot, TT_MAX_ENCLAVES *TT_PLAN_SLOTS *TT_MAX_CLASSES, 0);
ARRAY(sched_groups, struct tt_group, TT_MAX_GROUPS, BPF_F_MMAPABLE);
ARRAY(sched_exit, struct tt_exit, 1, BPF_F_MMAPABLE);
ARRAY(sched_mailboxes, struct tt_mailbox, 1, BPF_F_MMAPABLE);
ARRAY(sched_stats, struct tt_stats, 1, BPF_F_MMAPABLE);
ARRAY(sched_alarms, struct timer_slot, 1, 0);
ARRAY(sched_tallies, struct tally, 1, BPF_F_MMAPABLE);

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct task_state);
} sched_tasks SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 4 * TT_MAX_GROUPS);
	__type(key, u64);
	__type(value, struct tt_rule);
} sched_rules SEC(".maps");

#define ACCESSOR(name, type, map)                                                                  \
	static __always_inline type *name(u32 index)                                               \
	{                                                                                          \
		return bpf_map_lookup_elem(&map, &index);                                          \
	}

ACCESSOR(settings_at, struct tt_settings, sched_settings)
ACCESSOR(enclave_at, struct tt_enclave, sched_enclaves)
ACCESSOR(plan_at, struct tt_plan, sched_plans)
ACCESSOR(mask_at, struct mask_slot, sched_masks)
ACCESSOR(group_at, struct tt_group, sched_groups)
ACCESSOR(mailbox_of, struct tt_mailbox, sched_mailboxes)
ACCESSOR(stats_of, struct tt_stats, sched_stats)
ACCESSOR(alarm_of, struct timer_slot, sched_alarms)
ACCESSOR(tally_at, struct tally, sched_tallies)

/* Hides a value's history from the compiler, which would otherwise drop a bound that it knows. */
#define BOUNDED(index, size)                                                                       \
	({                                                                                         \
		u32 __index = (index);                                                             \
		barrier_var(__index);                                                              \
		__index &= (size) - 1;                                                             \
		barrier_var(__index);                                                              \
		__index;                                                                           \
	})

/* What only BPF touches is in plain arrays, which take half the instructions of a map to index. */
#define TABLE(name, type, size)                                                                    \
	type name##_table[size] __attribute__((aligned(64)));                                      \
	static __always_inline type *name##_at(u32 index)                                          \
	{                                                                                          \
		return &name##_table[BOUNDED(index, size)];                                        \
	}

TABLE(cpu, struct cpu_state, TT_MAX_CPUS)
TABLE(domain, struct domain_state, TT_MAX_DOMAINS)
TABLE(shard, struct shard, TT_MAX_DOMAINS *TT_MAX_ENCLAVES)

#define COUNT(field)                                                                               \
	do {                                                                                       \
		struct tt_stats *__stats = stats_of(bpf_get_smp_processor_id());                   \
		if (__stats)                                                                       \
			__stats->field++;                                                          \
	} while (0)

static __always_inline struct task_state *task_of(struct task_struct *p)
{
	return bpf_task_storage_get(&sched_tasks, p, 0, 0);
}

static __always_inline u32 domain_of(u32 cpu)
{
	return places[BOUNDED(cpu, TT_MAX_CPUS)].domain;
}

static __always_inline u32 shard_index(u32 domain, u32 enclave)
{
	return domain * TT_MAX_ENCLAVES + enclave;
}

static __always_inline u32 lane_queue(u32 shard, u32 lane)
{
	return SHARD_QUEUES + shard * LANE_STRIDE + lane;
}

/* The index of the plan in force. */
static __always_inline u32 plan_index(u32 enclave)
{
	struct tt_enclave *e = enclave_at(enclave);

	return enclave * TT_PLAN_SLOTS + (e ? LOAD(e->slot) : 0);
}

static __always_inline bool is_fallback(u32 plan)
{
	return plan % TT_PLAN_SLOTS == TT_FALLBACK_SLOT;
}

static __always_inline struct tt_class *class_of(struct tt_plan *plan, u32 class)
{
	return &plan->classes[BOUNDED(class, TT_MAX_CLASSES)];
}

static __always_inline bool class_has_cpu(const struct tt_class *class, u32 cpu)
{
	return (class->cpus[BOUNDED(cpu / 64, TT_CPU_WORDS)] >> (cpu % 64)) & 1;
}

static __always_inline const struct cpumask *class_mask(u32 plan, u32 class)
{
	struct mask_slot *mask = mask_at(plan * TT_MAX_CLASSES + class);

	return mask ? cast_mask(mask->cpus) : NULL;
}

/* The fallback plan's one class covers its whole enclave. */
static __always_inline const struct cpumask *enclave_mask(u32 enclave)
{
	return class_mask(enclave * TT_PLAN_SLOTS + TT_FALLBACK_SLOT, 0);
}

static __always_inline u32 enclave_of_cpu(u32 cpu)
{
	struct tt_mailbox *mailbox = mailbox_of(cpu);

	return mailbox ? mailbox->enclave : 0;
}

/*
 * For following pointers that no kfunc needs. At each step from a trusted pointer, the verifier
 * searches all of the kernel's types by name, which would add seconds to loading.
 */
static __always_inline struct task_struct *untrusted(struct task_struct *p)
{
	return bpf_core_cast(p, struct task_struct);
}

static __always_inline bool may_run_on(struct task_struct *p, u32 cpu)
{
	u64 bits = 0;

	if (p->nr_cpus_allowed >= nr_cpus && !p->migration_disabled)
		return true;
	bpf_probe_read_kernel(&bits, sizeof(bits),
			      (void *)BPF_CORE_READ(p, cpus_ptr) + cpu / 64 * 8);
	return (bits >> (cpu % 64)) & 1;
}

static __always_inline u32 tenant_of(const struct task_state *t, const struct tt_plan *plan)
{
	/* Tasks of no tenant are the host, which takes the root cgroup's id. */
	return t->rule.tenant[BOUNDED(plan->rule_bank, 2)] ?: 1;
}
