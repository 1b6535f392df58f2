/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * Raises a real event on a channel, for an application that has turned to watching the descriptor
 * while a made-up event is due. A queue pair that goes into error flushes its requests, on every
 * provider and with no port. It is slow, and rare.
 */
#include "shim.h"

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

/* Leaves one request waiting to be flushed. */
static bool load(struct channel *channel)
{
	struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
	struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	int fields = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	struct bell *bell = &channel->bell;
	struct ibv_recv_wr request = {0}, *refused;

	return !ibv_modify_qp(bell->qp, &reset, IBV_QP_STATE) &&
	       !ibv_modify_qp(bell->qp, &init, fields) &&
	       !ibv_post_recv(bell->qp, &request, &refused) && !channel->provider.arm(bell->cq, 0);
}

bool bell_make(struct channel *channel)
{
	struct ibv_context *context = channel->real->context;
	struct ibv_qp_init_attr shape = {.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
	struct bell *bell = &channel->bell;

	bell->pd = ibv_alloc_pd(context);
	bell->cq = verbs.create_cq(context, 4, NULL, channel->real, 0);
	shape.send_cq = shape.recv_cq = bell->cq;
	bell->qp = bell->pd && bell->cq ? ibv_create_qp(bell->pd, &shape) : NULL;
	if (bell->qp && load(channel))
		return true;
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
	if (!load(channel))
		channel->shy_until = UINT64_MAX;
}
