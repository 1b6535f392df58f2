/* SPDX-License-Identifier: GPL-2.0-only */
/* Classes and deadlines that threads claim, in a page that their process shares with BPF. */
#pragma once

struct hint_page {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(u32));
	__uint(value_size, sizeof(struct tt_hint_page));
};

/* By process id. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(max_entries, TT_MAX_HINT_PAGES);
	__type(key, u32);
	__array(values, struct hint_page);
} sched_hints SEC(".maps");

/* The furthest that a deadline counts as ahead or behind. */
#define MAX_DEADLINE (10 * SECOND)

static __always_inline void learn_namespaces(struct task_struct *p, struct task_state *t)
{
	struct nsproxy *namespaces = BPF_CORE_READ(p, nsproxy);
	struct pid *pid = BPF_CORE_READ(p, thread_pid);
	struct upid *inner = (void *)pid + bpf_core_field_offset(struct pid, numbers) +
			     BPF_CORE_READ(pid, level) * bpf_core_type_size(struct upid);

	t->inner_tid = BPF_CORE_READ(inner, nr);
	if (bpf_core_type_exists(struct time_namespace)) {
		struct time_namespace *time = BPF_CORE_READ(namespaces, time_ns);

		t->clock_offset = BPF_CORE_READ(time, offsets.monotonic.tv_sec) * SECOND +
				  BPF_CORE_READ(time, offsets.monotonic.tv_nsec);
	}
}

static __always_inline u64 hint_at(struct tt_hint_page *page, u32 slot, bool deadline)
{
	if (deadline)
		return page->deadlines[BOUNDED(slot, TT_HINT_SLOTS)];
	return page->slots[BOUNDED(slot, TT_HINT_SLOTS)].class;
}

/*
 * The deadline that a thread claims, or its class plus one; 0 for no claim. The page is the
 * application's: trust nothing.
 */
__noinline u64 read_hint(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			 bool deadline)
{
	u32 process = p->tgid, zero = 0, i;
	void *map = bpf_map_lookup_elem(&sched_hints, &process);
	struct tt_hint_page *page = map ? bpf_map_lookup_elem(map, &zero) : NULL;

	if (!page)
		return 0;
	if (!t->inner_tid)
		learn_namespaces(p, t);
	if (page->slots[BOUNDED(t->hint_slot, TT_HINT_SLOTS)].tid == t->inner_tid)
		return hint_at(page, t->hint_slot, deadline);
	bpf_for(i, 0, TT_HINT_PROBES) {
		if (page->slots[BOUNDED(t->inner_tid + i, TT_HINT_SLOTS)].tid == t->inner_tid) {
			t->hint_slot = t->inner_tid + i;
			return hint_at(page, t->hint_slot, deadline);
		}
	}
	return 0;
}

/* When a task of a class that is ordered by deadline is due. */
__noinline u64 due_time(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			u64 now)
{
	struct tt_plan *plan = plan_at(t->plan);
	u64 claim = read_hint(p, t, true);
	s64 left;

	t->dated = claim;
	if (!claim)
		return now + (plan ? class_of(plan, t->class)->deadline_ns : 0);
	left = claim - t->clock_offset - bpf_ktime_get_ns();
	return now + MIN(MAX(left, -(s64)MAX_DEADLINE), (s64)MAX_DEADLINE);
}
