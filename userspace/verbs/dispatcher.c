/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The process's two threads. The dispatcher polls in the idle class. The keeper, at the ordinary
 * priority, settles queues that the dispatcher or the application neglects. Both sleep while no
 * queue is deferred.
 */
#include "shim.h"

#include <limits.h>
#include <signal.h>

#include "trimtab_baton.h"

#define TICK MSEC
/* An application that has not come to wait after this many ticks may be watching the descriptor. */
#define PATIENCE 10
/* A CPU that had no time for the dispatcher is left to interrupts for this long. */
#define SHYNESS (100 * MSEC)

static pthread_rwlock_t list_lock = PTHREAD_RWLOCK_INITIALIZER;
static struct channel *engaged;
static int nr_threads;
static atomic_uint active, passes;

void rouse(void)
{
	if (!active && !atomic_exchange(&active, 1))
		syscall(SYS_futex, &active, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void await_work(void)
{
	while (!active)
		syscall(SYS_futex, &active, FUTEX_WAIT_PRIVATE, 0, NULL, NULL, 0);
}

static void serve(struct channel *channel)
{
	bool due;

	/* Outside the lock, since this thread may lose its CPU at any moment. */
	bool readable = is_readable(channel);

	if (pthread_mutex_trylock(&channel->lock))
		return;
	queues_look(channel);
	channel->readable |= readable;
	due = readable || queues_pending(channel);
	pthread_mutex_unlock(&channel->lock);
	if (due)
		wake_waiters(channel, true);
}

/* Keeps to the polled CPUs among those that the process had when this thread began. */
static void follow_cpus(const cpu_set_t *allowed, cpu_set_t *present)
{
	cpu_set_t wanted;

	polled_cpus(&wanted);
	CPU_AND(&wanted, &wanted, allowed);
	if (CPU_COUNT(&wanted) && !CPU_EQUAL(&wanted, present))
		sched_setaffinity(0, sizeof(wanted), &wanted);
	*present = wanted;
}

static void *dispatch(void *nothing)
{
	cpu_set_t allowed, present;

	pthread_setname_np(pthread_self(), "tt-dispatcher");
	sched_getaffinity(0, sizeof(allowed), &allowed);
	present = allowed;
	sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0});
	for (;;) {
		await_work();
		if (passes++ % 1024 == 0)
			follow_cpus(&allowed, &present);
		pthread_rwlock_rdlock(&list_lock);
		for (struct channel *channel = engaged; channel; channel = channel->next) {
			if (channel->waiters)
				serve(channel);
		}
		pthread_rwlock_unlock(&list_lock);
		/* To the thread that it has just woken, or to any other. */
		sched_yield();
	}
	return nothing;
}

/* Says whether the channel still needs looking after. */
static bool keep(struct channel *channel, bool polling)
{
	bool needy;

	pthread_mutex_lock(&channel->lock);
	needy = channel->waiters || queues_deferred(channel) || queues_pending(channel);
	channel->unattended = needy && !channel->waiters ? channel->unattended + 1 : 0;
	if (channel->waiters ? !polling
			     : channel->unattended >= (channel->readers ? 1 : PATIENCE)) {
		channel->sleeps = false;
		if (channel->waiters && channel->shy_until != UINT64_MAX)
			channel->shy_until = coarse_now() + SHYNESS;
		queues_settle(channel);
		if (channel->waiters)
			wake_waiters(channel, false);
		else if (queues_pending(channel))
			bell_ring(channel);
	}
	pthread_mutex_unlock(&channel->lock);
	return needy;
}

static bool keep_all(bool polling)
{
	bool needy = false;

	pthread_rwlock_rdlock(&list_lock);
	for (struct channel *channel = engaged; channel; channel = channel->next)
		needy |= keep(channel, polling);
	pthread_rwlock_unlock(&list_lock);
	return needy;
}

static void *keep_watch(void *nothing)
{
	pthread_setname_np(pthread_self(), "tt-keeper");
	for (;;) {
		unsigned before;
		cpu_set_t cpus;

		await_work();
		before = passes;
		nanosleep(&(struct timespec){.tv_nsec = TICK}, NULL);
		if (keep_all(passes != before && polled_cpus(&cpus)))
			continue;
		/* A queue that was deferred during that round found the flag still set. */
		active = 0;
		if (keep_all(true))
			rouse();
	}
	return nothing;
}

/* They take none of the application's signals. */
static bool start_threads(void)
{
	void *(*const work[])(void *) = {keep_watch, dispatch};
	sigset_t all, before;
	pthread_t thread;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	while (nr_threads < 2 && !pthread_create(&thread, NULL, work[nr_threads], NULL)) {
		pthread_detach(thread);
		nr_threads++;
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return nr_threads == 2;
}

/* Makes a channel ready to be polled. One that cannot be is left to interrupts for good. */
bool engage(struct channel *channel)
{
	int cancel;

	if (channel->engaged)
		return true;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
	pthread_rwlock_wrlock(&list_lock);
	pthread_mutex_lock(&channel->lock);
	if (!channel->engaged && start_threads() && bell_make(channel)) {
		channel->next = engaged;
		engaged = channel;
		channel->engaged = true;
	} else if (!channel->engaged) {
		channel->shy_until = UINT64_MAX;
	}
	pthread_mutex_unlock(&channel->lock);
	pthread_rwlock_unlock(&list_lock);
	pthread_setcancelstate(cancel, NULL);
	return channel->engaged;
}

void disengage(struct channel *channel)
{
	pthread_rwlock_wrlock(&list_lock);
	for (struct channel **link = &engaged; *link; link = &(*link)->next) {
		if (*link == channel) {
			*link = channel->next;
			break;
		}
	}
	pthread_rwlock_unlock(&list_lock);
	bell_destroy(&channel->bell);
}

/* In a forked child. */
void forget_threads(void)
{
	list_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
	engaged = NULL;
	nr_threads = 0;
	active = 0;
}
