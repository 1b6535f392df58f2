/* SPDX-License-Identifier: GPL-2.0-only */
/* Gives each new connection to a service's port to one of its backends, and counts those that are
 * open. */
#define BPF_NO_KFUNC_PROTOTYPES
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include "abi.h"
#include "../include/maps.h"

char _license[] SEC("license") = "GPL";

#define AF_INET 2
#define NOBODY (~0ULL)
/* A cost has a backend's rank from this bit up, so that any of a better rank comes first. */
#define RANK_SHIFT 60

MAP(steer_ports, BPF_MAP_TYPE_HASH, 0, 2 * TT_MAX_SERVICES, struct tt_address, u32);
ARRAY(steer_services, struct tt_service, TT_MAX_SERVICES, BPF_F_MMAPABLE);
ARRAY(steer_backends, struct tt_backend, TT_BACKEND_SLOTS, BPF_F_MMAPABLE);
ARRAY(steer_listeners, struct tt_listener, TT_BACKEND_SLOTS, BPF_F_MMAPABLE);
/* It keeps no socket open: one that its server closes drops out. */
MAP(steer_sockets, BPF_MAP_TYPE_SOCKMAP, 0, TT_BACKEND_SLOTS, u32, u64);
MAP(steer_origins, BPF_MAP_TYPE_SK_STORAGE, BPF_F_NO_PREALLOC | BPF_F_CLONE, 0, int,
    struct tt_origin);
/* How often any socket has begun or ceased to listen. */
ARRAY(steer_changes, u64, 1, BPF_F_MMAPABLE);

struct search {
	u64 client;
	u64 cost;
	u32 first_slot;
	u32 places;
	u32 start;
	u32 method;
	u32 family;
	u32 chosen;
};

static __always_inline u64 mix(u64 bits)
{
	bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15ULL;
	bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15ULL;
	return bits ^ bits >> 32;
}

static long consider(u32 index, struct search *s)
{
	u32 slot = s->first_slot + (s->start + index) % s->places;
	struct tt_backend *backend = bpf_map_lookup_elem(&steer_backends, &slot);
	struct tt_listener *listener;
	struct inet_connection_sock *state;
	struct tcp_sock *tcp;
	struct bpf_sock *sk;
	u64 cost, rank, closed;
	u32 at;

	if (!backend || !(backend->takes & s->family))
		return 0;
	at = backend->listener;
	listener = bpf_map_lookup_elem(&steer_listeners, &at);
	sk = listener ? bpf_map_lookup_elem(&steer_sockets, &at) : NULL;
	if (!sk)
		return 0;
	tcp = bpf_skc_to_tcp_sock(sk);
	if (!tcp) {
		bpf_sk_release(sk);
		return 0;
	}
	state = &tcp->inet_conn;
	rank = 2 * !!backend->stalled + !backend->weight;
	if (state->icsk_inet.sk.sk_ack_backlog > state->icsk_inet.sk.sk_max_ack_backlog)
		rank += 4;
	/* Handshakes count too, or a burst would all go to one. Those that wait count twice. */
	closed = *(volatile u64 *)&listener->closed;
	cost = *(volatile u64 *)&listener->opened - closed + state->icsk_accept_queue.qlen.counter +
	       state->icsk_inet.sk.sk_ack_backlog;
	bpf_sk_release(sk);

	if (s->method == TT_METHOD_HASH)
		cost = mix(s->client ^ backend->key) >> (64 - RANK_SHIFT);
	else
		cost = (((u64)(u32)cost + 1) << 24) / (backend->weight ?: 1);
	cost |= rank << RANK_SHIFT;
	if (cost < s->cost) {
		s->cost = cost;
		s->chosen = slot;
	}
	return 0;
}

static __always_inline u32 *service_of(struct bpf_sk_lookup *ctx)
{
	struct tt_address to = {.port = ctx->local_port};
	u32 *words = (u32 *)to.bytes, *slot, ip4 = ctx->local_ip4;

	/* Or else the compiler reads either address through one pointer, which the verifier
	 * refuses. */
	barrier_var(ip4);
	if (ctx->family == AF_INET) {
		to.bytes[10] = to.bytes[11] = 0xff;
		words[3] = ip4;
	} else {
		words[0] = ctx->local_ip6[0];
		words[1] = ctx->local_ip6[1];
		words[2] = ctx->local_ip6[2];
		words[3] = ctx->local_ip6[3];
	}
	slot = bpf_map_lookup_elem(&steer_ports, &to);
	if (!slot && ctx->family == AF_INET) {
		words[3] = 0;
		slot = bpf_map_lookup_elem(&steer_ports, &to);
	}
	if (slot)
		return slot;
	words[0] = words[1] = words[2] = words[3] = 0;
	return bpf_map_lookup_elem(&steer_ports, &to);
}

/* Where it chooses nobody, the kernel looks for a listener as usual. */
SEC("sk_lookup")
int trimtab_steer(struct bpf_sk_lookup *ctx)
{
	u32 *slot = ctx->protocol == IPPROTO_TCP && !ctx->sk ? service_of(ctx) : NULL, at;
	struct tt_service *service = slot ? bpf_map_lookup_elem(&steer_services, slot) : NULL;
	struct search s = {.cost = NOBODY, .start = bpf_get_prandom_u32() >> 1};
	struct tt_backend *backend;
	struct bpf_sock *sk;

	if (!service)
		return SK_PASS;
	s.first_slot = *slot * TT_MAX_BACKENDS;
	s.places = service->places;
	s.method = service->method;
	s.family = ctx->family == AF_INET ? TT_TAKES_IPV4 : TT_TAKES_IPV6;
	s.client = mix(ctx->remote_ip4);
	s.client = mix(s.client ^ ((u64)ctx->remote_ip6[0] << 32 | ctx->remote_ip6[1]));
	s.client = mix(s.client ^ ((u64)ctx->remote_ip6[2] << 32 | ctx->remote_ip6[3]));
	bpf_loop(s.places, consider, &s, 0);

	at = s.chosen;
	backend = s.cost == NOBODY ? NULL : bpf_map_lookup_elem(&steer_backends, &at);
	at = backend ? backend->listener : TT_BACKEND_SLOTS;
	sk = backend ? bpf_map_lookup_elem(&steer_sockets, &at) : NULL;
	if (!sk) {
		__sync_fetch_and_add(&service->unserved, 1);
		return SK_PASS;
	}
	if (!bpf_sk_assign(ctx, sk, BPF_SK_LOOKUP_F_NO_REUSEPORT))
		__sync_fetch_and_add(&backend->connections, 1);
	bpf_sk_release(sk);
	return SK_PASS;
}

/* A connection is open from its handshake until its server closes it. */
SEC("tp_btf/inet_sock_set_state")
int BPF_PROG(trimtab_state, struct sock *sk, int before, int after)
{
	u32 is_open = after == TCP_ESTABLISHED || after == TCP_CLOSE_WAIT, at = 0;
	struct tt_listener *listener;
	struct tt_origin *origin;
	u64 *changes;

	if (after == TCP_LISTEN || (before == TCP_LISTEN && after == TCP_CLOSE)) {
		changes = bpf_map_lookup_elem(&steer_changes, &at);
		if (changes)
			__sync_fetch_and_add(changes, 1);
		return 0;
	}
	origin = bpf_sk_storage_get(&steer_origins, sk, NULL, 0);
	if (!origin || origin->counted == is_open)
		return 0;
	origin->counted = is_open;
	at = origin->listener;
	listener = bpf_map_lookup_elem(&steer_listeners, &at);
	if (listener && listener->id == origin->id)
		__sync_fetch_and_add(is_open ? &listener->opened : &listener->closed, 1);
	return 0;
}
