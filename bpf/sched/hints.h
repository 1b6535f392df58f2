/* SPDX-License-Identifier: GPL-2.0-only */
/* Classes that threads claim for themselves, in a page that their process shares with BPF. */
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

/* The class that a thread claims, plus one, or 0. The page is the application's: trust nothing. */
__noinline u32 read_hint(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	u32 process = p->tgid, zero = 0, i;
	void *map = bpf_map_lookup_elem(&sched_hints, &process);
	struct tt_hint_page *page = map ? bpf_map_lookup_elem(map, &zero) : NULL;
	struct tt_hint *hint;

	if (!page)
		return 0;
	if (!t->inner_tid) {
		struct pid *pid = BPF_CORE_READ(p, thread_pid);
		struct upid *inner = (void *)pid + bpf_core_field_offset(struct pid, numbers) +
				     BPF_CORE_READ(pid, level) * bpf_core_type_size(struct upid);

		t->inner_tid = BPF_CORE_READ(inner, nr);
	}
	hint = &page->slots[BOUNDED(t->hint_slot, TT_HINT_SLOTS)];
	if (hint->tid == t->inner_tid)
		return hint->class;
	bpf_for(i, 0, TT_HINT_PROBES) {
		hint = &page->slots[BOUNDED(t->inner_tid + i, TT_HINT_SLOTS)];
		if (hint->tid == t->inner_tid) {
			t->hint_slot = t->inner_tid + i;
			return hint->class;
		}
	}
	return 0;
}
