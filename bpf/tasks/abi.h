/* SPDX-License-Identifier: GPL-2.0-only */
/* What the recorder of tasks tells the host. The rules of ../include/abi.h hold here. */
#pragma once

#include "../include/abi.h"

#define TT_TASK_RING_BYTES (32 * 1024 * 1024)

/* What other holds follows each. */
enum tt_happening {
	TT_DESCRIBED,   /* the record is a struct tt_described */
	TT_WAS_RUNNING, /* when the recording began */
	TT_WAS_WAITING,
	TT_FORKED,        /* its parent */
	TT_WOKEN,         /* its waker, or 0 for a timer or a disk */
	TT_WOKEN_BY_DATA, /* the sender, or 0 for the network */
	TT_PREEMPTED,     /* the task that has the CPU next, as for the three below */
	TT_SLEEPS,
	TT_SLEEPS_TO_TIME, /* it has named the moment at which to wake */
	TT_EXITS,
	TT_TAKES_REQUEST, /* the port */
};

struct tt_happened {
	u64 at;
	enum tt_happening kind;
	u32 pid;
	u32 other;
	u32 pad;
};

/* It comes ahead of a task's first record, and again when any of it has changed. */
struct tt_described {
	struct tt_happened head;
	u64 cgroup;
	u32 process;
	u32 user;
	u32 policy;
	s32 nice;
	u32 kernel;
	u32 confined;
	u8 name[16];
	u8 process_name[16];
	u64 cpus[TT_CPU_WORDS];
};
