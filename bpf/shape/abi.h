/* SPDX-License-Identifier: GPL-2.0-only */
/* What BPF and the host both read for shape. The rules of ../include/abi.h hold here. */
#pragma once

#include "../include/abi.h"

#define TT_MAX_FLOWS 1024
#define TT_MAX_RESOURCES 256
/* After the flows' slots, each resource has one for the traffic of no flow. */
#define TT_FLOW_SLOTS (TT_MAX_FLOWS + TT_MAX_RESOURCES)
/* The cgroups of all flows together. */
#define TT_MAX_BINDINGS 16384
#define TT_TRAFFIC_RING_BYTES (256 * 1024)
/* A resource's key is its interface's index, or this with its disk's major << 20 | minor. */
#define TT_DISK_KEY 0x100000000ULL
/* An accelerator's is this with its slot. Each of its interfaces has a key for that slot too. */
#define TT_ACCELERATOR_KEY 0x200000000ULL

/* With the cgroup 0, the resource's own slot. */
struct tt_flow_key {
	u64 resource;
	u64 cgroup;
};

/* Each pair is reads, then writes. A packet counts as a write. */
struct tt_traffic {
	u32 slot;
	u32 pad;
	u64 ops[2];
	u64 bytes[2];
	u64 waiting_ns; /* for how long it had more in hand than the device had done */
	u64 dropped;
};

struct tt_flow {
	/* The host's. A rate of 0 is no limit. */
	u64 cgroup;
	u64 resource;
	u64 ops_per_second;
	u64 bytes_per_second;
	/* BPF's. */
	u64 next_at;   /* the bucket is empty until then */
	u64 seen_at;   /* its waiting is counted up to then */
	u64 asked_at;  /* of its latest bio */
	u64 sparse_at; /* likewise the bucket of the packets that go ahead of the rest */
	u64 goal_ns;   /* the host's: a request that takes longer is late, unless this is 0 */
	struct tt_traffic traffic; /* since it was last reported */
};

/* How long a flow's requests or round trips have taken, since it had its slot. */
struct tt_tail {
	u64 late;
	u64 sum_ns;
	u64 counts[TT_WAIT_BUCKETS];
};
