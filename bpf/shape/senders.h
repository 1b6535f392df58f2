/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Finds the cgroup that sent a packet. The kernel knows only the cgroup that made its socket, which
 * for a listener that is handed over is the wrong one, and drops even that when it routes a packet.
 */
#pragma once

#define AF_INET 2
#define AF_INET6 10
#define PF_KTHREAD 0x00200000
#define IFF_LOOPBACK 0x8

/* Who last sent on a socket, if that is not who made it. The rest tells a reused address. */
struct sender {
	u64 cgroup;
	u64 id;
	u64 ports;
};

MAP(shape_senders, BPF_MAP_TYPE_LRU_HASH, 0, 32768, u64, struct sender);

/* A connection that is being opened or has been closed has only the head of a socket. */
static __always_inline bool is_whole(struct sock *sk)
{
	return sk->__sk_common.skc_state != TCP_TIME_WAIT &&
	       sk->__sk_common.skc_state != TCP_NEW_SYN_RECV;
}

SEC("fentry/security_socket_sendmsg")
int BPF_PROG(trimtab_send, struct socket *socket)
{
	struct task_struct *task = bpf_core_cast(bpf_get_current_task_btf(), struct task_struct);
	struct sock *sk = bpf_core_cast(socket->sk, struct sock);
	struct cgroup *cgroup = task->cgroups->dfl_cgrp;
	struct sender now = {(u64)cgroup, cgroup->kn->id, sk->__sk_common.skc_portpair}, *known;
	u32 family = sk->__sk_common.skc_family;
	u64 key = (u64)sk;

	if ((family != AF_INET && family != AF_INET6) || task->flags & PF_KTHREAD)
		return 0;
	known = bpf_map_lookup_elem(&shape_senders, &key);
	if (known)
		*known = now;
	else if (now.id != sk->sk_cgrp_data.cgroup->kn->id)
		bpf_map_update_elem(&shape_senders, &key, &now, BPF_ANY);
	return 0;
}

/* Enters a socket's cgroup and its last round trip in a trail. */
__noinline int trace_sender(u64 address, struct trail *trail __arg_nonnull)
{
	struct sock *sk = bpf_core_cast((void *)address, struct sock);
	struct sender *known = bpf_map_lookup_elem(&shape_senders, &address);

	trail->value = trail->round_trip_us = 0;
	if (!is_whole(sk))
		return 0;
	if (known && known->ports == sk->__sk_common.skc_portpair &&
	    bpf_core_cast((void *)known->cgroup, struct cgroup)->kn->id == known->id)
		trail->value = known->cgroup;
	else
		trail->value = (u64)BPF_CORE_READ(sk, sk_cgrp_data.cgroup);
	if (sk->sk_protocol == IPPROTO_TCP && sk->sk_type == SOCK_STREAM)
		trail->round_trip_us = bpf_core_cast(sk, struct tcp_sock)->rack.rtt_us;
	return 0;
}

/* A packet that comes out of a veth still has its socket here, and keeps its address from now on.
 */
SEC("raw_tp/netif_receive_skb")
int BPF_PROG(trimtab_receive, u64 address)
{
	struct sk_buff *skb = bpf_core_cast((void *)address, struct sk_buff);
	struct trail *trail = trail_of(address);

	if (skb->dev->flags & IFF_LOOPBACK)
		return 0;
	if (skb->sk) {
		trail->address = address;
		trail->hash = skb->hash;
		trace_sender((u64)BPF_CORE_READ(skb, sk), trail);
	} else if (trail->address == address && !skb->skb_iif &&
		   (!skb->hash || skb->hash != trail->hash)) {
		/* It is another packet, and not the same one at its next bridge or veth. */
		trail->address = 0;
	}
	return 0;
}
