/* SPDX-License-Identifier: GPL-2.0-only */
/* What BPF and the host both read for limits. The rules of ../include/abi.h hold here. */
#pragma once

#include "../include/abi.h"

/* A file holds "max", or its controller is off. */
#define TT_UNLIMITED 0xffffffffffffffffULL
#define TT_ABSENT 0xfffffffffffffffeULL

struct tt_files {
	u64 quota_ns;
	u64 period_ns;
	u64 memory_high;
	u64 memory_max;
};

/* The host's word on a member. A free slot has the id 0. */
struct tt_grant {
	u64 id;
	u64 cpu_millionths; /* the accepted limits, also when only observing; 0 for none */
	u64 memory_bytes;
	struct tt_files files; /* what the host takes the cgroup's files to hold */
};

struct tt_sample_args {
	u32 first;
	u32 count;
};
