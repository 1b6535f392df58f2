/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The periodic pass's part in cpu.weight and cpu.idle.
 *
 * A group's load is the weight of its tasks and children that want a CPU. Its stretch is its
 * parent's times its load over its own weight, and a task's virtual time runs at its group's
 * stretch over its own weight. So one queue in virtual time follows the whole tree. Siblings have
 * every factor but their weights in common, so a stale load never upsets the ratio between them.
 *
 * Other orders know no weights, and loads are only samples, so the pass also checks the outcome. A
 * group's vtime grows by its CPU time over its weight. One that is more than the lag ahead of a
 * sibling that wants CPU gets a penalty, which adds to its load and may send its tasks to the spare
 * lane. A group that wants nothing soon loses its credit, so idleness earns none.
 */
#pragma once

/*
 * A running group still contends for this long after it was last seen waiting: it may have stopped
 * waiting only because its siblings are held back. After that they are let go, to find out.
 */
#define HUNGER SECOND
#define MAX_LEAD SECOND
/* In lags. Up to this, a penalty under a proportional plan only adds to the load. */
#define FAR_AHEAD 4
#define MAX_LOAD (1ULL << 27)
#define MAX_STRETCH (ROOT_STRETCH << 16)

/* Whether an ancestor's quota is what keeps the group's tasks from asking for CPU. */
__noinline bool held_from_above(u32 cap)
{
	bpf_repeat(MAX_DEPTH) {
		struct tt_group *above = group_at(cap);

		if (!cap || !above)
			break;
		if (above->held > 0)
			return true;
		cap = cap_above(above);
	}
	return false;
}

/* Step 2: advances a group's vtime, and finds the extremes among its siblings. */
__noinline int advance(u32 index)
{
	u32 slot;
	struct tt_group *g = listed(index, &slot), *family = g ? group_at(g->family) : NULL;

	if (!g || !family)
		return 0;
	if (g->returning) {
		g->returning = false;
		g->vtime = family->clock;
	}
	g->vtime += g->used_ns * 100 / MAX(g->weight, 1);
	/* Its standing must outlast a throttled stretch, or weights would not divide a quota. */
	if (g->contends && held_from_above(cap_above(g)) &&
	    time_delta(pass.now, g->active_at) < RETIRE_AFTER / 2)
		g->demand |= WAITING;
	if (g->demand && g->family == g->parent)
		share_at(g->parent)->sample += share_at(slot)->weight;
	/* Nobody is put behind for the sake of an idle group. */
	if (share_at(slot)->weight == IDLE_WEIGHT)
		g->demand = g->demand ? RUNNING : 0;
	if (g->demand & WAITING)
		g->waited_at = pass.now;
	g->contends = g->demand && time_delta(pass.now, g->waited_at) < HUNGER;

	family->most = later(later(family->most, family->clock), g->vtime);
	if ((g->demand & WAITING) &&
	    (!family->least_weight || time_before(g->vtime, family->least_waiting))) {
		family->least_waiting = g->vtime;
		family->least_weight = MAX(g->weight, 1);
	}
	return 0;
}

/* Step 3: bounds a contender's credit, and finds the contender furthest behind. */
__noinline int settle(u32 index)
{
	u32 slot;
	struct tt_group *g = listed(index, &slot), *family = g ? group_at(g->family) : NULL;
	u64 credit;

	if (!g || !family || !g->contends)
		return 0;
	/* Enough to keep the others in the spare lane while it has all the CPUs it can use. */
	credit = (2 * pass.lag + pass.window) * 100 / (family->least_weight ?: 1);
	g->vtime = later(g->vtime,
			 family->least_weight ? family->least_waiting - credit : family->most);
	if (!family->floor || time_before(g->vtime, family->floor))
		family->floor = g->vtime ?: 1;
	return 0;
}

/* A load falls slowly, since tasks pay the debts that they ran up at the old one. */
static __always_inline void follow_load(struct share *share, u64 lead)
{
	u64 load = share->sample ?: NORMAL_WEIGHT;

	load += load * MIN(lead, FAR_AHEAD * pass.lag) / pass.lag;
	load = MAX(load, share->load * 7 / 8);
	share->load = MIN(load, MAX_LOAD);
	share->sample = 0;
}

/* Step 4: how much more CPU time than its share, less the lag, a group has had. */
__noinline int measure(u32 index)
{
	u32 slot;
	struct tt_group *g = listed(index, &slot), *family = g ? group_at(g->family) : NULL;
	u64 lead = 0;

	if (!g || !family)
		return 0;
	/*
	 * The others are pulled up to that contender and no further, or they would seem ahead of it
	 * for no use of their own. Not all at once: a pass can catch a busy group's only task
	 * between a queue and a CPU. What it keeps is well under the lag, so it puts nobody behind.
	 */
	family->clock = family->floor ?: family->most;
	if (!g->contends && time_before(g->vtime, family->clock))
		g->vtime = family->clock -
			   MIN(family->clock - g->vtime, pass.lag * 100 / MAX(g->weight, 1)) / 2;
	if (family->floor)
		lead = time_delta(g->vtime, family->floor) * g->weight / 100;
	if (lead > pass.lag + MAX_LEAD) {
		lead = pass.lag + MAX_LEAD;
		g->vtime = family->floor + lead * 100 / MAX(g->weight, 1);
	}
	/* Kernel threads live in the root, and are never put behind anyone. */
	g->lead_ns = lead > pass.lag && slot != ROOT_TASKS ? lead - pass.lag : 0;
	if (g->lead_ns)
		g->ahead_ns += pass.window;
	follow_load(share_at(slot), g->lead_ns);
	/* The root's tasks together are owed no more than they weigh, nor more than a cgroup. */
	if (slot == ROOT_TASKS)
		g->weight = MIN(share_at(slot)->load * 100ULL / NORMAL_WEIGHT + 1, 100);
	return 0;
}

/* Finds a group's stretch and penalty, from its own figures and its ancestors'. */
__noinline int publish_share(u32 slot)
{
	struct tt_group *g = group_at(slot);
	struct share *share = share_at(slot);
	u64 stretch = ROOT_STRETCH, penalty = 0;
	bool idle = false, far_ahead;

	if (!g)
		return 0;
	bpf_repeat(MAX_DEPTH) {
		struct tt_group *above = group_at(slot);
		struct share *level = share_at(slot);

		if (slot < TT_FIRST_CGROUP || !above)
			break;
		stretch = stretch * level->load / level->weight + 1;
		stretch = MIN(stretch, MAX_STRETCH);
		idle |= level->weight == IDLE_WEIGHT;
		penalty += above->lead_ns;
		if (above->family != above->parent)
			break;
		slot = above->parent;
	}
	far_ahead = penalty > FAR_AHEAD * pass.lag;
	if ((g->penalty_ns && !penalty) || (share->far_ahead && !far_ahead))
		chores.shifts++;
	if (g->penalty_ns != penalty)
		g->penalty_ns = penalty;
	share->stretch = stretch;
	share->idle = idle;
	share->far_ahead = far_ahead;
	return 0;
}
