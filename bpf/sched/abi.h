/* SPDX-License-Identifier: GPL-2.0-only */
/* What BPF and the host both read for sched. The rules of ../include/abi.h hold here. */
#pragma once

#include "../include/abi.h"

/* Powers of two, so that a mask proves an index to the verifier. */
#define TT_MAX_DOMAINS 64
#define TT_MAX_ENCLAVES 8
#define TT_MAX_CLASSES 8
#define TT_MAX_SIBLINGS 8
#define TT_MAX_GROUPS 16384
/* Before this slot of sched_groups come the root, each enclave, and the root's own tasks. */
#define TT_FIRST_CGROUP (1 + TT_MAX_ENCLAVES + 1)
#define TT_STAGE_DEPTH 32
#define TT_HINT_SLOTS 512
#define TT_MAX_MATCHES 128
#define TT_NAME_BYTES 16

#define TT_HINT_PROBES 32
#define TT_MAX_HINT_PAGES 4096
#define TT_EVENT_RING_BYTES (256 * 1024)
#define TT_NO_CLASS 255
/* The kernel's scale for a CPU's capacity and frequency. */
#define TT_FULL_SPEED 1024

/* An enclave's plans: the host fills whichever of the first two is not in force. */
#define TT_PLAN_SLOTS 3
#define TT_FALLBACK_SLOT 2

enum tt_order {
	TT_ORDER_FIFO,
	TT_ORDER_VIRTUAL_TIME,
	TT_ORDER_LEAST_SERVICE,
	TT_ORDER_DEADLINE,
	TT_ORDER_TRANSACTIONS,
};

struct tt_class {
	char name[16];
	u64 slice_ns;
	u64 deadline_ns;
	enum tt_order order;
	u32 preempts; /* a bit for each class that a waking task may push off its CPU */
	u32 nr_cpus;
	u32 everywhere; /* cpus is the whole machine */
	u64 cpus[TT_CPU_WORDS];
};

/* What a class can ask of a task. */
enum tt_subject {
	TT_BY_THREAD,
	TT_BY_PROCESS,
	TT_BY_USER,
	TT_BY_PORT,
	TT_BY_CGROUP,
	TT_BY_BEST_PORT, /* BPF's own; see serving.h */
};

#define TT_SUBJECTS 8

/* One name, user or range of ports of a plan's classes. */
struct tt_match {
	u8 subject;
	u8 classes; /* a bit for the class that has it */
	/*
	 * A name's pattern, with a bit for each of its places: those where a * stands before it,
	 * those with a ?, and by each half of a byte, those where it stands.
	 */
	u16 stars;
	u16 anys;
	u16 pad;
	u16 lows[16];
	u16 highs[16];
	u32 first; /* a user, or a port */
	u32 last;  /* a port, or the number of a pattern's places */
};

struct tt_matches {
	struct tt_match all[TT_MAX_MATCHES];
};

/* Tracepoints that the host attaches only while a plan needs them. */
#define TT_HOOK_REQUESTS 1
#define TT_HOOK_RENAMES 2
#define TT_HOOK_WAKERS 4
#define TT_HOOK_MOVES 8

/* A share's cost is the time in which it comes to a nanosecond of CPU time, shifted by this. */
#define TT_COST_SHIFT 18

struct tt_plan {
	char policy[32];
	u64 revision;
	/* Added to every key. It grows when keys change meaning, so old ones sort first. */
	u64 key_base;
	u64 lease_ns; /* if not 0, the engine's heartbeat must move this often */
	u32 epoch;    /* changes with each briefing; older transactions are void */
	u32 nr_classes;
	u32 default_class;
	u32 engine_class; /* the class ordered by transactions, or TT_NO_CLASS */
	u32 rule_bank;
	u8 hints;
	u8 exclusive; /* one tenant to a core */
	u8 prompt;    /* the engine hears of each task at once, and preempts to decide */
	u8 watch;     /* report the tasks of every class */
	struct tt_class classes[TT_MAX_CLASSES];
	/* By class: bounds on the frequency, or 0, and whether it takes the fewest CPUs. */
	u16 least_speeds[TT_MAX_CLASSES];
	u16 most_speeds[TT_MAX_CLASSES];
	u8 packs[TT_MAX_CLASSES];
	u64 loan_ns; /* the most CPU time that a lock's holder has in its waiter's class */
	/* By class: the costs of its least and its greatest share, or 0. */
	u32 least_costs[TT_MAX_CLASSES];
	u32 most_costs[TT_MAX_CLASSES];
	u8 unasked[TT_SUBJECTS]; /* by subject, a bit for each class that has no condition on it */
	u16 nr_matches;
	u8 first_match; /* a task is in the first class whose every condition it meets */
	u8 whole_cores; /* a bit for each class */
	u8 has_shares;
	u8 has_ports;
	u8 introduces; /* the policy hears who each task is */
	u8 hooks;
};

enum tt_lapse {
	TT_LAPSE_NONE,
	TT_LAPSE_DEADLINE,
	TT_LAPSE_LEASE,
};

struct tt_enclave {
	/* Read on every switch, and written once to a plan. */
	u32 slot;
	enum tt_lapse lapse; /* why BPF last moved to the fallback slot */
	u64 fallbacks;
	u32 briefing; /* BPF runs the tasks of every class until an engine knows of them */
	u32 parts; /* if its engine is split, a bit for each enclave that serves the same tasks */
	u32 hooks; /* of the last plan that the host put in force */
	u32 pad0[9];
	/* Written while an engine takes part. */
	u64 owed_since;
	u64 heartbeat;
	u64 heartbeat_seen;
	u64 heartbeat_at;
	u32 engine_awake;
	u32 overflowed;
	u32 urgent; /* a task has woken for which nothing can have been prepared */
	u32 pad1[5];
};

/* Where a cgroup's tasks belong. Arrays have an element to each rule bank. */
struct tt_rule {
	u32 tenant[2];
	u8 class[2];
	u8 may_claim[2]; /* a bit for each class that a hint may name */
	u8 enclave;
	u8 enclave_root;
	u8 pad[2];
	u8 covers[2]; /* a bit for each class that has a pattern which covers the cgroup */
	u8 pad1[2];
};

struct tt_settings {
	u32 abi_version;
	u32 rules_revision;
	u64 deadline_ns;
	u64 max_wait_ns;
	u64 lag_ns;
	u32 watch_cgroups;   /* the host is following cgroups for its rules */
	u32 cgroups_changed; /* always 0 */
	u32 cgroup_slots;    /* how many of sched_groups have ever been given to a cgroup */
	u32 has_quotas;      /* some cgroup has had a cpu.max */
	u64 generation;      /* grows with each change of a plan or a rule */
	u32 has_overruns;    /* some task has stayed in the kernel long past its quota */
	u32 lenders;         /* a bit for each enclave that lends its idle CPUs */
};

struct tt_cpu_place {
	u32 online;
	u32 domain;
	u32 next;     /* the CPUs of a domain form a circle */
	u32 core;     /* the number of the core's first CPU */
	u32 capacity; /* CPUs that are much alike have the same */
	u32 nohz_full;
	u32 nr_siblings;
	u32 siblings[TT_MAX_SIBLINGS]; /* the core's other CPUs */
};

enum tt_outcome {
	TT_COMMITTED,
	TT_REFUSED_STALE,
	TT_REFUSED_AFFINITY,
	TT_REFUSED_CORE_BUSY,
};

struct tt_txn {
	u32 pid;
	u32 seq;
	u32 cpu;
	u32 epoch;
	u64 slice_ns;
};

/* A queue with one writer, the host, and one reader, the CPU. */
struct tt_stage {
	u32 head;
	u32 pad0[15];
	u32 tail;
	u32 pad1[15];
	struct tt_txn txns[TT_STAGE_DEPTH];
};

struct tt_mailbox {
	u32 enclave;
	u32 idle; /* the CPU will not look at its stages again unless it is kicked */
	u64 pad[7];
	struct tt_stage now;
	struct tt_stage next;
};

enum tt_event_kind {
	TT_EVENT_RUNNABLE,
	TT_EVENT_GONE,
	TT_EVENT_OUTCOME,
	TT_EVENT_IDLE,
	TT_EVENT_WAKE, /* carries nothing: it wakes the engine */
	TT_EVENT_THREAD,
	TT_EVENT_EXITED,
};

struct tt_event {
	enum tt_event_kind kind;
	u32 cpu;
	u32 pid;
	u32 seq;
	u32 detail; /* an outcome, or who woke the task */
	u32 weight;
	u32 tenant;
	u8 class;
	u8 woke;
	u8 enclave;
	u8 pad;
	u64 cgroup;
	u64 runtime_ns;
};

/* The long form, for a task that may not run everywhere. */
struct tt_pinned_event {
	struct tt_event event;
	u64 cpus[TT_CPU_WORDS];
};

struct tt_thread_event {
	struct tt_event event;
	u32 process;
	u32 user;
	u32 policy;
	u32 pad;
	u8 name[TT_NAME_BYTES];
	u8 process_name[TT_NAME_BYTES];
};

struct tt_class_stats {
	u64 dispatches;
	u64 wait_ns;
	u64 run_ns;
	u64 waits[TT_WAIT_BUCKETS];
};

/* One to each CPU. Dispatches count ordinary tasks: neither kernel threads nor our own. */
struct tt_stats {
	u64 plan_dispatches;
	u64 fallback_dispatches;
	u64 committed;
	u64 refused_stale;
	u64 refused_affinity;
	u64 refused_core_busy;
	u64 preemptions;
	u64 rescues;
	u64 steals;
	u64 throttled;
	u64 deferred;
	u64 events;
	u64 events_dropped;
	u64 hints_refused;
	u64 untracked_cgroups;
	u64 reserved;
	struct tt_class_stats classes[TT_MAX_CLASSES];
	struct tt_class_stats guests[TT_MAX_CLASSES]; /* the top level's, on a CPU that is lent */
	u64 loans;
	u64 requests;
	u64 pad[6];
};

/* A cgroup of the cpu controller. Slot 0 is the root. */
struct tt_group {
	/* Read on every switch, and written by the periodic pass when they change. */
	u64 id;
	u64 penalty_ns; /* not 0 while it or an ancestor is ahead of a waiting sibling */
	u32 parent;
	u32 cap; /* the nearest slot at or above this one that has a quota, or 0 */
	u32 active;
	u32 weight;
	u64 quota_ns; /* 0 without a limit */
	u64 period_ns;
	u64 burst_ns;
	u64 address; /* of the kernel's cgroup; 0 in a free slot */
	/* Bandwidth. */
	s64 budget_ns;
	u64 period_end;
	u64 period_used_ns;
	u64 last_period_used_ns;
	u64 nr_periods;
	u64 nr_throttled;
	u64 throttled_ns;
	u64 throttled_at;
	u64 released_at;
	s32 held;
	u32 release_queued;
	/* Weights: these belong to the periodic pass. */
	u64 vtime;
	u64 lead_ns;
	u64 ahead_ns; /* how long it has been past the lag, in all */
	u64 billed_ns;
	u64 used_ns;
	u64 active_at;
	u64 waited_at;
	u32 demand;
	u32 contends;
	u32 family; /* the slot whose children it competes with */
	u32 rules_revision;
	u64 clock; /* this and the next three describe its children */
	u64 least_waiting;
	u64 most;
	u64 floor;
	u32 least_weight;
	u32 returning;
};

/* A process's hints. A thread owns the first slot at or after its id that it finds free. */
struct tt_hint {
	u32 tid;   /* as the thread's own pid namespace numbers it */
	u32 class; /* the class's index plus one, or 0 for no claim */
};

struct tt_hint_page {
	struct tt_hint slots[TT_HINT_SLOTS];
	u64 deadlines[TT_HINT_SLOTS]; /* by the process's CLOCK_MONOTONIC, or 0 */
};

/* Why the kernel took the scheduler off. kind is written last, and is 0 until then. */
struct tt_exit {
	u32 kind;
	u32 restart;
	char reason[128];
	char message[1024];
	char dump[16384];
};

/* Arguments of the programs that the host calls. */
struct tt_commit_args {
	u32 enclave;
	u32 slot;
	u32 expected; /* the slot that must be in force, or TT_PLAN_SLOTS for any */
};

struct tt_kick_args {
	u64 cpus[TT_CPU_WORDS];
};

struct tt_validate_args {
	u32 enclave;
	u32 pad;
	struct tt_txn txn;
};

struct tt_enlist_args {
	u32 pid; /* 0 for the caller */
	u32 own;
};
