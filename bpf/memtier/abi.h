/* SPDX-License-Identifier: GPL-2.0-only */
/* What BPF and the host both read for memtier. The rules of ../include/abi.h hold here. */
#pragma once

#include "../include/abi.h"

#define TT_MAX_SEGMENTS 16384
#define TT_SAMPLE_RING_BYTES (256 * 1024)

struct tt_round {
	u32 kdamond; /* its pid */
	u32 targets; /* how many of its targets are in the window */
	u64 dropped;
};

struct tt_sample {
	u64 start;
	u32 target;
	u32 accesses;
};

/* 64 batches of a process. The words from fast on have a bit for each. A free slot has the pid 0.
 */
struct tt_segment {
	u32 pid;
	u32 target;
	u64 start;
	u64 batch_bytes;
	u64 fast;
	u64 slow;
	u64 demote; /* moves that are waiting */
	u64 promote;
	u64 paces[6]; /* the batches at each, from the fastest */
};
