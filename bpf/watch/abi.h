/* SPDX-License-Identifier: GPL-2.0-only */
/* What the watcher and the host both read. The rules of ../include/abi.h hold here. */
#pragma once

#include "../include/abi.h"

/* Past these, the entry that was used least lately makes room. */
#define TT_WATCHED_CGROUPS 4096
#define TT_WATCHED_THREADS 4096
#define TT_WATCHED_PAIRS 16384

/* A cgroup with all below it, since the watcher first saw it. */
struct tt_cgroup_waits {
	u64 parent;
	u64 waited_ns;  /* this and the histogram leave out time out of quota */
	u64 wakeups;    /* the waits that followed a sleep */
	u64 alarmed_at; /* of its own tasks' waits, the last that the host was told of */
	u64 alarmed_ns;
	u64 waits[TT_WAIT_BUCKETS];
};

struct tt_thread_waits {
	u64 born; /* tells it from an earlier thread with its id */
	u32 waits[TT_WAIT_BUCKETS];
};

/* In place of a culprit: the CPU was idle, or the victim was out of quota. */
#define TT_NOBODY 0
#define TT_QUOTA 0xffffffff

/* Cgroups' ids, each for its own tasks alone. */
struct tt_pair {
	u64 victim;
	u64 culprit;
};

/* A spell is 2 to this power nanoseconds, and seven are a minute. */
#define TT_SPELL_SHIFT 33
#define TT_SPELLS 8
/* A spell's word is its number << this | the time lost in it >> TT_LOSS_SHIFT. */
#define TT_LOSS_BITS 40
#define TT_LOSS_SHIFT 6

struct tt_losses {
	u64 spells[TT_SPELLS];
};

struct tt_alarm {
	u64 cgroup;
	u64 waited_ns;
	u32 pid;
	u32 pad;
};

enum tt_moment_kind {
	TT_MOMENT_NONE,
	TT_MOMENT_SWITCH,    /* to pid, from other, which is left in state */
	TT_MOMENT_WAKING,    /* of pid, by other; state is 1 in an interrupt */
	TT_MOMENT_THROTTLED, /* of the cgroup in name[0], for name[1] ns from at */
};

/* The flight recorder has a ring of these for each CPU. */
struct tt_moment {
	u64 at;
	u8 kind;
	u8 priority;
	u16 state;
	u32 pid;
	u32 process;
	u32 other;
	u64 name[2];
};
