/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A thread that takes a new request from a socket starts afresh: its service is forgotten, and the
 * port counts in the choice of its class. The host attaches this while a plan has a use for it.
 */
#pragma once

#include "../include/requests.h"

static __always_inline void serve_port(struct task_state *t, u32 port)
{
	t->port = port;
	t->matched_at = 0;
	stale_terms(t);
}

/* In slices: for how long a thread that goes from request to request keeps its CPU. */
#define RUN_OF_REQUESTS 4

/* A short request should be done in its slice, of which waking and reading have taken a part. */
static __always_inline void renew_slice(struct task_state *t, struct cpu_state *c, u64 now)
{
	if (!c->alarm || c->shielded || t->capped ||
	    time_delta(now, c->charged_at) > (u64)RUN_OF_REQUESTS * t->class_slice)
		return;
	c->slice_end = later(c->slice_end, now + t->class_slice);
	c->alarm = later(c->alarm, now + t->class_slice);
}

SEC("tp_btf/sock_recv_length")
int BPF_PROG(trimtab_receive, struct sock *sk, int length, int flags)
{
	u32 cpu = bpf_get_smp_processor_id(), port;
	struct cpu_state *c = cpu_at(cpu);
	struct task_state *t;

	port = c->pid ? port_of_request(sk, length, flags) : 0;
	t = port ? task_of(bpf_get_current_task_btf()) : NULL;
	if (!t || !t->serves)
		return 0;
	COUNT(requests);
	/* With another port, its next class may go by service. */
	if (t->order == TT_ORDER_LEAST_SERVICE || (t->by_port && t->port != port)) {
		c->renewed_at = scx_bpf_now();
		/* Those who read this add the time since charged_at. */
		c->attained = -time_delta(c->renewed_at, c->charged_at);
	}
	if (t->order == TT_ORDER_LEAST_SERVICE)
		renew_slice(t, c, c->renewed_at);
	t->socket = sk->sk_protocol == IPPROTO_TCP ? (u64)sk : 0;
	t->written = t->socket ? written_to(t->socket) : 0;
	t->extras = t->is_server = true;
	if (t->by_port && t->port != port) {
		serve_port(t, port);
		scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	}
	return 0;
}

/*
 * For a thread that has been billed. One that has answered is on its way to the next request, and
 * may have been given that already, so it starts afresh too. Nothing says when it answers: this
 * looks.
 */
static __always_inline void notice_answer(struct task_state *t)
{
	if (!t->socket || written_to(t->socket) == t->written)
		return;
	t->socket = 0;
	if (t->order == TT_ORDER_LEAST_SERVICE) {
		t->attained = 0;
		end_turn(t);
	}
}

/*
 * For a thread that goes to sleep. Once it has answered, what wakes it is a request that it has yet
 * to read, so it waits in the best class that a port has given it.
 */
static __always_inline void await_request(struct task_state *t)
{
	if (!t->matched_at)
		match(t);
	if (t->port != t->best_port && !t->socket)
		serve_port(t, t->best_port);
}
