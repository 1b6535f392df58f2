/* SPDX-License-Identifier: GPL-2.0-only */
/* Counts each flow's traffic on disks and interfaces, and paces it on interfaces. */
#define BPF_NO_KFUNC_PROTOTYPES
#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include "abi.h"

char _license[] SEC("license") = "GPL";

#define MSEC 1000000ULL
#define SECOND (1000 * MSEC)
#define MAX_DEPTH 32
#define REQ_OP_MASK 0xff
#define MINOR_BITS 20
#define CLOCK_MONOTONIC_STAMP 1

/* The bucket holds this long of the rate, which makes up for a sender that wakes late. */
#define BUCKET (5 * MSEC)
/* A flow that is this far ahead loses packets. Without a bound, a flood would silence it for good.
 */
#define HORIZON (250 * MSEC)
/* A bio that takes this long to get a request has slept for one. */
#define BLOCKED (MSEC / 10)
/* A longer gap between packets is not taken as waiting, whatever the socket holds. */
#define LONGEST_GAP (250 * MSEC)

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, TT_FLOW_SLOTS);
	__type(key, u32);
	__type(value, struct tt_flow);
} shape_flows SEC(".maps");

/* With room to spare, so that its chains stay short. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 4 * TT_FLOW_SLOTS);
	__type(key, struct tt_flow_key);
	__type(value, u32);
} shape_slots SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, TT_TRAFFIC_RING_BYTES);
} shape_reports SEC(".maps");

static __always_inline struct tt_flow *find(u64 resource, u64 cgroup)
{
	struct tt_flow_key key = {.resource = resource, .cgroup = cgroup};
	u32 *slot = bpf_map_lookup_elem(&shape_slots, &key);

	return slot ? bpf_map_lookup_elem(&shape_flows, slot) : NULL;
}

static __always_inline struct tt_flow *flow_of_bio(struct bio *bio)
{
	struct gendisk *disk = BPF_CORE_READ(bio, bi_bdev, bd_disk);
	u64 resource = TT_DISK_KEY | (u64)BPF_CORE_READ(disk, major) << MINOR_BITS |
		       BPF_CORE_READ(disk, first_minor);
	struct tt_flow *others = find(resource, 0), *flow;
	struct cgroup *cgroup;

	if (!others)
		return NULL;
	cgroup = BPF_CORE_READ(bio, bi_blkg, blkcg, css.cgroup);
	for (u32 depth = 0; depth < MAX_DEPTH && cgroup; depth++) {
		flow = find(resource, BPF_CORE_READ(cgroup, kn, id));
		if (flow)
			return flow;
		cgroup = BPF_CORE_READ(cgroup, self.parent, cgroup);
	}
	return others;
}

/* This comes after io.max has let the bio through, on any kind of disk. */
SEC("raw_tp/block_bio_queue")
int BPF_PROG(trimtab_bio, struct bio *bio)
{
	u32 op = BPF_CORE_READ(bio, bi_opf) & REQ_OP_MASK;
	u32 bytes = BPF_CORE_READ(bio, bi_iter.bi_size);
	struct tt_flow *flow = op <= REQ_OP_WRITE && bytes ? flow_of_bio(bio) : NULL;

	if (flow) {
		__sync_fetch_and_add(&flow->traffic.ops[op & 1], 1);
		__sync_fetch_and_add(&flow->traffic.bytes[op & 1], bytes);
		flow->asked_at = bpf_ktime_get_ns();
	}
	return 0;
}

/* Adds a stretch that ends now to the flow's waiting, but for the part that is counted already. */
static __always_inline void count_wait(struct tt_flow *flow, u64 began, u64 now)
{
	u64 last = __sync_lock_test_and_set(&flow->seen_at, now);

	if (began && began < now && last < now)
		__sync_fetch_and_add(&flow->traffic.waiting_ns,
				     now - (began > last ? began : last));
}

/* On a disk whose tags others hold, a flow waits here with nothing in flight. */
SEC("raw_tp/block_getrq")
int BPF_PROG(trimtab_tag, struct bio *bio)
{
	struct tt_flow *flow = flow_of_bio(bio);
	u64 asked_at = flow ? __sync_lock_test_and_set(&flow->asked_at, 0) : 0;
	u64 now = asked_at ? bpf_ktime_get_ns() : 0;

	if (flow && now - asked_at > BLOCKED)
		count_wait(flow, asked_at, now);
	return 0;
}

SEC("raw_tp/block_rq_complete")
int BPF_PROG(trimtab_request, struct request *request)
{
	struct bio *bio = BPF_CORE_READ(request, bio);
	struct tt_flow *flow = bio ? flow_of_bio(bio) : NULL;

	/* With iostats off it has no part, and its start time is an earlier request's. */
	if (flow && BPF_CORE_READ(request, part))
		count_wait(flow, BPF_CORE_READ(request, start_time_ns), bpf_ktime_get_ns());
	return 0;
}

static __always_inline struct tt_flow *flow_of_packet(struct __sk_buff *skb)
{
	/* From the top, where flows usually are. Level 0 is the root, which is no flow's. */
	for (u32 level = 1; level < MAX_DEPTH; level++) {
		u64 cgroup = bpf_skb_ancestor_cgroup_id(skb, level);
		struct tt_flow *flow = cgroup ? find(skb->ifindex, cgroup) : NULL;

		if (flow)
			return flow;
		if (!cgroup)
			break;
	}
	return find(skb->ifindex, 0);
}

/* Whether TCP has more to send than this packet. */
static __always_inline bool has_backlog(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;
	struct tcp_sock *tcp = sk ? bpf_skc_to_tcp_sock(sk) : NULL;

	return tcp && tcp->write_seq - tcp->snd_nxt > skb->len;
}

/* A token bucket, kept as the time at which it stops being empty. Returns 0 for a packet to drop.
 */
static __always_inline u64 departure(struct tt_flow *flow, u64 packets, u64 bytes, u64 now)
{
	u64 ops_rate = flow->ops_per_second, byte_rate = flow->bytes_per_second;
	u64 by_ops = ops_rate ? packets * SECOND / ops_rate : 0;
	u64 by_bytes = byte_rate ? bytes * SECOND / byte_rate : 0;
	u64 next_at = *(volatile u64 *)&flow->next_at;

	if (!ops_rate && !byte_rate)
		return now;
	if (next_at > now + HORIZON)
		return 0;
	/* If this loses a race, another CPU has just done it. */
	if (next_at < now - BUCKET)
		__sync_val_compare_and_swap(&flow->next_at, next_at, now - BUCKET);
	return __sync_fetch_and_add(&flow->next_at, by_ops > by_bytes ? by_ops : by_bytes);
}

/* It stamps each packet with the time at which fq is to send it, and passes it to other programs.
 */
SEC("tcx/egress")
int trimtab_pace(struct __sk_buff *skb)
{
	struct tt_flow *flow = flow_of_packet(skb);
	u64 packets = skb->gso_segs ?: 1, bytes = skb->wire_len, now, due, gap;

	if (!flow)
		return TCX_NEXT;
	now = bpf_ktime_get_ns();
	due = departure(flow, packets, bytes, now);
	if (!due) {
		__sync_fetch_and_add(&flow->traffic.dropped, packets);
		return TCX_DROP;
	}
	/* TCP's own pacing may have asked for later still. */
	if (due > now && (skb->tstamp_type != CLOCK_MONOTONIC_STAMP || skb->tstamp < due))
		bpf_skb_set_tstamp(skb, due, CLOCK_MONOTONIC_STAMP);

	__sync_fetch_and_add(&flow->traffic.ops[1], packets);
	__sync_fetch_and_add(&flow->traffic.bytes[1], bytes);
	gap = now - __sync_lock_test_and_set(&flow->seen_at, now);
	if (due <= now && gap < LONGEST_GAP && has_backlog(skb))
		__sync_fetch_and_add(&flow->traffic.waiting_ns, gap);
	return TCX_NEXT;
}

static long report_flow(struct bpf_map *map, u32 *slot, struct tt_flow *flow, void *nothing)
{
	struct tt_traffic *t = &flow->traffic, *report;

	if (!(t->ops[0] | t->ops[1] | t->waiting_ns | t->dropped))
		return 0;
	report = bpf_ringbuf_reserve(&shape_reports, sizeof(*report), 0);
	if (!report)
		return 1;
	report->slot = *slot;
	report->pad = 0;
	for (u32 way = 0; way < 2; way++) {
		report->ops[way] = __sync_lock_test_and_set(&t->ops[way], 0);
		report->bytes[way] = __sync_lock_test_and_set(&t->bytes[way], 0);
	}
	report->waiting_ns = __sync_lock_test_and_set(&t->waiting_ns, 0);
	report->dropped = __sync_lock_test_and_set(&t->dropped, 0);
	bpf_ringbuf_submit(report, BPF_RB_NO_WAKEUP);
	return 0;
}

/* The host calls this each tick. */
SEC("syscall")
int trimtab_traffic(void *ctx)
{
	bpf_for_each_map_elem(&shape_flows, report_flow, NULL, 0);
	return 0;
}
