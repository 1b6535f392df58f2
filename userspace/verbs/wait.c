/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* ibv_get_cq_event(): asleep on a futex while the dispatcher polls, or else in the real call. */
#include "shim.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>

#include "trimtab_baton.h"

/* By the system call, since the caller may hold a lock and poll() is a cancellation point. */
bool is_readable(struct channel *channel)
{
	struct pollfd watched = {.fd = channel->real->fd, .events = POLLIN};
	struct timespec no_time = {0};

	return syscall(SYS_ppoll, &watched, 1, &no_time, NULL, 0) > 0;
}

static bool is_blocking(struct channel *channel)
{
	return !(fcntl(channel->real->fd, F_GETFL) & O_NONBLOCK);
}

void wake_waiters(struct channel *channel, bool hand_off)
{
	channel->turn++;
	syscall(SYS_futex, &channel->turn, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL,
		hand_off ? TRIMTAB_HANDOFF_BITSET : FUTEX_BITSET_MATCH_ANY);
}

static void stop_waiting(void *channel)
{
	((struct channel *)channel)->waiters--;
}

static void stop_reading(void *argument)
{
	struct channel *channel = argument;

	pthread_mutex_lock(&channel->lock);
	channel->readers--;
	pthread_mutex_unlock(&channel->lock);
}

/*
 * Releases the lock. Says whether a signal ended the sleep. With no time limit, a futex meets
 * signals and SA_RESTART just as read() does.
 */
static bool sleep_for_dispatcher(struct channel *channel)
{
	unsigned turn = channel->turn;
	volatile bool interrupted;
	int type;

	channel->waiters++;
	pthread_mutex_unlock(&channel->lock);
	pthread_cleanup_push(stop_waiting, channel);
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
	interrupted = syscall(SYS_futex, &channel->turn, FUTEX_WAIT_PRIVATE, turn, NULL, NULL, 0) &&
		      errno == EINTR;
	pthread_setcanceltype(type, NULL);
	pthread_cleanup_pop(true);
	return interrupted;
}

/* Releases the lock. */
static int read_event(struct channel *channel, struct ibv_cq **cq, void **context)
{
	volatile int status;

	channel->readers++;
	pthread_mutex_unlock(&channel->lock);
	pthread_cleanup_push(stop_reading, channel);
	status = verbs.get_cq_event(channel->real, cq, context);
	pthread_cleanup_pop(true);
	return status;
}

static bool take_event(struct channel *channel, struct ibv_cq **cq, void **context)
{
	struct queue *queue = queues_pending(channel);

	if (!queue)
		return false;
	channel->next_queue = (channel->next_queue + 1) % channel->nr_queues;
	queue->pending--;
	queue->unacked++;
	*cq = queue->cq;
	*context = queue->cq->cq_context;
	return true;
}

/* One that watches the descriptor calls only once it is readable, and is never polled for. */
static bool is_about_to_sleep(struct channel *channel)
{
	return polls_here() && coarse_now() >= channel->shy_until && is_blocking(channel) &&
	       !is_readable(channel);
}

int await_event(struct channel *channel, struct ibv_cq **cq, void **context)
{
	for (;;) {
		bool sleeps = !channel->sleeps && is_about_to_sleep(channel) && engage(channel);
		bool may_sleep, rang;
		struct queue *queue;

		pthread_mutex_lock(&channel->lock);
		if (sleeps)
			channel->sleeps = true;
		channel->unattended = 0;
		queues_look(channel);
		/* The bell's event is read first, or the descriptor would stay readable for
		 * nothing. */
		if (!channel->bell.rung && take_event(channel, cq, context))
			break;
		may_sleep = channel->sleeps && !channel->readable && !channel->bell.rung &&
			    queues_deferred(channel) && polls_here() && is_blocking(channel);
		if (may_sleep) {
			if (sleep_for_dispatcher(channel))
				return -1;
			continue;
		}
		channel->readable = false;
		queues_settle(channel);
		if (!channel->bell.rung && take_event(channel, cq, context))
			break;
		if (read_event(channel, cq, context))
			return -1;

		pthread_mutex_lock(&channel->lock);
		rang = *cq == channel->bell.cq;
		queue = queue_of(channel, *cq);
		if (rang)
			bell_silence(channel);
		else if (queue)
			queue->wired = false;
		if (!rang)
			break;
		pthread_mutex_unlock(&channel->lock);
	}
	pthread_mutex_unlock(&channel->lock);
	return 0;
}
