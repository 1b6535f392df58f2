/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * A wake-up that hands the waker's CPU to the thread that it wakes.
 *
 *	struct trimtab_baton baton = {0};    also in memory that processes share
 *	trimtab_baton_wait(&baton);          in one thread
 *	trimtab_baton_pass(&baton);          in any other
 *
 * Where the wake policy's handoff covers the waiter's cgroup, the waiter runs next on the passer's
 * CPU. Anywhere else, and without the daemon, this is an ordinary futex.
 * Under a strict -std=, define _DEFAULT_SOURCE.
 */
#ifndef TRIMTAB_BATON_H
#define TRIMTAB_BATON_H

#include <linux/futex.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Tells Trimtab that a FUTEX_WAKE_BITSET is a hand-off. */
#define TRIMTAB_HANDOFF_BITSET 0x7472696d

enum {
	TRIMTAB_BATON_EMPTY,
	TRIMTAB_BATON_PASSED,
	TRIMTAB_BATON_AWAITED,
};

struct trimtab_baton {
	uint32_t state;
};

/* Sleeps until it is passed. Passes that came before the call count as one. */
static inline void trimtab_baton_wait(struct trimtab_baton *baton)
{
	for (;;) {
		uint32_t seen = TRIMTAB_BATON_EMPTY;

		__atomic_compare_exchange_n(&baton->state, &seen, TRIMTAB_BATON_AWAITED, 0,
					    __ATOMIC_RELAXED, __ATOMIC_RELAXED);
		if (seen == TRIMTAB_BATON_PASSED)
			break;
		syscall(SYS_futex, &baton->state, FUTEX_WAIT, TRIMTAB_BATON_AWAITED, NULL, NULL, 0);
	}
	__atomic_exchange_n(&baton->state, TRIMTAB_BATON_EMPTY, __ATOMIC_ACQUIRE);
}

/* Wakes the waiter, which then sees all that this thread has written. */
static inline void trimtab_baton_pass(struct trimtab_baton *baton)
{
	if (__atomic_exchange_n(&baton->state, TRIMTAB_BATON_PASSED, __ATOMIC_RELEASE) ==
	    TRIMTAB_BATON_AWAITED)
		syscall(SYS_futex, &baton->state, FUTEX_WAKE_BITSET, 1, NULL, NULL,
			TRIMTAB_HANDOFF_BITSET);
}

#endif /* TRIMTAB_BATON_H */
