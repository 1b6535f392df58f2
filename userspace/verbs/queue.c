/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Deferred arming. An event is made up for every completion that would have raised a real one, and
 * also if the application comes to wait with completions still stashed.
 */
#include "shim.h"

#include <string.h>

struct queue *queue_of(struct channel *channel, struct ibv_cq *cq)
{
	/* From the newest, since one that is being destroyed may have lost its address already. */
	for (int i = channel->nr_queues; i--;) {
		if (channel->queues[i]->cq == cq)
			return channel->queues[i];
	}
	return NULL;
}

/* Says whether the provider reported an error, which the application's own poll will meet. */
static bool stash(struct channel *channel, struct queue *queue, int most)
{
	int found = channel->provider.poll(queue->cq, most, queue->stash + queue->stashed);

	queue->stashed += found > 0 ? found : 0;
	return found < 0;
}

static void raise_event(struct queue *queue)
{
	queue->deferred = false;
	queue->pending++;
}

static bool may_defer(struct channel *channel, struct queue *queue)
{
	/* Some devices raise an event for what a queue holds already, and cannot see the stash. */
	if (!queue->classic || queue->wired || channel->readers ||
	    !(queue->stashed || (channel->sleeps && polls_here())))
		return false;
	/* With the older completions set aside, any that the provider has later is a new one. */
	return queue->stashed < STASH_SIZE && !stash(channel, queue, STASH_SIZE - queue->stashed) &&
	       queue->stashed < STASH_SIZE;
}

int queue_arm(struct channel *channel, struct queue *queue, int solicited_only)
{
	if (queue->deferred)
		return 0;
	if (!solicited_only && may_defer(channel, queue)) {
		queue->deferred = true;
		channel->unattended = 0;
		rouse();
		return 0;
	}
	queue->wired = true;
	return channel->provider.arm(queue->cq, solicited_only);
}

int queue_poll(struct channel *channel, struct queue *queue, int most, struct ibv_wc *completions)
{
	int taken = queue->stashed < most ? queue->stashed : most, found;

	queue->classic = true;
	if (taken > 0) {
		queue->stashed -= taken;
		memcpy(completions, queue->stash, taken * sizeof(*completions));
		memmove(queue->stash, queue->stash + taken, queue->stashed * sizeof(*completions));
	}
	if (taken == most)
		return taken;
	found = channel->provider.poll(queue->cq, most - taken, completions + taken);
	if (found > 0 && queue->deferred)
		raise_event(queue);
	return found < 0 && taken ? taken : taken + found;
}

/* Providers drop a destroyed queue pair's completions, whose requests may have been freed. */
void queue_purge(struct queue *queue, uint32_t qp_number)
{
	int kept = 0;

	for (int i = 0; i < queue->stashed; i++) {
		if (queue->stash[i].qp_num != qp_number)
			queue->stash[kept++] = queue->stash[i];
	}
	queue->stashed = kept;
}

static void look(struct channel *channel, struct queue *queue)
{
	if (queue->deferred && (queue->stashed || stash(channel, queue, 1) || queue->stashed))
		raise_event(queue);
}

void queues_look(struct channel *channel)
{
	for (int i = 0; i < channel->nr_queues; i++)
		look(channel, channel->queues[i]);
}

void queues_settle(struct channel *channel)
{
	for (int i = 0; i < channel->nr_queues; i++) {
		struct queue *queue = channel->queues[i];

		look(channel, queue);
		if (!queue->deferred)
			continue;
		queue->wired = !channel->provider.arm(queue->cq, 0);
		/* A completion that landed just before the arming raises nothing by itself. */
		look(channel, queue);
		if (queue->deferred && !queue->wired)
			raise_event(queue);
		queue->deferred = false;
	}
}

bool queues_deferred(struct channel *channel)
{
	for (int i = 0; i < channel->nr_queues; i++) {
		if (channel->queues[i]->deferred)
			return true;
	}
	return false;
}

/* From next_queue on, which moves with each event so that a busy queue cannot hide another. */
struct queue *queues_pending(struct channel *channel)
{
	for (int i = 0; i < channel->nr_queues; i++) {
		int index = (channel->next_queue + i) % channel->nr_queues;

		if (channel->queues[index]->pending && !channel->queues[index]->dying)
			return channel->queues[index];
	}
	return NULL;
}
