/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Raises a real event on a channel, for an application that has turned to watching the descriptor
 * while a made-up event is due. A queue pair that goes into error flushes its requests, on every
 * provider and with no port. It is slow, and rare.
 */
#include "shim.h"

#include <stdio.h>

void bell_destroy(struct bell *bell)
{
	if (bell->qp)
		verbs.destroy_qp(bell->qp);
	if (bell->cq)
		verbs.destroy_cq(bell->cq);
	if (bell->pd)
		ibv_dealloc_pd(bell->pd);
	*bell = (struct bell){0};
}

/* Leaves one request waiting to be flushed, on a new queue pair: irdma cannot reset an old one. */
static bool load(struct channel *channel)
{
	struct bell *bell = &channel->bell;
	struct ibv_qp_init_attr shape = {.send_cq = bell->cq,
					 .recv_cq = bell->cq,
					 .qp_type = IBV_QPT_RC,
					 .cap = {1, 1, 1, 1, 0}};
	struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	int fields = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	struct ibv_recv_wr request = {0}, *refused;

	if (bell->qp)
		verbs.destroy_qp(bell->qp);
	bell->qp = ibv_create_qp(bell->pd, &shape);
	return bell->qp && !ibv_modify_qp(bell->qp, &init, fields) &&
	       !ibv_post_recv(bell->qp, &request, &refused) && !channel->provider.arm(bell->cq, 0);
}

/* Once for the process. EFA, for one, has no such queue pairs. */
static void say_why_not(struct channel *channel)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;

	if (!atomic_flag_test_and_set(&said))
		fprintf(stderr,
			"trimtab: completions on %s are not polled, because it gives no RC queue "
			"pair: %m\n",
			ibv_get_device_name(channel->real->context->device));
}

bool bell_make(struct channel *channel)
{
	struct ibv_context *context = channel->real->context;
	struct bell *bell = &channel->bell;

	bell->pd = ibv_alloc_pd(context);
	bell->cq = verbs.create_cq(context, 4, NULL, channel->real, 0);
	if (bell->pd && bell->cq && load(channel))
		return true;
	say_why_not(channel);
	bell_destroy(bell);
	return false;
}

void bell_ring(struct channel *channel)
{
	struct ibv_qp_attr error = {.qp_state = IBV_QPS_ERR};
	struct bell *bell = &channel->bell;

	if (bell->qp && !bell->rung)
		bell->rung = !ibv_modify_qp(bell->qp, &error, IBV_QP_STATE);
}

/* After its event has been read. */
void bell_silence(struct channel *channel)
{
	struct bell *bell = &channel->bell;
	struct ibv_wc flushed;

	verbs.ack_cq_events(bell->cq, 1);
	channel->provider.poll(bell->cq, 1, &flushed);
	bell->rung = false;
	/* With no bell, nothing may be deferred again. */
	if (!load(channel)) {
		say_why_not(channel);
		channel->shy_until = UINT64_MAX;
	}
}
