/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Reports on a member's CPU periods. Whichever scheduler enforces its quota makes them, so the
 * limits program and the sched_ext program both include this.
 */
#pragma once

/* Reports that can wait wake the host this often at most. */
#define REPORT_BATCH_NS 10000000ULL

struct member_table {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, TT_MAX_MEMBERS);
	/* By size, since an inner map's value type is left out of the object's BTF. */
	__uint(key_size, sizeof(u64));
	__uint(value_size, sizeof(struct tt_member));
};

struct report_ring {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, TT_REPORT_RING_BYTES);
};

u64 reports_woke_at;
u64 reports_dropped;

static __always_inline bool report(void *ring, enum tt_report_kind kind, u64 id, u64 amount,
				   u64 span_ns, bool urgent)
{
	struct tt_report report = {.kind = kind, .id = id, .amount = amount, .span_ns = span_ns};
	u64 now = bpf_ktime_get_ns(), flags = BPF_RB_NO_WAKEUP;

	if (urgent || now - reports_woke_at > REPORT_BATCH_NS) {
		reports_woke_at = now;
		flags = BPF_RB_FORCE_WAKEUP;
	}
	if (!bpf_ringbuf_output(ring, &report, sizeof(report), flags))
		return true;
	__sync_fetch_and_add(&reports_dropped, 1);
	return false;
}

static __always_inline void report_period(void *ring, struct tt_member *m, u64 id, u64 used_ns,
					  u64 period_ns, bool throttled)
{
	if (!throttled)
		m->exhausted_quota_ns = 0;
	if (used_ns || throttled)
		report(ring, throttled ? TT_REPORT_THROTTLED_PERIOD : TT_REPORT_PERIOD, id, used_ns,
		       period_ns, false);
}

/* Once for each quota, so that members which can have no more do not keep waking the host. */
static __always_inline void report_exhausted(void *ring, struct tt_member *m, u64 id, u64 used_ns,
					     u64 elapsed_ns, u64 quota_ns)
{
	if (__sync_lock_test_and_set(&m->exhausted_quota_ns, quota_ns) != quota_ns)
		report(ring, TT_REPORT_EXHAUSTED, id, used_ns, elapsed_ns, true);
}
