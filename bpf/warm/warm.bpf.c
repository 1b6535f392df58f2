/* SPDX-License-Identifier: GPL-2.0-only */
/* Tells when an idle service is called, and lets its connections begin with the window that they
 * last had. Both programs are attached to each target's cgroup, so nobody else's packets pass them.
 */
#define BPF_NO_KFUNC_PROTOTYPES
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>

#include "abi.h"
#include "../include/maps.h"

char _license[] SEC("license") = "GPL";

#define AF_INET 2
#define SOL_TCP 6
#define IPV6_HEADER 40
#define TCP_SYN 0x02
#define TCP_ACK 0x10
#define USUAL_WINDOW 10
/* A path may have changed since, so a window is kept only so large and so long. */
#define LARGEST_WINDOW 256
#define WINDOW_LASTS_NS (600 * 1000000000ULL)

ARRAY(warm_targets, struct tt_target, TT_MAX_TARGETS, BPF_F_MMAPABLE);
/* By the cgroup that a program is attached to: its slot, plus one. */
MAP(warm_slots, BPF_MAP_TYPE_CGROUP_STORAGE, 0, 0, u64, u32);
MAP(warm_windows, BPF_MAP_TYPE_LRU_HASH, 0, 4096, struct tt_peer, struct tt_window);
/* On the sockets that a target has connected, where what arrives is a reply and no call. */
MAP(warm_clients, BPF_MAP_TYPE_SK_STORAGE, BPF_F_NO_PREALLOC, 0, int, u32);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 128 << 10);
} warm_calls SEC(".maps");

static __always_inline struct tt_target *this_target(void)
{
	u32 *stored = bpf_get_local_storage(&warm_slots, 0), slot = *stored - 1;

	return bpf_map_lookup_elem(&warm_targets, &slot);
}

/* Whether it opens a connection, or has data. */
static __always_inline bool asks(struct __sk_buff *skb)
{
	u8 first, tcp[2];
	u32 ip;

	if (bpf_skb_load_bytes(skb, 0, &first, 1))
		return false;
	ip = first >> 4 == 4 ? (first & 0xf) * 4 : IPV6_HEADER;
	if (bpf_skb_load_bytes(skb, ip + 12, tcp, sizeof(tcp)))
		return false;
	return (tcp[1] & (TCP_SYN | TCP_ACK)) == TCP_SYN || skb->len > ip + (tcp[0] >> 4) * 4;
}

SEC("cgroup_skb/ingress")
int trimtab_call(struct __sk_buff *skb)
{
	struct tt_target *target = this_target();
	struct bpf_sock *sk = skb->sk;
	struct tt_call call;
	u64 before;

	sk = sk ? bpf_sk_fullsock(sk) : NULL;
	if (!target || !sk || sk->protocol != IPPROTO_TCP || !asks(skb) ||
	    bpf_sk_storage_get(&warm_clients, sk, NULL, 0))
		return 1;
	call.id = target->id;
	call.at_ns = bpf_ktime_get_ns();
	before = target->heard_ns;
	/* A busy target's CPUs should not pass this line around at each packet. */
	if (call.at_ns > before + TT_QUIET_NS / 16)
		target->heard_ns = call.at_ns;
	if (call.at_ns > before + TT_QUIET_NS)
		bpf_ringbuf_output(&warm_calls, &call, sizeof(call), 0);
	return 1;
}

static __always_inline void peer_of(struct bpf_sock_ops *ops, u64 id, struct tt_peer *peer)
{
	u32 ip4 = ops->remote_ip4;

	/* Or else the compiler reads either address through one pointer, which the verifier
	 * refuses. */
	barrier_var(ip4);
	*peer = (struct tt_peer){.id = id, .port = ops->remote_port, .family = ops->family};
	peer->address[3] = ip4;
	if (peer->family != AF_INET) {
		peer->address[0] = ops->remote_ip6[0];
		peer->address[1] = ops->remote_ip6[1];
		peer->address[2] = ops->remote_ip6[2];
		peer->address[3] = ops->remote_ip6[3];
	}
}

SEC("sockops")
int trimtab_window(struct bpf_sock_ops *ops)
{
	struct tt_target *target = this_target();
	struct bpf_sock *sk = ops->sk;
	struct tt_window *known, last;
	struct tt_peer peer;
	int segments;

	if (!target || !sk)
		return 1;
	if (ops->op == BPF_SOCK_OPS_TCP_CONNECT_CB) {
		bpf_sk_storage_get(&warm_clients, sk, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	} else if (ops->op == BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB) {
		bpf_sock_ops_cb_flags_set(ops,
					  ops->bpf_sock_ops_cb_flags | BPF_SOCK_OPS_STATE_CB_FLAG);
		peer_of(ops, target->id, &peer);
		known = bpf_map_lookup_elem(&warm_windows, &peer);
		last.at_ns = bpf_ktime_get_ns();
		if (!known || last.at_ns > target->expect_ns || ops->total_retrans ||
		    last.at_ns > known->at_ns + WINDOW_LASTS_NS || known->segments <= ops->snd_cwnd)
			return 1;
		segments = known->segments;
		if (!bpf_setsockopt(ops, SOL_TCP, TCP_BPF_IW, &segments, sizeof(segments)))
			__sync_fetch_and_add(&target->windows, 1);
	} else if (ops->op == BPF_SOCK_OPS_STATE_CB && ops->args[1] == BPF_TCP_CLOSE &&
		   bpf_sk_storage_get(&warm_clients, sk, NULL, 0)) {
		peer_of(ops, target->id, &peer);
		last.at_ns = bpf_ktime_get_ns();
		last.segments = ops->snd_cwnd;
		if (last.segments > LARGEST_WINDOW)
			last.segments = LARGEST_WINDOW;
		/* A loss says that the window was too large. */
		if (ops->total_retrans || last.segments <= USUAL_WINDOW)
			bpf_map_delete_elem(&warm_windows, &peer);
		else
			bpf_map_update_elem(&warm_windows, &peer, &last, BPF_ANY);
	}
	return 1;
}
