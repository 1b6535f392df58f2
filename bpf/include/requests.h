/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Tells a server's new request from its other reads. On a TCP connection that it accepted, that is
 * the first read since it last wrote there. On a UDP socket that it bound, it is each datagram.
 */
#pragma once

#define FAMILY_INET 2
#define FAMILY_INET6 10
#define PEEKS 2      /* MSG_PEEK */
#define BOUND_PORT 8 /* SOCK_BINDPORT_LOCK */
#define EXCHANGES 4096

/* By a hash of the socket. Two that collide only make a read pass for a new request. */
u32 exchanges[EXCHANGES];

/* How far a socket has written. It may have been freed, and any other number then serves. */
static __always_inline u32 written_to(u64 socket)
{
	return BPF_CORE_READ((struct tcp_sock *)socket, write_seq);
}

/* The port on which a read has taken a new request, or 0. */
static __always_inline u16 port_of_request(struct sock *sk, int length, int flags)
{
	u16 family = sk->__sk_common.skc_family;
	u32 *last, written;

	if (length <= 0 || (flags & PEEKS) || (family != FAMILY_INET && family != FAMILY_INET6))
		return 0;
	if (sk->sk_protocol == IPPROTO_UDP) {
		if (sk->__sk_common.skc_dport ||
		    !(BPF_CORE_READ_BITFIELD_PROBED(sk, sk_userlocks) & BOUND_PORT))
			return 0;
		return sk->__sk_common.skc_num;
	}
	/* Only a socket that was accepted has its listener's backlog. */
	if (sk->sk_protocol != IPPROTO_TCP || !sk->sk_max_ack_backlog)
		return 0;
	written = bpf_core_cast(sk, struct tcp_sock)->write_seq;
	last = &exchanges[(sk->__sk_common.skc_hash * 0x9e3779b1U >> 20) & (EXCHANGES - 1)];
	if (*last == written)
		return 0;
	*last = written;
	return sk->__sk_common.skc_num;
}
