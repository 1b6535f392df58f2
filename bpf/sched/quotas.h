/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The kernel's period timers stop under sched_ext, so this program reports members' periods in
 * their place. While the limits subsystem is on, the host puts that program's maps in these two.
 */
#pragma once

#include "../include/periods.h"

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, u32);
	__array(values, struct member_table);
} sched_members SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, u32);
	__array(values, struct report_ring);
} sched_reports SEC(".maps");

/* With elapsed 0, a group's period has just ended. Otherwise it has just run out of quota. */
static __always_inline void report_quota(struct tt_group *g, u64 elapsed, bool throttled)
{
	u32 zero = 0;
	void *members = bpf_map_lookup_elem(&sched_members, &zero);
	void *ring = bpf_map_lookup_elem(&sched_reports, &zero);
	struct tt_member *m = members && ring ? bpf_map_lookup_elem(members, &g->id) : NULL;

	if (m && elapsed)
		report_exhausted(ring, m, g->id, g->period_used_ns, elapsed, g->quota_ns);
	else if (m)
		report_period(ring, m, g->id, g->last_period_used_ns, g->period_ns, throttled);
}
