/* SPDX-License-Identifier: GPL-2.0-only */
/* The shape program's maps, and which flow a cgroup's traffic is in. */
#pragma once

#include "../include/maps.h"

#define MAX_DEPTH 32
#define ROOT_CGROUP 1
#define NO_SLOT TT_FLOW_SLOTS
#define TRAIL_BITS 14

ARRAY(shape_flows, struct tt_flow, TT_FLOW_SLOTS, BPF_F_MMAPABLE);
ARRAY(shape_tails, struct tt_tail, TT_FLOW_SLOTS, BPF_F_MMAPABLE);
MAP(shape_slots, BPF_MAP_TYPE_HASH, 0, TT_MAX_BINDINGS, struct tt_flow_key, u32);
/*
 * Since the host last emptied it: the traffic of each cgroup that is in no flow, and on a disk that
 * of each of a flow's cgroups. The cgroup 0 has what was forwarded for nobody that we know of.
 */
MAP(shape_cgroups, BPF_MAP_TYPE_LRU_HASH, 0, 4096, struct tt_flow_key, struct tt_traffic);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, TT_TRAFFIC_RING_BYTES);
} shape_reports SEC(".maps");

/* What one hook knows of a bio or a packet and a later one needs, by a hash of its address. */
struct trail {
	u64 address;
	u64 value; /* when a bio was queued, or a packet's cgroup */
	u32 hash;
	u32 round_trip_us;
} trails[1 << TRAIL_BITS];

static __always_inline struct trail *trail_of(u64 address)
{
	u64 index = address * 0x9e3779b97f4a7c15ULL >> (64 - TRAIL_BITS);

	barrier_var(index);
	return &trails[index & ((1 << TRAIL_BITS) - 1)];
}

static __always_inline u32 *slot_at(u64 resource, u64 cgroup)
{
	struct tt_flow_key key = {.resource = resource, .cgroup = cgroup};

	return bpf_map_lookup_elem(&shape_slots, &key);
}

static __always_inline struct tt_flow *flow_at(u32 slot)
{
	return bpf_map_lookup_elem(&shape_flows, &slot);
}

__noinline int tally(u64 resource, u64 cgroup, u32 way, u64 bytes)
{
	static const struct tt_traffic nothing;
	struct tt_flow_key key = {.resource = resource, .cgroup = cgroup};
	struct tt_traffic *it = bpf_map_lookup_elem(&shape_cgroups, &key);

	if (!it) {
		bpf_map_update_elem(&shape_cgroups, &key, &nothing, BPF_NOEXIST);
		it = bpf_map_lookup_elem(&shape_cgroups, &key);
	}
	if (it) {
		__sync_fetch_and_add(&it->ops[way & 1], 1);
		__sync_fetch_and_add(&it->bytes[way & 1], bytes);
	}
	return 0;
}

/*
 * The slot of the nearest flow at or above the cgroup at an address, or else the resource's own.
 * With no cgroup, that is the root's flow if there is one. Traffic with any bytes is tallied too.
 */
__noinline u32 classify(u64 place, u64 address, u32 way, u64 bytes)
{
	struct cgroup *cgroup = bpf_core_cast((void *)address, struct cgroup);
	u32 *others = slot_at(place, 0), *slot;
	struct tt_flow *whole = others ? flow_at(*others) : NULL;
	u64 resource, leaf, id;

	if (!whole)
		return NO_SLOT;
	resource = whole->resource;
	id = leaf = address ? cgroup->kn->id : 0;
	for (u32 depth = 0; depth < MAX_DEPTH; depth++) {
		slot = slot_at(resource, id ?: ROOT_CGROUP);
		if (slot || id <= ROOT_CGROUP)
			break;
		cgroup = cgroup->self.parent->cgroup;
		id = cgroup->kn->id;
	}
	if (bytes && (!slot || !leaf || resource & TT_DISK_KEY))
		tally(resource, slot ? id : leaf, way, bytes);
	return slot ? *slot : *others;
}

__noinline int note_latency(u32 slot, u64 ns)
{
	struct tt_tail *tail = bpf_map_lookup_elem(&shape_tails, &slot);
	struct tt_flow *flow = flow_at(slot);
	u32 bucket = wait_bucket(ns);

	barrier_var(bucket);
	if (!tail || !flow || bucket >= TT_WAIT_BUCKETS)
		return 0;
	__sync_fetch_and_add(&tail->counts[bucket], 1);
	__sync_fetch_and_add(&tail->sum_ns, ns);
	if (flow->goal_ns && ns > flow->goal_ns)
		__sync_fetch_and_add(&tail->late, 1);
	return 0;
}
