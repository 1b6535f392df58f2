/* SPDX-License-Identifier: GPL-2.0-only */
/* Telemetry for the limits subsystem. It changes nothing, and needs no sched_ext. */
#define BPF_NO_KFUNC_PROTOTYPES
#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include "abi.h"
#include "../include/maps.h"
#include "../include/periods.h"
#include "kernel.h"

char _license[] SEC("license") = "GPL";

#define MIB (1ULL << 20)
#define MAX_DEPTH 32
#define BREACH_INTERVAL_NS 100000000ULL
/* A member is still shown its allowance so soon after a start, so the next is in no hurry. */
#define START_INTERVAL_NS 100000000ULL

const volatile u32 page_shift = 12;

struct member_table limits_members SEC(".maps");
struct report_ring limits_reports SEC(".maps");

/* It wakes a thread that makes sure that a start's report is read at once. */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 64 * 1024);
} limits_starts SEC(".maps");

ARRAY(limits_grants, struct tt_grant, TT_MAX_MEMBERS, BPF_F_MMAPABLE);

static __always_inline struct tt_member *member_of(u64 id)
{
	return bpf_map_lookup_elem(&limits_members, &id);
}

/* Loads through this pointer cost a tenth of what BPF_CORE_READ does. */
static __always_inline struct task_group___tt *group_of(struct cfs_bandwidth___tt *pool)
{
	return bpf_core_cast(OUTER(pool, struct task_group___tt, cfs_bandwidth),
			     struct task_group___tt);
}

/* What the CPUs have taken since the last refill. They can also hand back an earlier period's. */
static __always_inline u64 drawn(struct task_group___tt *group)
{
	s64 taken = group->cfs_bandwidth.runtime_snap - group->cfs_bandwidth.runtime;

	return taken > 0 ? taken : 0;
}

/* How far into its period a pool is. A timer that has stopped for idleness keeps its phase. */
static __always_inline u64 elapsed(struct task_group___tt *group)
{
	u64 period = group->cfs_bandwidth.period;

	return (bpf_ktime_get_ns() + period - group->cfs_bandwidth.period_timer._softexpires) %
	       period;
}

SEC("fentry/sched_cfs_period_timer")
int BPF_PROG(trimtab_period, void *timer)
{
	struct task_group___tt *group =
		group_of(OUTER(timer, struct cfs_bandwidth___tt, period_timer));
	struct list_head *waiting = &group->cfs_bandwidth.throttled_cfs_rq;
	u64 id = group->css.cgroup->kn->id, used;
	struct tt_member *m = member_of(id);

	if (!m)
		return 0;
	used = m->carried_ns + drawn(group);
	m->carried_ns = 0;
	report_period(&limits_reports, m, id, used, group->cfs_bandwidth.period,
		      waiting->next != waiting);
	return 0;
}

/* On 7.3 this is also the ordinary way to ask for more, so only an empty pool means throttling. */
SEC("fentry/throttle_cfs_rq")
int BPF_PROG(trimtab_throttle, struct cfs_rq___tt *queue)
{
	struct task_group___tt *group = bpf_core_cast(queue->tg, struct task_group___tt);
	u64 id = group->css.cgroup->kn->id;
	struct tt_member *m = group->cfs_bandwidth.runtime ? NULL : member_of(id);

	if (m)
		report_exhausted(&limits_reports, m, id, m->carried_ns + drawn(group),
				 elapsed(group), group->cfs_bandwidth.quota);
	return 0;
}

/*
 * A write of cpu.max fills the pool anew. That gives away what the period had drawn so far and,
 * when the quota rises, the rise for the part of the period that is over.
 */
SEC("fentry/__refill_cfs_bandwidth_runtime")
int BPF_PROG(trimtab_refill, void *pool)
{
	struct task_group___tt *group = group_of(pool);
	u64 id = group->css.cgroup->kn->id, quota = group->cfs_bandwidth.quota, before, gift;
	struct tt_member *m = member_of(id);

	/* The period's own refill may come by here too, with the quota unchanged. */
	if (!m || m->quota_ns == quota)
		return 0;
	before = m->quota_ns;
	m->quota_ns = quota;
	if (before == TT_UNLIMITED || quota == TT_UNLIMITED)
		return 0;
	gift = drawn(group);
	m->carried_ns += gift;
	if (before && quota > before)
		gift += (quota - before) / 1024 *
			(elapsed(group) * 1024 / group->cfs_bandwidth.period);
	if (gift)
		report(&limits_reports, TT_REPORT_REFILL, id, gift, 0, false);
	return 0;
}

static __always_inline u64 bytes(u64 pages)
{
	return pages >= (~0ULL >> 1 >> page_shift) ? TT_UNLIMITED : pages << page_shift;
}

__noinline int watch_charge(u64 address, u64 high, u64 amount)
{
	struct page_counter___tt *counter = (void *)address;
	u64 id = BPF_CORE_READ(OUTER(counter, struct mem_cgroup___tt, memory), css.cgroup, kn, id);
	struct tt_member *m = member_of(id);
	struct tt_grant *grant;
	u64 usage, step, now;

	/* Swap and huge pages have counters too, for which that id was noise. */
	if (!m || m->counter != address)
		return 0;
	/* While a member is shown its allowance, it has less on the books. */
	grant = bpf_map_lookup_elem(&limits_grants, &m->slot);
	if (grant && grant->memory_bytes && grant->memory_bytes < high)
		high = grant->memory_bytes;
	usage = bytes(BPF_CORE_READ(counter, usage.counter)) + amount;
	step = high > m->reported_bytes + 16 * MIB ? (high - m->reported_bytes) / 4 : 4 * MIB;
	m->charged_bytes += amount;
	if (usage > high) {
		/* At the limit, use stays level while new memory pushes the page cache out. */
		now = bpf_ktime_get_ns();
		if (m->charged_bytes < 16 * MIB && now - m->breached_at < BREACH_INTERVAL_NS)
			return 0;
		m->breached_at = now;
	} else if (usage < m->reported_bytes + step) {
		return 0;
	}
	m->charged_bytes = 0;
	m->reported_bytes = usage;
	report(&limits_reports, usage > high ? TT_REPORT_BREACH : TT_REPORT_GROWTH, id, usage, 0,
	       true);
	return 0;
}

/*
 * A task that passes memory.high sleeps for up to 2 s, and raising the limit does not wake it. So
 * the host must hear of growth before that. This runs once for 64 small pages or one huge page.
 */
SEC("fentry/page_counter_try_charge")
int BPF_PROG(trimtab_charge, void *argument, unsigned long pages)
{
	struct page_counter___tt *counter = untyped(argument);

	for (u32 depth = 0; depth < MAX_DEPTH && counter; depth++) {
		u64 high = bytes(BPF_CORE_READ(counter, high));

		if (high && high != TT_UNLIMITED)
			watch_charge((u64)counter, high, bytes(pages));
		counter = BPF_CORE_READ(counter, parent);
	}
	return 0;
}

/* The id of the member that a cgroup is in, or 0. */
static __always_inline u64 member_above(struct cgroup *cgroup)
{
	for (u32 depth = 0; depth < MAX_DEPTH && cgroup; depth++) {
		u64 id = BPF_CORE_READ(cgroup, kn, id);

		if (member_of(id))
			return id;
		cgroup = BPF_CORE_READ(cgroup, self.parent, cgroup);
	}
	return 0;
}

SEC("tp_btf/mark_victim")
int BPF_PROG(trimtab_victim, struct task_struct *task)
{
	u64 id = member_above(BPF_CORE_READ(task, cgroups, dfl_cgrp));

	if (id)
		report(&limits_reports, TT_REPORT_KILL, id, 0, 0, true);
	return 0;
}

static __always_inline int report_start(struct task_struct *task)
{
	u64 id = member_above(BPF_CORE_READ(task, cgroups, dfl_cgrp)), now = bpf_ktime_get_ns();
	struct tt_member *m = member_of(id);
	bool urgent;

	if (!m)
		return 0;
	urgent = now - m->started_at > START_INTERVAL_NS;
	report(&limits_reports, TT_REPORT_START, id, task->tgid, 0, urgent);
	if (urgent)
		bpf_ringbuf_output(&limits_starts, &id, sizeof(id), BPF_RB_FORCE_WAKEUP);
	m->started_at = now;
	return 0;
}

/* This comes before the new program is mapped, which gives the host a head start on it. */
SEC("tp_btf/sched_prepare_exec")
int BPF_PROG(trimtab_exec, struct task_struct *task)
{
	return report_start(task);
}

SEC("tp_btf/cgroup_attach_task")
int BPF_PROG(trimtab_arrival, struct cgroup *cgroup, const char *path, struct task_struct *task)
{
	return report_start(task);
}

static long sample(u32 index, u32 *first)
{
	u32 slot = *first + index;
	struct tt_grant *grant = bpf_map_lookup_elem(&limits_grants, &slot);
	struct tt_files files = {TT_ABSENT, TT_ABSENT, TT_ABSENT, TT_ABSENT};
	struct tt_member *m = grant ? member_of(grant->id) : NULL;
	struct cgroup *cgroup = m ? bpf_cgroup_from_id(grant->id) : NULL;
	struct task_group___tt *group;
	struct mem_cgroup___tt *memcg;
	u64 usage;

	if (!cgroup)
		return 0;
	group = CSS_IN(cgroup, cpu_cgrp_id___tt);
	memcg = CSS_IN(cgroup, memory_cgrp_id___tt);
	bpf_cgroup_release(cgroup);
	if (group) {
		group = bpf_core_cast(group, struct task_group___tt);
		files.quota_ns = group->cfs_bandwidth.quota;
		files.period_ns = group->cfs_bandwidth.period;
	}
	if (memcg) {
		m->counter = (u64)&memcg->memory;
		m->slot = slot;
		memcg = bpf_core_cast(memcg, struct mem_cgroup___tt);
		files.memory_high = bytes(memcg->memory.high);
		files.memory_max = bytes(memcg->memory.max);
		usage = bytes(memcg->memory.usage.counter);
		if ((usage > m->reported_bytes + 2 * MIB || usage + 2 * MIB < m->reported_bytes) &&
		    report(&limits_reports, TT_REPORT_USAGE, grant->id, usage, 0, false))
			m->reported_bytes = usage;
	}
	if (files.quota_ns != grant->files.quota_ns || files.period_ns != grant->files.period_ns ||
	    files.memory_high != grant->files.memory_high ||
	    files.memory_max != grant->files.memory_max)
		report(&limits_reports, TT_REPORT_FILES, grant->id, 0, 0, false);
	return 0;
}

/* Looks at members for a small part of what reading their files costs, and reports changes. */
SEC("syscall")
int trimtab_sample(struct tt_sample_args *args)
{
	u32 first = args->first;

	bpf_loop(args->count, sample, &first, 0);
	return reports_dropped & 0x7fffffff;
}
