/* SPDX-License-Identifier: GPL-2.0-only */
/* What BPF and the host both read for wake. The rules of ../include/abi.h hold here. */
#pragma once

#include "../include/abi.h"

#define TT_MAX_QUEUES 4096
#define TT_MAX_RULES 16384
#define TT_MAX_IRQS 256
#define TT_ACTIVITY_RING_BYTES (512 * 1024)
/* The bitset of a FUTEX_WAKE_BITSET that hands the CPU over. */
#define TT_HANDOFF_BITSET 0x7472696d
/* The bits of a cgroup's entry in wake_rules. */
#define TT_RULE_FAVOURED 1
#define TT_RULE_HANDOFF 2

/* With a budget of 0 nobody is boosted. */
struct tt_wake_plan {
	u32 slice_ns;
	u32 budget_ns;
	u32 period_ns;
	u32 workers;
	u64 poll[TT_CPU_WORDS];
};

/* A running vote, whose candidate has the majority if anything has. */
struct tt_vote {
	u32 candidate;
	u32 lead;
};

/* What a queue has done since its last report, and that report. */
struct tt_activity {
	u64 queue; /* the source << 56 | the device's index << 32 | its number */
	u64 completions;
	u64 wakeups;
	u64 same_cpu;
	u64 latency_ns;
	u64 cgroup; /* this and the pid are of the last thread that it woke */
	u64 scheduled_at;
	u32 scheduled_on;
	u32 pid;
	struct tt_vote irq; /* 1 + the interrupt, or 0 */
	struct tt_vote cpu; /* where its threads ran */
	char device[24];
};

struct tt_steering {
	u32 named; /* whatever it wakes counts as woken by a completion */
	u32 steered;
	u32 cpu;
	u32 pad;
};
