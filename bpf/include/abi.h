/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What every subsystem's abi.h begins with, and what two subsystems share. The Rust types are
 * generated from those files.
 *
 * Times are nanoseconds. Structures have no implicit padding, which the generated code checks.
 * bpftool prints these field names from the pinned maps, so fields are added but never renamed.
 */
#ifndef TRIMTAB_ABI_H
#define TRIMTAB_ABI_H

#ifndef __VMLINUX_H__
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef int s32;
typedef unsigned long long u64;
typedef long long s64;
#endif

#define TT_ABI_VERSION 1

/* A power of two, so that a mask proves an index to the verifier. */
#define TT_MAX_CPUS 1024
#define TT_CPU_WORDS (TT_MAX_CPUS / 64)

/* Four buckets to each doubling, from 256 ns up; the first and the last are open-ended. */
#define TT_WAIT_BUCKETS 96
#define TT_WAIT_SHIFT 8

/* The scheduler reports periods to limits; see periods.h. */

#define TT_MAX_MEMBERS 16384
#define TT_REPORT_RING_BYTES (1024 * 1024)

/* What BPF keeps for a member. */
struct tt_member {
	u64 quota_ns;
	u64 carried_ns; /* drawn in this period before cpu.max was last written */
	u64 exhausted_quota_ns;
	u64 counter; /* the address of its page counter */
	u64 reported_bytes;
	u64 charged_bytes; /* since then */
	u64 breached_at;
	u64 started_at; /* when a program last did */
	u64 quiet_ns;   /* CPU time in periods that have not been reported */
	u64 quiet_span_ns;
	u32 pace; /* its use when it last ran out, in millionths of a CPU */
	u32 slot; /* of its grant */
};

/* What amount and span_ns hold follows each. */
enum tt_report_kind {
	TT_REPORT_PERIOD,           /* CPU time, and the period */
	TT_REPORT_THROTTLED_PERIOD, /* likewise */
	TT_REPORT_EXHAUSTED,        /* CPU time, and the period so far */
	TT_REPORT_REFILL,           /* the CPU time that a write gave away */
	TT_REPORT_USAGE,            /* bytes */
	TT_REPORT_GROWTH,           /* bytes */
	TT_REPORT_BREACH,           /* bytes */
	TT_REPORT_KILL,
	TT_REPORT_FILES, /* they are not as the grant says */
	TT_REPORT_START, /* the process */
};

struct tt_report {
	enum tt_report_kind kind;
	u32 pace; /* for a throttled period */
	u64 id;
	u64 amount;
	u64 span_ns;
};

/* The scheduler tells the watcher of time out of quota; see held.h. */

#define TT_HELD_SLOTS 4096

struct tt_held {
	u64 wait;
	u64 ns;
};

/* The scheduler boosts the threads that wake has marked. */

enum tt_source {
	TT_SOURCE_NONE,
	TT_SOURCE_USER,   /* a completion queue of an application's */
	TT_SOURCE_KERNEL, /* one of the kernel's own */
	TT_SOURCE_IRQ,    /* an interrupt that the config names */
	TT_SOURCE_HANDOFF,
	TT_SOURCE_PROVIDER, /* soft-RoCE calls a worker to do what a NIC would */
};

/* One to each CPU. */
struct tt_wake_cpu {
	/* A wake-up that this CPU makes or may finish, if the scheduler is to boost it. */
	u32 marked; /* the pid, or 0 */
	enum tt_source marked_by;
	u32 slice_ns;
	u32 budget_ns;
	u32 period_ns;
	/* What the CPU is in the middle of. */
	enum tt_source source;
	u64 queue;
	u32 last_irq; /* 1 + the last since it switched tasks, or 0 */
	u32 in_irq;
	/* The scheduler counts the first three. */
	u64 boosted;
	u64 over_budget;
	u64 passed_over;
	u64 wakeups;
	u64 same_cpu;
	u64 latency_ns;
	u64 untracked;
	u64 reserved[4];
	u64 latencies[TT_WAIT_BUCKETS];
};

#endif /* TRIMTAB_ABI_H */
