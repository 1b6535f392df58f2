/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * libtrimtab_verbs.so: preloaded, it polls for an application's threads that sleep in
 * ibv_get_cq_event(), on the CPUs that the daemon names.
 *
 * When the application arms a queue, the shim defers that. A dispatcher thread then polls the
 * queue, and makes up the event. Verbs cannot peek, so what it finds is stashed for the
 * application's next poll. Whenever polling cannot go on, the queue is settled: armed for real, and
 * looked at once more. All of this is inside one process, which no completion ever leaves.
 */
#pragma once

#include <infiniband/verbs.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

#define STASH_SIZE 16
#define MAX_QUEUES 64
#define MSEC 1000000ULL

/* The provider's own calls for a device. */
struct provider {
	int (*poll)(struct ibv_cq *cq, int most, struct ibv_wc *completions);
	int (*arm)(struct ibv_cq *cq, int solicited_only);
};

struct queue {
	struct ibv_cq *cq;
	bool classic; /* it is read with ibv_poll_cq(), and ibv_start_poll() would miss the stash */
	bool deferred;    /* the application has armed it, and we have not */
	bool wired;       /* we have, as far as we know; this only saves a spare event */
	bool dying;       /* it is being destroyed */
	unsigned pending; /* made-up events that the application has yet to get */
	unsigned unacked; /* and those that it has yet to acknowledge, which libibverbs must not see
			   */
	int stashed;
	struct ibv_wc stash[STASH_SIZE];
};

/* A queue pair of ours, whose flushed request makes the channel's descriptor readable. */
struct bell {
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	bool rung;
};

struct channel {
	struct ibv_comp_channel *real;
	struct provider provider;
	struct channel *next; /* among the engaged */
	atomic_bool engaged;  /* until it is set, calls pass straight through */
	atomic_uint turn;     /* the futex on which waiters sleep */
	atomic_int waiters;
	atomic_bool sleeps; /* the application waits in ibv_get_cq_event(), not on the descriptor */
	_Atomic uint64_t shy_until; /* until then it is not polled */
	/* The lock guards the rest, and the queues. */
	pthread_mutex_t lock;
	struct queue *queues[MAX_QUEUES];
	int nr_queues;
	int next_queue;
	int readers;         /* threads in the real ibv_get_cq_event() */
	bool readable;       /* the dispatcher has seen a real event */
	unsigned unattended; /* the keeper's ticks with an event to come and nobody waiting */
	struct bell bell;
};

/* libibverbs's own. */
extern struct verbs {
	typeof(ibv_create_cq) *create_cq;
	typeof(ibv_destroy_cq) *destroy_cq;
	typeof(ibv_destroy_qp) *destroy_qp;
	typeof(ibv_get_cq_event) *get_cq_event;
	typeof(ibv_ack_cq_events) *ack_cq_events;
	typeof(ibv_destroy_comp_channel) *destroy_comp_channel;
	typeof(ibv_open_device) *open_device;
	typeof(ibv_close_device) *close_device;
} verbs;

/* notice.c */
uint64_t coarse_now(void);
bool polls_here(void);
bool polled_cpus(cpu_set_t *cpus);

/* bell.c */
bool bell_make(struct channel *channel);
void bell_ring(struct channel *channel);
void bell_silence(struct channel *channel);
void bell_destroy(struct bell *bell);

/* queue.c; the caller has the channel's lock. */
struct queue *queue_of(struct channel *channel, struct ibv_cq *cq);
int queue_arm(struct channel *channel, struct queue *queue, int solicited_only);
int queue_poll(struct channel *channel, struct queue *queue, int most, struct ibv_wc *completions);
void queue_purge(struct queue *queue, uint32_t qp_number);
void queues_look(struct channel *channel);
void queues_settle(struct channel *channel);
bool queues_deferred(struct channel *channel);
struct queue *queues_pending(struct channel *channel);

/* wait.c */
bool is_readable(struct channel *channel);
int await_event(struct channel *channel, struct ibv_cq **cq, void **context);
void wake_waiters(struct channel *channel, bool hand_off);

/* dispatcher.c */
bool engage(struct channel *channel);
void disengage(struct channel *channel);
void rouse(void);
void forget_threads(void);
