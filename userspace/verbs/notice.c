/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The daemon's word on where to poll. The wake mechanism's notice.rs describes the file. */
#include "shim.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#define PATH "/run/trimtab/poll"
#define VERSION 1
#define WORDS 16
#define FRESH_FOR (250 * MSEC)

static _Atomic uint64_t mask[WORDS], stale_at;

uint64_t coarse_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
	return now.tv_sec * 1000 * MSEC + now.tv_nsec;
}

static void refresh(void)
{
	uint64_t now = coarse_now(), due = stale_at, words[1 + WORDS];
	int saved = errno, file, cancel;
	bool valid;

	if (now < due || !atomic_compare_exchange_strong(&stale_at, &due, now + FRESH_FOR))
		return;
	/* The caller may hold a lock, and these calls are cancellation points. */
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel);
	file = open(PATH, O_RDONLY | O_CLOEXEC);
	valid = file >= 0 && flock(file, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK &&
		read(file, words, sizeof(words)) == sizeof(words) && words[0] == VERSION;
	for (int i = 0; i < WORDS; i++)
		mask[i] = valid ? words[1 + i] : 0;
	if (file >= 0)
		close(file);
	pthread_setcancelstate(cancel, NULL);
	errno = saved;
}

static bool is_polled(unsigned cpu)
{
	return cpu < 64 * WORDS && (mask[cpu / 64] >> cpu % 64 & 1);
}

bool polls_here(void)
{
	refresh();
	return is_polled(sched_getcpu());
}

/* Says whether there are any. */
bool polled_cpus(cpu_set_t *cpus)
{
	refresh();
	CPU_ZERO(cpus);
	for (unsigned word = 0; word < WORDS; word++) {
		for (uint64_t bits = mask[word]; bits; bits &= bits - 1)
			CPU_SET(64 * word + __builtin_ctzll(bits), cpus);
	}
	return CPU_COUNT(cpus);
}
