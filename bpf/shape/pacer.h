/* SPDX-License-Identifier: GPL-2.0-only */
/* Stamps each packet with the time at which fq is to send it. */
#pragma once

#define CLOCK_MONOTONIC_STAMP 1
/* In network order. */
#define ETH_P_ARP 0x0608

/* The bucket holds this long of the rate, which makes up for a sender that wakes late. */
#define BUCKET (5 * MSEC)
/* A flow that is this far ahead loses packets, or else a flood would silence it for good. */
#define HORIZON (250 * MSEC)
/* A longer gap between packets is not taken as waiting, whatever the socket holds. */
#define LONGEST_GAP (250 * MSEC)
/*
 * A connection with nothing waiting goes ahead of its flow's others while it uses under one part in
 * this many of the rate, in bursts of a few packets. All such together have at most half.
 */
#define SPARSE_PART 8
#define SPARSE_PACKETS 4
#define SPARSE_BURST (20 * MSEC)
#define FRAME_BYTES 1514
#define CONNECTIONS 16384

/* By the hash of a packet's addresses and ports. Where two collide, both wait their turn. */
struct connection {
	u64 next_at;
	u64 last_due;
} connections[CONNECTIONS];

extern void *bpf_cast_to_kern_ctx(void *context) __ksym;

/* Whether TCP has more to send than this packet. */
static __always_inline bool has_backlog(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;
	struct tcp_sock *tcp = sk ? bpf_skc_to_tcp_sock(sk) : NULL;

	return tcp && tcp->write_seq - tcp->snd_nxt > skb->len;
}

/* The time that they take of a flow's rate. */
static __always_inline u64 cost_of(struct tt_flow *flow, u64 packets, u64 bytes)
{
	u64 ops_rate = flow->ops_per_second, byte_rate = flow->bytes_per_second;

	return MAX(ops_rate ? packets * SECOND / ops_rate : 0,
		   byte_rate ? bytes * SECOND / byte_rate : 0);
}

static __always_inline bool goes_ahead(struct tt_flow *flow, struct connection *it, u64 cost,
				       u64 now)
{
	u64 own = MAX(it->next_at, now) + SPARSE_PART * cost,
	    all = MAX(flow->sparse_at, now) + 2 * cost;
	u64 burst;

	if (it->last_due > now)
		return false;
	burst = cost_of(flow, SPARSE_PACKETS, SPARSE_PACKETS * FRAME_BYTES);
	if (own > now + SPARSE_PART * burst || all > now + MAX(SPARSE_BURST, 2 * burst))
		return false;
	it->next_at = own;
	flow->sparse_at = all;
	return true;
}

/* A token bucket, kept as the time at which it stops being empty. Returns 0 for a packet to drop.
 */
__noinline u64 departure(u32 slot, u32 hash, u64 packets, u64 bytes, u64 now)
{
	struct connection *it = &connections[hash % CONNECTIONS];
	struct tt_flow *flow = flow_at(slot);
	u64 cost = flow ? cost_of(flow, packets, bytes) : 0, next_at, due;
	bool ahead;

	if (!flow || !cost)
		return now;
	next_at = *(volatile u64 *)&flow->next_at;
	ahead = next_at > now && goes_ahead(flow, it, cost, now);
	if (next_at > now + HORIZON && !ahead)
		return 0;
	/* If this loses a race, another CPU has just done it. */
	if (next_at < now - BUCKET)
		__sync_val_compare_and_swap(&flow->next_at, next_at, now - BUCKET);
	due = __sync_fetch_and_add(&flow->next_at, cost);
	if (ahead)
		return now;
	it->last_due = due;
	return due;
}

static __always_inline void find_sender(struct __sk_buff *skb, struct trail *found)
{
	struct sk_buff *packet = bpf_cast_to_kern_ctx(skb);
	struct trail *trail;
	u64 address = 0;

	if (skb->sk) {
		trace_sender((u64)BPF_CORE_READ(packet, sk), found);
	} else if (skb->ingress_ifindex) {
		/* As a number, on which the verifier allows any arithmetic. */
		bpf_probe_read_kernel(&address, sizeof(address), &packet);
		trail = trail_of(address);
		if (trail->address == address)
			*found = *trail;
	}
}

/* It passes the packet on to other programs. */
SEC("tcx/egress")
int trimtab_pace(struct __sk_buff *skb)
{
	u64 packets = skb->gso_segs ?: 1, bytes = skb->wire_len, now, due, gap;
	struct trail sender = {};
	struct tt_flow *flow;
	u32 slot;

	/* A neighbour that is not answered is cut off from every flow. */
	if (skb->protocol == ETH_P_ARP)
		return TCX_NEXT;
	find_sender(skb, &sender);
	slot = classify(skb->ifindex, sender.value, 1,
			sender.value || skb->ingress_ifindex ? bytes : 0);
	flow = flow_at(slot);
	if (!flow)
		return TCX_NEXT;
	now = bpf_ktime_get_ns();
	due = flow->cgroup ? departure(slot, bpf_get_hash_recalc(skb), packets, bytes, now) : now;
	if (!due) {
		__sync_fetch_and_add(&flow->traffic.dropped, packets);
		return TCX_DROP;
	}
	/* TCP's own pacing may have asked for later still. */
	if (due > now && (skb->tstamp_type != CLOCK_MONOTONIC_STAMP || skb->tstamp < due))
		bpf_skb_set_tstamp(skb, due, CLOCK_MONOTONIC_STAMP);

	__sync_fetch_and_add(&flow->traffic.ops[1], packets);
	__sync_fetch_and_add(&flow->traffic.bytes[1], bytes);
	if (!flow->cgroup)
		return TCX_NEXT;
	gap = now - __sync_lock_test_and_set(&flow->seen_at, now);
	if (due <= now && gap < LONGEST_GAP && has_backlog(skb))
		__sync_fetch_and_add(&flow->traffic.waiting_ns, gap);
	/* The round trips of a connection that is held back are its own limit's doing. */
	if (due <= now && sender.round_trip_us)
		note_latency(slot, sender.round_trip_us * 1000ULL);
	return TCX_NEXT;
}

/* What comes in by an accelerator's interface has been through it too, and is nobody's to slow. */
SEC("tcx/ingress")
int trimtab_decrypted(struct __sk_buff *skb)
{
	u32 *slot = slot_at(skb->ifindex, 0);
	struct tt_flow *others = slot ? flow_at(*slot) : NULL;

	if (others) {
		__sync_fetch_and_add(&others->traffic.ops[1], 1);
		__sync_fetch_and_add(&others->traffic.bytes[1], skb->len);
	}
	return TCX_NEXT;
}
