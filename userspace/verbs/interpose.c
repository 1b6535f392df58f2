/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The calls that the shim takes over. Some are inline in applications, so it replaces those in the
 * device's tables of operations. A queue made by a vendor's own call keeps its interrupts.
 */
#include "shim.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define MAX_DEVICES 256
#define MAX_DESCRIPTOR 65536

struct verbs verbs;

/* The lock is for changing these. An entry never changes while its object is in use. */
static pthread_mutex_t registry = PTHREAD_MUTEX_INITIALIZER;
static struct channel *_Atomic channels[MAX_DESCRIPTOR];
static struct device {
	struct ibv_context *_Atomic context;
	struct provider provider;
	struct ibv_cq_ex *(*create_cq_ex)(struct ibv_context *, struct ibv_cq_init_attr_ex *);
} devices[MAX_DEVICES];

/* A child cannot use its parent's verbs, and has none of our threads. */
static void after_fork(void)
{
	registry = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	forget_threads();
}

static void find_verbs(void)
{
#define FIND(name, version) *(void **)&verbs.name = dlvsym(RTLD_NEXT, "ibv_" #name, version)
	FIND(create_cq, "IBVERBS_1.1");
	FIND(destroy_cq, "IBVERBS_1.1");
	FIND(destroy_qp, "IBVERBS_1.1");
	FIND(get_cq_event, "IBVERBS_1.1");
	FIND(ack_cq_events, "IBVERBS_1.1");
	FIND(open_device, "IBVERBS_1.1");
	FIND(close_device, "IBVERBS_1.1");
	FIND(destroy_comp_channel, "IBVERBS_1.0");
	pthread_atfork(NULL, NULL, after_fork);
}

/* Not a constructor, since another library's may use verbs first. */
static struct verbs *real(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, find_verbs);
	return &verbs;
}

static struct device *device_of(struct ibv_context *context)
{
	for (int i = 0; i < MAX_DEVICES; i++) {
		if (devices[i].context == context)
			return &devices[i];
	}
	return NULL;
}

static struct channel *channel_of(struct ibv_comp_channel *real_channel)
{
	unsigned descriptor = real_channel ? real_channel->fd : -1;
	struct channel *channel = descriptor < MAX_DESCRIPTOR ? channels[descriptor] : NULL;

	return channel && channel->real == real_channel ? channel : NULL;
}

/* With its channel locked, or NULL if calls on it pass straight through. */
static struct queue *lock_queue(struct ibv_cq *cq, struct channel **channel, bool even_unengaged)
{
	struct queue *queue;

	*channel = cq ? channel_of(cq->channel) : NULL;
	if (!*channel || !((*channel)->engaged || even_unengaged))
		return NULL;
	pthread_mutex_lock(&(*channel)->lock);
	queue = queue_of(*channel, cq);
	if (!queue)
		pthread_mutex_unlock(&(*channel)->lock);
	return queue;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions)
{
	struct channel *channel;
	struct queue *queue = lock_queue(cq, &channel, false);
	int found;

	if (!queue)
		return device_of(cq->context)->provider.poll(cq, most, completions);
	found = queue_poll(channel, queue, most, completions);
	pthread_mutex_unlock(&channel->lock);
	return found;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	struct channel *channel;
	struct queue *queue = lock_queue(cq, &channel, true);
	int status;

	if (!queue)
		return device_of(cq->context)->provider.arm(cq, solicited_only);
	status = queue_arm(channel, queue, solicited_only);
	pthread_mutex_unlock(&channel->lock);
	return status;
}

/* The caller has the registry's lock. NULL if there is no room. */
static struct channel *adopt(struct ibv_comp_channel *real_channel)
{
	struct device *device = device_of(real_channel->context);
	struct channel *channel = channel_of(real_channel);

	if (channel || !device || (unsigned)real_channel->fd >= MAX_DESCRIPTOR)
		return channel;
	channel = calloc(1, sizeof(*channel));
	if (channel) {
		channel->real = real_channel;
		channel->provider = device->provider;
		pthread_mutex_init(&channel->lock, NULL);
		channels[real_channel->fd] = channel;
	}
	return channel;
}

/* The caller has the registry's lock. */
static void release(unsigned descriptor)
{
	struct channel *channel = atomic_exchange(&channels[descriptor], NULL);

	disengage(channel);
	while (channel->nr_queues)
		free(channel->queues[--channel->nr_queues]);
	free(channel);
}

static struct ibv_cq *follow(struct ibv_cq *cq, bool classic)
{
	struct channel *channel;
	struct queue *queue;

	if (!cq || !cq->channel)
		return cq;
	pthread_mutex_lock(&registry);
	channel = adopt(cq->channel);
	pthread_mutex_unlock(&registry);
	if (!channel)
		return cq;
	pthread_mutex_lock(&channel->lock);
	queue = channel->nr_queues < MAX_QUEUES ? calloc(1, sizeof(*queue)) : NULL;
	if (queue) {
		queue->cq = cq;
		queue->classic = classic;
		channel->queues[channel->nr_queues++] = queue;
	}
	pthread_mutex_unlock(&channel->lock);
	return cq;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context,
				      struct ibv_cq_init_attr_ex *shape)
{
	struct ibv_cq_ex *cq = device_of(context)->create_cq_ex(context, shape);

	follow(ibv_cq_ex_to_cq(cq), false);
	return cq;
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
				    struct ibv_comp_channel *real_channel, int vector)
{
	return follow(real()->create_cq(context, size, cq_context, real_channel, vector), true);
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *hardware)
{
	struct ibv_context *context = real()->open_device(hardware);
	struct verbs_context *extended = context ? verbs_get_ctx_op(context, create_cq_ex) : NULL;
	struct device *device;

	pthread_mutex_lock(&registry);
	device = extended ? device_of(NULL) : NULL;
	if (device) {
		device->provider =
			(struct provider){context->ops.poll_cq, context->ops.req_notify_cq};
		device->create_cq_ex = extended->create_cq_ex;
		device->context = context;
		context->ops.poll_cq = poll_cq;
		context->ops.req_notify_cq = req_notify_cq;
		extended->create_cq_ex = create_cq_ex;
	}
	pthread_mutex_unlock(&registry);
	return context;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct channel *channel;
	struct queue *queue = lock_queue(cq, &channel, true);
	int status;

	if (!queue)
		return real()->destroy_cq(cq);
	/* The real call waits for acknowledgements, which take the lock, and it may also refuse. */
	queues_settle(channel);
	queue->dying = true;
	if (channel->waiters)
		wake_waiters(channel, false);
	pthread_mutex_unlock(&channel->lock);
	status = verbs.destroy_cq(cq);

	pthread_mutex_lock(&channel->lock);
	queue->dying = false;
	if (!status) {
		int index = 0;

		while (channel->queues[index] != queue)
			index++;
		memmove(&channel->queues[index], &channel->queues[index + 1],
			(--channel->nr_queues - index) * sizeof(queue));
		free(queue);
	}
	pthread_mutex_unlock(&channel->lock);
	return status;
}

EXPORT int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct ibv_cq *cqs[] = {qp->send_cq, qp->recv_cq};
	uint32_t number = qp->qp_num;
	int status = real()->destroy_qp(qp);

	for (int i = 0; i < 2 && !status; i++) {
		struct channel *channel;
		struct queue *queue = lock_queue(cqs[i], &channel, false);

		if (queue) {
			queue_purge(queue, number);
			pthread_mutex_unlock(&channel->lock);
		}
	}
	return status;
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *real_channel, struct ibv_cq **cq,
			    void **context)
{
	struct channel *channel = channel_of(real_channel);

	return channel ? await_event(channel, cq, context)
		       : real()->get_cq_event(real_channel, cq, context);
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
	struct channel *channel;
	struct queue *queue = lock_queue(cq, &channel, false);

	if (queue) {
		unsigned ours = count < queue->unacked ? count : queue->unacked;

		queue->unacked -= ours;
		count -= ours;
		pthread_mutex_unlock(&channel->lock);
	}
	if (count)
		real()->ack_cq_events(cq, count);
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *real_channel)
{
	struct channel *channel;

	pthread_mutex_lock(&registry);
	channel = channel_of(real_channel);
	/* While it has queues, the real call refuses. */
	if (channel && !channel->nr_queues)
		release(real_channel->fd);
	pthread_mutex_unlock(&registry);
	return real()->destroy_comp_channel(real_channel);
}

EXPORT int ibv_close_device(struct ibv_context *context)
{
	struct device *device;

	pthread_mutex_lock(&registry);
	device = device_of(context);
	for (unsigned descriptor = 0; device && descriptor < MAX_DESCRIPTOR; descriptor++) {
		if (channels[descriptor] && channels[descriptor]->real->context == context)
			release(descriptor);
	}
	if (device) {
		context->ops.poll_cq = device->provider.poll;
		context->ops.req_notify_cq = device->provider.arm;
		device->context = NULL;
	}
	pthread_mutex_unlock(&registry);
	return real()->close_device(context);
}
