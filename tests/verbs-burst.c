/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Sends itself numbered messages in bursts larger than a poll, and checks that each completion
 * arrives once and in order. The second half of a burst is sent just before the receiver re-arms.
 * Usage: verbs-burst ROUNDS block|watch|mixed. A watcher waits on the descriptor with poll().
 */
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "trimtab_baton.h"

#define LONGEST 40
#define BATCH 4

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "failed: %s\n", #holds), exit(1)))

static struct ibv_qp *qp;
static struct trimtab_baton more, sent;
static unsigned due;

static void post_receive(void)
{
	struct ibv_recv_wr request = {0}, *refused;

	CHECK(!ibv_post_recv(qp, &request, &refused));
}

static void *sender(void *send_cq)
{
	struct ibv_send_wr request = {.opcode = IBV_WR_SEND_WITH_IMM}, *refused;
	struct ibv_wc done;

	for (;;) {
		trimtab_baton_wait(&more);
		/* So that the receiver is asleep for some bursts and awake for others. */
		usleep(due % 3 * 150);
		for (; request.imm_data < due; request.imm_data++)
			CHECK(!ibv_post_send(qp, &request, &refused));
		while (ibv_poll_cq(send_cq, 1, &done) > 0)
			CHECK(done.status == IBV_WC_SUCCESS);
		trimtab_baton_pass(&sent);
	}
	return NULL;
}

static void connect_to_itself(struct ibv_context *context)
{
	struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024};

	to.ah_attr = (struct ibv_ah_attr){.is_global = 1, .port_num = 1};
	to.ah_attr.grh = (struct ibv_global_route){.sgid_index = 1, .hop_limit = 1};
	to.dest_qp_num = qp->qp_num;
	CHECK(!ibv_query_gid(context, 1, 1, &to.ah_attr.grh.dgid));
	CHECK(!ibv_modify_qp(qp, &to,
			     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &to,
			     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
				     IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &to,
			     IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void send_up_to(unsigned number)
{
	due = number;
	trimtab_baton_pass(&more);
}

int main(int count, char **arguments)
{
	struct ibv_qp_init_attr shape = {
		.qp_type = IBV_QPT_RC, .sq_sig_all = 1, .cap = {512, 128, 1, 1, 0}};
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *cq = ibv_create_cq(context, 256, &shape, channel, 0), *which;
	struct ibv_pd *pd = ibv_alloc_pd(context);
	unsigned seen = 0;
	pthread_t thread;

	CHECK(count == 3);
	/* A completion that is lost leaves it waiting. */
	alarm(50);
	shape.recv_cq = cq;
	shape.send_cq = ibv_create_cq(context, 1024, NULL, NULL, 0);
	CHECK((qp = ibv_create_qp(pd, &shape)));
	connect_to_itself(context);
	for (int i = 0; i < 128; i++)
		post_receive();
	CHECK(!pthread_create(&thread, NULL, sender, shape.send_cq) && !ibv_req_notify_cq(cq, 0));

	for (int round = 0; round < atoi(arguments[1]); round++) {
		bool watch = *arguments[2] == 'w' || (*arguments[2] == 'm' && round % 8 == 7);
		unsigned half = seen + 1 + round % LONGEST, end = half + round % 5;

		send_up_to(half);
		for (bool first = true; seen < end; first = false) {
			struct ibv_wc batch[BATCH];
			void *mark;
			int found;

			if (watch)
				CHECK(poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, -1) == 1);
			CHECK(!ibv_get_cq_event(channel, &which, &mark));
			CHECK(which == cq && mark == &shape);
			ibv_ack_cq_events(cq, 1);
			if (first) {
				trimtab_baton_wait(&sent);
				send_up_to(end);
				trimtab_baton_wait(&sent);
			}
			CHECK(!ibv_req_notify_cq(cq, 0));
			while ((found = ibv_poll_cq(cq, BATCH, batch))) {
				CHECK(found > 0);
				for (int i = 0; i < found; i++, post_receive())
					CHECK(!batch[i].status && batch[i].imm_data == seen++);
			}
		}
	}
	/* Destroying the queue hangs unless the acknowledgements add up. */
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel));
	CHECK(!ibv_destroy_cq(shape.send_cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
	printf("%u\n", seen);
	return 0;
}
