/* SPDX-License-Identifier: GPL-2.0-only */
/* The groups that were active lately, which are all that the periodic pass goes through. */
#pragma once

#define BUSY_PERIOD (10 * MSEC)
#define QUIET_PERIOD (50 * MSEC)
#define RETIRE_AFTER SECOND
/* A group's demand at the moment of a pass. */
#define WAITING 1
#define RUNNING 2

ARRAY(sched_active, u32, TT_MAX_GROUPS, 0);
ACCESSOR(active_at, u32, sched_active)

struct {
	u64 now;
	u64 window;
	u64 next;
	u64 lag;
	u64 took;
	u32 nr_active;
	u32 nr_kept;
	u32 rules_revision;
	u32 starts; /* of tasks, on all CPUs */
	bool busy;
	bool needed; /* though not busy: it may not rest */
} pass;

static __always_inline struct tt_group *listed(u32 index, u32 *slot)
{
	u32 *entry = active_at(index);

	*slot = entry ? *entry : 0;
	return group_at(*slot);
}

__noinline int follow(u32 slot)
{
	u32 *entry = active_at(pass.nr_active);
	struct tt_group *g = group_at(slot);

	if (!entry || !g)
		return 0;
	*entry = slot;
	pass.nr_active++;
	g->returning = true;
	g->active_at = pass.now;
	return 0;
}
