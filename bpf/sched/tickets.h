/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Counts of waiting tasks, so that an empty queue costs one load to pass over.
 *
 * A count may briefly be too high but is never too low: it rises before a task enters a queue and
 * falls after the task has left. Whoever takes a queue out of a task's ticket lowers its count.
 */
#pragma once

__noinline int count_waiting(u32 queue, struct stake *stake __arg_nonnull, s32 change)
{
	struct tally *tally;
	u32 domain;

	if (queue >= HELD_QUEUES) {
		struct tt_group *g = group_at(queue - HELD_QUEUES);

		if (g)
			__sync_fetch_and_add(&g->held, change);
		return 0;
	}
	if (queue >= CPU_QUEUES) {
		struct cpu_state *c = cpu_at(queue - CPU_QUEUES);

		__sync_fetch_and_add(&c->own_waiting, change);
		return 0;
	}

	u32 index = (queue - SHARD_QUEUES) / LANE_STRIDE, lane = BOUNDED(queue, LANE_STRIDE);
	struct shard *shard = shard_at(index);

	if (lane >= NR_LANES)
		return 0;
	__sync_fetch_and_add(&shard->waiting[lane], change);
	__sync_fetch_and_add(&shard->total, change);
	if (nr_domains > 1)
		__sync_fetch_and_add(&shard->heft, (s64)change * stake->heft);
	if (stake->clock >= FIRST_PEN)
		__sync_fetch_and_add(&clock_at(stake->clock)->waiting, change);
	domain = index / TT_MAX_ENCLAVES;
	tally = tally_at(domain * TT_MAX_GROUPS + stake->group);
	if (tally)
		__sync_fetch_and_add(&tally->waiting, (s64)change * stake->weight);
	return 0;
}

static __always_inline u32 seq_of(u64 ticket)
{
	return ticket >> 32;
}

static __always_inline u64 next_ticket(u64 ticket, u32 queue)
{
	return (u64)(seq_of(ticket) + 1) << 32 | queue;
}

static __always_inline void leave_queue(struct task_state *t)
{
	u32 queue;

	if (!(u32)t->ticket)
		return;
	queue = __sync_fetch_and_and(&t->ticket, ~0ULL << 32);
	if (queue)
		count_waiting(queue, &t->stake, -1);
}

/* Whether the queue is a lane of the enclave's, in any domain. */
static __always_inline bool is_lane(u32 queue, u32 enclave, u32 lane)
{
	return queue >= SHARD_QUEUES && queue < CPU_QUEUES && queue % LANE_STRIDE == lane &&
	       (queue - SHARD_QUEUES) / LANE_STRIDE % TT_MAX_ENCLAVES == enclave;
}

static __always_inline s32 waiting_in(struct shard *shard, u32 lane)
{
	lane = BOUNDED(lane, LANE_STRIDE);
	return lane < NR_LANES ? LOAD(shard->waiting[lane]) : 0;
}
