/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The scheduler's maps and private state, with their accessors.
 *
 * Every waiting task is in a dispatch queue at all times, so BPF can always run it by itself.
 * A shard is the set of queues that one enclave has in one domain, which is a few CPUs that share
 * a cache: a lane to each class and a spare lane, which runs only when the others are empty. Each
 * CPU also has a queue of its own, and each cgroup has one that holds its tasks while it is out of
 * quota.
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

/* How many tasks of a queue a CPU looks at for one that it may run. */
#define SCAN_LIMIT 512

/* A slice shorter than this ends by a timer, since the tick may be 4 ms or 10 ms away. */
#define PRECISE_BELOW (2 * MSEC)

/* The host sets these before it loads the program, and the verifier then takes them as given. */
#ifndef FIXED
#define FIXED const volatile
#endif

FIXED u32 nr_cpus = 1;
FIXED u32 nr_online = 1;
FIXED u32 nr_domains = 1;
FIXED struct tt_cpu_place places[TT_MAX_CPUS];
/* For each domain, the others: those of its NUMA node first. */
FIXED u8 neighbours[TT_MAX_DOMAINS][TT_MAX_DOMAINS];
FIXED u32 domain_cpus[TT_MAX_DOMAINS];
FIXED u32 domain_first[TT_MAX_DOMAINS];
/* The online CPUs, fastest first. */
FIXED u16 ranked[TT_MAX_CPUS];
FIXED bool has_little;
FIXED bool has_nohz_full;
/* A CPU that is not of nohz_full. */
FIXED u32 housekeeper;

/* The kernel's weight for nice 0 and for a cpu.weight of 100, and its weight for what is idle. */
#define NORMAL_WEIGHT 1024
#define IDLE_WEIGHT 3

/* What a waiting task adds to the counts. It does not change while the task is counted. */
struct stake {
	u32 group;
	u32 weight;
	u32 heft; /* its weight against the tasks of every cgroup */
	u32 clock;
};

/* What the last child to exit had used, for the next child to start from. */
struct legacy {
	u64 vtime;
	u64 attained;
	u64 at;
	u32 clock;
	u32 rate;
};

/* How much of a CPU is in use; see frequency.h. */
struct usage {
	u64 at;
	u64 runtime; /* the total at that time */
	u32 spare;
	u32 level;
	u32 peak; /* the level before the last few rests */
};

/* A class's bounds on the frequency. */
union speeds {
	struct {
		u16 least;
		u16 most;
	};
	u32 both;
};

/* See traits.h. */
struct identity {
	u64 name[2];
	u64 process[2];
	u32 user;
	u32 policy;
};

/* See loans.h. */
struct loan {
	u64 lock;
	u32 creditor; /* 0 for no loan */
	u32 seq;      /* of the creditor's ticket, which changes when that wakes */
};

struct task_state {
	/* Its sequence number << 32 | the queue that counts it. It changes only as a whole. */
	u64 ticket;
	struct stake stake;

	/* Its terms, which terms.h works out again only when something has changed. */
	u64 generation; /* 0 forces that */
	u64 cgroup;     /* and 0 here, a new look at the rules */
	u64 key_base;
	struct tt_rule rule;
	u32 rules_revision;
	u32 group;
	u32 weight;
	u32 class_slice;
	union speeds speeds;
	u8 enclave;
	u8 plan;
	u8 class;
	u8 order;
	u8 preempts;
	bool own;          /* one of Trimtab's threads */
	bool exempt;       /* no policy has a say over it */
	bool restless;     /* its terms can change with no new generation */
	bool confined;     /* by its affinity */
	bool meek;         /* SCHED_BATCH or SCHED_IDLE: it does not preempt when it wakes */
	bool everywhere;   /* its class has every CPU */
	bool proportional; /* its plan is one class in virtual time, whose order keeps the weights
			    */
	bool by_engine;    /* its class is ordered by transactions */
	bool by_fallback;
	bool watched;
	bool exclusive;
	bool split;
	bool packs;
	bool extras;     /* see extras.h */
	bool has_shares; /* its plan has */
	bool shuns;      /* its plan has a class with whole_cores */
	bool visits;     /* it may run on a CPU that is lent */
	bool inspected;  /* its plan needs its identity */
	bool serves;     /* its plan counts requests */
	bool by_port;    /* and has ports */

	/* Its standing. */
	u64 key;
	u64 slice; /* what is left of one that was interrupted, or what its next is to be */
	u64 queued_at;
	u64 vtime;
	u64 attained;     /* since it last woke */
	u64 served_up_to; /* in its CPU time: the end of its work on the completion that woke it */
	u32 turn;         /* under least service, what it has used of its long turn */
	u32 rate;         /* of its virtual time; see vtime.h */
	u32 clock;        /* that vtime is relative to. With 0, vtime is a debt in CPU time */
	u32 pen;          /* see clock_for() */
	u32 pen_shard;
	u32 cpu;      /* where it was last queued */
	u32 idle_cpu; /* 1 + the idle CPU that select_cpu() claimed */
	u32 next_cpu; /* 1 + the CPU for which it has left its own; see better_cpu() */
	u32 hint_slot;
	u32 inner_tid; /* its id in its own pid namespace, once a hint needed it */
	u32 boost_ns;  /* its slice while it is boosted, or 0 */
	u32 overrun;   /* how long it has run with no quota */
	u32 creator;
	u8 lane;
	u8 streak; /* see wakers.h for this and the next */
	u8 trust;
	bool idle; /* by SCHED_IDLE or cpu.idle */
	bool capped;
	bool overdrawn;
	bool holdable; /* it is known to hold no lock of the kernel's */
	bool announced;
	bool committed;
	bool rescued;
	bool woke;
	bool brief;   /* the last time that it woke, it soon slept again */
	bool follows; /* it has the rest of its waker's slice */
	bool misfit;  /* see struct task_route */
	struct legacy legacy;
	struct usage usage;

	/* What only some plans use. */
	struct identity identity;
	u64 matched_at; /* the generation in which matched was found, or 0 */
	u64 known_cgroup;
	u32 known_to; /* the epoch whose policy has been told who it is, or 0 */
	u32 waker;
	u8 met[TT_SUBJECTS]; /* by subject, the classes whose condition it meets */
	u8 matched;
	u8 known_in; /* that policy's enclave */
	bool news;
	bool is_server;   /* it has taken a request, so it is no part of a stream; see wakers.h */
	bool borrows;     /* its class is that of its loan */
	bool dated;       /* its key is a deadline that it has claimed */
	u32 port;         /* of its request */
	u32 best_port;    /* of those that it has served, the one with the earliest class */
	u32 written;      /* to that request's socket, before it */
	u64 socket;       /* until it has answered */
	s64 clock_offset; /* of its time namespace, once a hint needed it */
	u64 lock;         /* the address of one on which it sleeps, or 0 */
	u32 holder;
	bool may_give_up; /* that sleep has a timeout */
	struct loan loan;
	u64 loan_until; /* in its CPU time */
};

/* Where a task is to wait. The caller sets the first four. */
struct task_route {
	u64 now;
	u32 cpu;      /* one that may serve the queue */
	u32 streamed; /* its waker is feeding it; see wakers.h */
	u32 lender;   /* 1 + its waker's CPU, if it may borrow that; likewise */
	u64 key;      /* without the plan's base */
	u32 queue;
	u32 lane;
	u32 misfit; /* its affinity has none of its class's CPUs */
};

/* What a CPU is running. Written under its runqueue's lock. */
struct cpu_state {
	u64 charged_at;
	u64 runtime; /* the task's, by the kernel's account, at charged_at */
	u64 slice_end;
	u64 standing; /* the task's vtime or key, at charged_at */
	u64 attained; /* by the task, likewise */
	u64 alarm;    /* when the timer should preempt, or 0 */
	u64 timer_at; /* when it will fire, or 0 */
	u64 dispatched_at;
	u64 balance_at;
	u64 first_wake; /* when the task first woke another, or 0 */
	u64 last_wake;
	s64 own_debt; /* how far its own queue is ahead of its enclave's */
	u64 core;     /* in a core's first CPU: tenant << 32 | CPUs that run the tenant */
	u32 wanted;   /* likewise: the tenant for which the core is being cleared */
	u32 tenant;   /* not 0 while this CPU counts in its core's word */
	u32 pid;      /* 0 while idle or lent to a real-time task */
	u32 lender;   /* the pid of a waker that waits here for the CPU that it lent */
	u32 weight;
	u32 rate;
	u32 clock;
	s32 own_waiting;
	u32 balance_turn;
	u8 enclave;
	u8 lane;
	u8 class; /* a guest's is TT_MAX_CLASSES higher */
	u8 rank;  /* see rank_of() */
	u8 tier;  /* see shares.h; kept only for a task that has extras */
	u8 streak;
	bool trusted;
	bool lends;    /* the task is being preempted by one that only borrows the CPU */
	bool recalls;  /* the lender could run elsewhere, so its wait has a limit */
	bool shielded; /* wake-ups do not preempt the task: it is rescued, boosted, ours or leaving
			*/
	bool yielded;
	bool elusive;   /* see holds.h */
	bool in_kernel; /* the last call of the scheduler interrupted the kernel's own code */
	bool blocked;   /* its last task left because another tenant has the core */
	bool claimed;   /* tenant is for the task that dispatch() took, not for the present one */
	bool boosted;
	bool offered;  /* its mailbox says that it is idle */
	u32 told_idle; /* the epoch whose policy knows that the CPU is free, or 0 */
	u32 group;
	u32 boost_used; /* by boosted tasks, in the period that ends at boost_until */
	u32 overdue;    /* tasks in a row that have come late to their completions */
	u64 boost_until;
	u64 served_until; /* its task is at work on a completion until then */
	u64 rival_at;     /* when it last took the CPU from a task that was not */
	u32 starts;       /* of tasks */
	/* See frequency.h. */
	union speeds speeds;
	u64 busy;
	u64 pace_at;
	struct usage usage;
	u32 reported;
	u32 io_boost;
	/* See tickless.h. */
	u64 prepaid;    /* what the periodic pass has billed since charged_at */
	u64 generation; /* of the task's terms */
	bool lone;      /* the task's slice has no end */
	bool tickless;  /* it had none at the switch */
	/* What only some plans use. */
	u64 paid;       /* how much of busy is in its class's account */
	u64 renewed_at; /* when the task took a request, if that was since charged_at */
	u32 guards;     /* siblings may have been kept idle for the task */
	u32 debtor;     /* a task that has been lent a class, and may wait in its old lane */
	s32 unwanted;   /* how many of its enclave's tasks it passed over for a guest */
	/* Loops keep these here, so that the verifier sees one body. */
	u64 next_lock;
	u32 next_holder;
	u32 seen;
} __attribute__((aligned(64)));

struct shard {
	s32 waiting[NR_LANES];
	s32 total;
	s64 heft;
} __attribute__((aligned(64)));

/* Virtual time. Each class of each shard has a clock, and after those each class of each CPU. */
struct clock {
	u64 now;
	u64 stride; /* a slice of the task that last moved it on */
	u64 offset; /* in a CPU's: what turns its time into its shard's */
	s64 waiting;
};

#define FIRST_PEN (TT_MAX_DOMAINS * TT_MAX_ENCLAVES * TT_MAX_CLASSES + 1)

struct domain_state {
	u64 sweep_at;
	u64 regroup_at;
	u32 shifts_seen;
	u32 regroups_seen;
	u32 sweeps;
	u32 dozing; /* 1 + the CPU that last found its queues empty */
	s32 lowly;  /* how many of its CPUs run a task that has a rank */
} __attribute__((aligned(64)));

/* A cgroup's share of one domain. The periodic pass adds these up, so switches stay local. */
struct tally {
	u64 used_ns;
	s64 waiting; /* by weight */
};

/* A cgroup's place among the weights. The periodic pass writes it; see weights.h. */
struct share {
	u64 stretch;
	u64 sample; /* of its load */
	u32 load;
	u32 weight; /* on the kernel's scale */
	bool idle;  /* it or an ancestor has cpu.idle */
	bool far_ahead;
};

struct timer_slot {
	struct bpf_timer timer;
};

struct mask_slot {
	struct bpf_cpumask __kptr *cpus;
};

/* The host sizes those with one entry. A mappable array also starts on a cache line. */
ARRAY(sched_settings, struct tt_settings, 1, BPF_F_MMAPABLE);
ARRAY(sched_enclaves, struct tt_enclave, TT_MAX_ENCLAVES, BPF_F_MMAPABLE);
ARRAY(sched_plans, struct tt_plan, TT_MAX_ENCLAVES *TT_PLAN_SLOTS, BPF_F_MMAPABLE);
ARRAY(sched_matches, struct tt_matches, TT_MAX_ENCLAVES *TT_PLAN_SLOTS, BPF_F_MMAPABLE);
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
ACCESSOR(matches_at, struct tt_matches, sched_matches)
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
TABLE(clock, struct clock, 2 * TT_MAX_CPUS * TT_MAX_CLASSES)
TABLE(share, struct share, TT_MAX_GROUPS)
TABLE(shard, struct shard, TT_MAX_DOMAINS *TT_MAX_ENCLAVES)

#define COUNT(field)                                                                               \
	do {                                                                                       \
		struct tt_stats *__stats = stats_of(bpf_get_smp_processor_id());                   \
		if (__stats)                                                                       \
			__stats->field++;                                                          \
	} while (0)

/* The index is that of struct cpu_state, so the guests' follow. */
static __always_inline struct tt_class_stats *class_stats(struct tt_stats *stats, u32 class)
{
	return (void *)stats->classes +
	       BOUNDED(class, 2 * TT_MAX_CLASSES) * sizeof(*stats->classes);
}

static __always_inline struct task_state *task_of(struct task_struct *p)
{
	return bpf_task_storage_get(&sched_tasks, p, 0, 0);
}

static __always_inline u32 cpu_of(struct task_struct *p)
{
	return p->thread_info.cpu;
}

/* When the kernel began to switch to the task, which is also when it starts to bill it. */
static __always_inline u64 switch_time(struct task_struct *p)
{
	/* Without that kfunc, scx_bpf_now() is another clock than the runqueue's. */
	if (bpf_core_field_exists(p->se.cfs_rq) && bpf_ksym_exists(scx_bpf_now))
		return p->se.cfs_rq->rq->clock;
	return scx_bpf_now();
}

static __always_inline u32 domain_of(u32 cpu)
{
	return nr_domains > 1 ? places[BOUNDED(cpu, TT_MAX_CPUS)].domain : 0;
}

/* The CPUs of a domain form a circle. */
static __always_inline u32 next_cpu(u32 cpu)
{
	return places[BOUNDED(cpu, TT_MAX_CPUS)].next;
}

static __always_inline u32 first_cpu(u32 domain)
{
	return domain_first[BOUNDED(domain, TT_MAX_DOMAINS)];
}

static __always_inline u32 neighbour(u32 domain, u32 rank)
{
	return neighbours[BOUNDED(domain, TT_MAX_DOMAINS)][BOUNDED(rank, TT_MAX_DOMAINS)];
}

static __always_inline u64 later(u64 a, u64 b)
{
	return time_before(a, b) ? b : a;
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

/* Makes every task look at its plan again. */
static __always_inline void new_generation(void)
{
	struct tt_settings *settings = settings_at(0);

	if (settings)
		__sync_fetch_and_add(&settings->generation, 1);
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

/* False in running() after a real switch. The field's size differs between kernels. */
static __always_inline bool is_on_cpu(struct task_struct *p)
{
	u64 offset = bpf_core_field_offset(p->on_cpu);

	barrier_var(offset);
	return *((u8 *)p + offset);
}

/* Most kernels disable migration for the task that runs a BPF program. The sweep finds out. */
bool calls_may_migrate;

/* In migrate_disable(), other than for our own sake. */
static __always_inline bool is_anchored(struct task_struct *p)
{
	return unlikely(p->migration_disabled) &&
	       (p->migration_disabled > !calls_may_migrate || p != bpf_get_current_task_btf());
}

static __always_inline bool may_run_on(struct task_struct *p, u32 cpu)
{
	u64 bits = 0;

	/* Its mask says so only once it has left the CPU, which is after it is queued. */
	if (is_anchored(p))
		return cpu == cpu_of(p);
	if (p->nr_cpus_allowed >= nr_cpus)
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
