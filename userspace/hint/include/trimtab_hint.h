/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Lets a thread tell Trimtab the latency class or the deadline of the request that it is serving.
 *
 *	struct trimtab_hints hints;
 *	trimtab_hints_connect(&hints);                            once in a process
 *	struct trimtab_hint *hint = trimtab_hint_open(&hints);    once in a thread
 *	trimtab_hint_set(hint, TRIMTAB_BATCH);                    one store, no system call
 *
 * Without the daemon, connecting fails and the other calls do nothing, so they need no guard.
 * Under a strict -std=, define _DEFAULT_SOURCE.
 */
#ifndef TRIMTAB_HINT_H
#define TRIMTAB_HINT_H

#include <errno.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>
#ifndef MAP_ANONYMOUS
#include <linux/mman.h>
#endif

#define TRIMTAB_HINT_SOCKET "/run/trimtab/hints.sock"
#define TRIMTAB_HINT_VERSION 1
#define TRIMTAB_HINT_SLOTS 512
#define TRIMTAB_HINT_PROBES 32
/* Of the slots. Their deadlines follow, and take as many. */
#define TRIMTAB_HINT_BYTES (TRIMTAB_HINT_SLOTS * sizeof(struct trimtab_hint))

enum trimtab_class {
	TRIMTAB_NO_HINT, /* the class of the thread's cgroup */
	TRIMTAB_LATENCY, /* the cgroup must be allowed to claim it */
	TRIMTAB_NORMAL,
	TRIMTAB_BATCH,
};

struct trimtab_hint {
	uint32_t tid;
	uint32_t latency_class;
};

struct trimtab_hints {
	struct trimtab_hint *page;
	int socket; /* the page counts for as long as this stays open */
};

static inline void trimtab_hints_close(struct trimtab_hints *hints)
{
	if (hints->page)
		munmap(hints->page, 2 * TRIMTAB_HINT_BYTES);
	if (hints->socket >= 0)
		close(hints->socket);
	hints->page = NULL;
	hints->socket = -1;
}

/* A daemon that knows no deadlines shares only the slots, and the deadlines then go unheard. */
static inline void *trimtab_hints_map(int fd)
{
	int access = PROT_READ | PROT_WRITE;
	void *page = mmap(NULL, 2 * TRIMTAB_HINT_BYTES, access, MAP_SHARED, fd, 0);

	if (page != MAP_FAILED)
		return page;
	page = mmap(NULL, 2 * TRIMTAB_HINT_BYTES, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (page == MAP_FAILED ||
	    mmap(page, TRIMTAB_HINT_BYTES, access, MAP_SHARED | MAP_FIXED, fd, 0) == page)
		return page;
	munmap(page, 2 * TRIMTAB_HINT_BYTES);
	return MAP_FAILED;
}

/* Returns 0, or a negative errno. A forked child needs a connection of its own. */
static inline int trimtab_hints_connect(struct trimtab_hints *hints)
{
	struct sockaddr_un address = {AF_UNIX, TRIMTAB_HINT_SOCKET};
	struct timeval patience = {5, 0};
	uint8_t version = 0;
	struct iovec data = {&version, 1};
	union {
		char bytes[CMSG_SPACE(sizeof(int))];
		size_t alignment;
	} control;
	struct cmsghdr *rights;
	struct msghdr message;
	void *page = MAP_FAILED;
	int fd, error;

	memset(&message, 0, sizeof(message));
	message.msg_iov = &data;
	message.msg_iovlen = 1;
	message.msg_control = control.bytes;
	message.msg_controllen = sizeof(control.bytes);

	hints->page = NULL;
	hints->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (hints->socket < 0 ||
	    setsockopt(hints->socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) ||
	    connect(hints->socket, (struct sockaddr *)&address, sizeof(address)) ||
	    recvmsg(hints->socket, &message, MSG_CMSG_CLOEXEC) < 0) {
		error = errno;
	} else if (!(rights = CMSG_FIRSTHDR(&message)) || rights->cmsg_type != SCM_RIGHTS) {
		error = ECONNREFUSED;
	} else {
		memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
		errno = EPROTO;
		if (version == TRIMTAB_HINT_VERSION)
			page = trimtab_hints_map(fd);
		error = errno;
		close(fd);
	}
	if (page == MAP_FAILED) {
		trimtab_hints_close(hints);
		return -error;
	}
	hints->page = (struct trimtab_hint *)page;
	return 0;
}

/* Takes a slot for the calling thread. Returns NULL if there is no page or it is full. */
static inline struct trimtab_hint *trimtab_hint_open(struct trimtab_hints *hints)
{
	uint32_t tid = (uint32_t)syscall(SYS_gettid);

	/* First a slot that has this id already, then a free one. */
	for (uint32_t i = 0; hints->page && i < 2 * TRIMTAB_HINT_PROBES; i++) {
		struct trimtab_hint *hint =
			&hints->page[(tid + i % TRIMTAB_HINT_PROBES) % TRIMTAB_HINT_SLOTS];
		uint32_t owner = i < TRIMTAB_HINT_PROBES ? tid : 0;

		if (__atomic_compare_exchange_n(&hint->tid, &owner, tid, 0, __ATOMIC_ACQ_REL,
						__ATOMIC_ACQUIRE))
			return hint;
	}
	return NULL;
}

static inline void trimtab_hint_set(struct trimtab_hint *hint, enum trimtab_class latency_class)
{
	if (hint)
		__atomic_store_n(&hint->latency_class, latency_class, __ATOMIC_RELAXED);
}

/*
 * Says when the thread's request is due, in nanoseconds of CLOCK_MONOTONIC, or with 0 that it has
 * no deadline. That counts in a class that is ordered by deadline.
 */
static inline void trimtab_hint_deadline(struct trimtab_hint *hint, uint64_t due)
{
	if (hint)
		__atomic_store_n((uint64_t *)(hint + TRIMTAB_HINT_SLOTS), due, __ATOMIC_RELAXED);
}

/* Gives the slot back. Call it before the thread exits. */
static inline void trimtab_hint_close(struct trimtab_hint *hint)
{
	trimtab_hint_set(hint, TRIMTAB_NO_HINT);
	trimtab_hint_deadline(hint, 0);
	if (hint)
		__atomic_store_n(&hint->tid, 0, __ATOMIC_RELEASE);
}

#endif /* TRIMTAB_HINT_H */
