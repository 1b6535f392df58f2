/* SPDX-License-Identifier: GPL-2.0-only */
/* Counts and times each flow's requests on a disk. */
#pragma once

#define REQ_OP_MASK 0xff
#define MINOR_BITS 20
/* A bio that takes this long to get a request has slept for one. */
#define BLOCKED (MSEC / 10)

static __always_inline u32 slot_of_bio(u64 address, u32 way, u64 bytes)
{
	struct bio *bio = (void *)address;
	struct gendisk *disk = bpf_core_cast(bio, struct bio)->bi_bdev->bd_disk;
	u64 place = TT_DISK_KEY | (u64)disk->major << MINOR_BITS | disk->first_minor;

	if (!slot_at(place, 0))
		return NO_SLOT;
	return classify(place, (u64)BPF_CORE_READ(bio, bi_blkg, blkcg, css.cgroup), way, bytes);
}

/* This comes after io.max has let the bio through, on any kind of disk. */
SEC("raw_tp/block_bio_queue")
int BPF_PROG(trimtab_bio, u64 address)
{
	struct bio *bio = bpf_core_cast((void *)address, struct bio);
	u32 op = bio->bi_opf & REQ_OP_MASK, bytes = bio->bi_iter.bi_size;
	struct tt_flow *flow =
		op <= REQ_OP_WRITE && bytes ? flow_at(slot_of_bio(address, op, bytes)) : NULL;

	if (flow) {
		__sync_fetch_and_add(&flow->traffic.ops[op & 1], 1);
		__sync_fetch_and_add(&flow->traffic.bytes[op & 1], bytes);
		flow->asked_at = bpf_ktime_get_ns();
		*trail_of(address) = (struct trail){address, flow->asked_at};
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
int BPF_PROG(trimtab_tag, u64 bio)
{
	struct tt_flow *flow = flow_at(slot_of_bio(bio, 0, 0));
	u64 asked_at = flow ? __sync_lock_test_and_set(&flow->asked_at, 0) : 0;
	u64 now = asked_at ? bpf_ktime_get_ns() : 0;

	if (flow && now - asked_at > BLOCKED)
		count_wait(flow, asked_at, now);
	return 0;
}

SEC("raw_tp/block_rq_complete")
int BPF_PROG(trimtab_request, struct request *request)
{
	u64 bio = (u64)BPF_CORE_READ(request, bio), now, began;
	u32 slot = bio ? slot_of_bio(bio, 0, 0) : NO_SLOT;
	struct tt_flow *flow = flow_at(slot);
	struct trail *trail = trail_of(bio);

	if (!flow)
		return 0;
	now = bpf_ktime_get_ns();
	/* With iostats off it has no part, and its start time is an earlier request's. */
	began = BPF_CORE_READ(request, part) ? BPF_CORE_READ(request, start_time_ns) : 0;
	if (began)
		count_wait(flow, began, now);
	if (trail->address == bio) {
		began = trail->value;
		trail->address = 0;
	}
	if (began && began <= now)
		note_latency(slot, now - began);
	return 0;
}
