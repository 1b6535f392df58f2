/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Reports on a member's CPU periods. Whichever scheduler enforces its quota makes them, so the
 * limits program and the sched_ext program both include this.
 */
#pragma once

/* Reports that can wait wake the host this often at most. */
#define REPORT_BATCH_NS 10000000ULL
#define QUIET_USE_NS 500000
#define QUIET_SPAN_NS 5000000000ULL
#define LEAST_PACED_NS 500000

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

static __always_inline bool send_report(void *ring, struct tt_report *report, bool urgent)
{
	u64 now = bpf_ktime_get_ns(), flags = BPF_RB_NO_WAKEUP;

	if (urgent || now - reports_woke_at > REPORT_BATCH_NS) {
		reports_woke_at = now;
		flags = BPF_RB_FORCE_WAKEUP;
	}
	if (!bpf_ringbuf_output(ring, report, sizeof(*report), flags))
		return true;
	__sync_fetch_and_add(&reports_dropped, 1);
	return false;
}

static __always_inline bool report(void *ring, enum tt_report_kind kind, u64 id, u64 amount,
				   u64 span_ns, bool urgent)
{
	struct tt_report report = {.kind = kind, .id = id, .amount = amount, .span_ns = span_ns};

	return send_report(ring, &report, urgent);
}

/* Periods that use under half of the least quota can change no limit, so several are reported as
 * one. */
static __always_inline void report_period(void *ring, struct tt_member *m, u64 id, u64 used_ns,
					  u64 period_ns, bool throttled)
{
	struct tt_report report = {TT_REPORT_THROTTLED_PERIOD, m->pace, id, used_ns, period_ns};

	if (!throttled) {
		m->exhausted_quota_ns = report.pace = 0;
		report.kind = TT_REPORT_PERIOD;
	}
	if (!throttled && used_ns < QUIET_USE_NS) {
		m->quiet_ns += used_ns;
		m->quiet_span_ns += period_ns;
		if (!used_ns || m->quiet_span_ns < QUIET_SPAN_NS)
			return;
		report.amount = m->quiet_ns;
		report.span_ns = m->quiet_span_ns;
	}
	m->quiet_ns = m->quiet_span_ns = 0;
	send_report(ring, &report, false);
}

/* Once for each quota, so that members which can have no more do not keep waking the host. */
static __always_inline void report_exhausted(void *ring, struct tt_member *m, u64 id, u64 used_ns,
					     u64 elapsed_ns, u64 quota_ns)
{
	u64 pace = used_ns * 1000 / (elapsed_ns / 1000 + 1);

	/* Early in a period, what the CPUs have drawn says little of what they have used. */
	if (elapsed_ns >= LEAST_PACED_NS)
		m->pace = pace >> 32 ? ~0U : pace;
	if (__sync_lock_test_and_set(&m->exhausted_quota_ns, quota_ns) != quota_ns)
		report(ring, TT_REPORT_EXHAUSTED, id, used_ns, elapsed_ns, true);
}
