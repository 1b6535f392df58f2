/* SPDX-License-Identifier: GPL-2.0-only */
/* The flight recorder: each CPU's latest switches and wake-ups, which write over the oldest. */
#pragma once

struct moment_rings {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE | BPF_F_INNER_MAP);
	__uint(max_entries, 1);
	__uint(key_size, sizeof(u32));
	__uint(value_size, sizeof(struct tt_moment));
};

/* The host puts the rings here while the recorder is on. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, u32);
	__array(values, struct moment_rings);
} watch_rings SEC(".maps");

/* The length of a CPU's ring, or 0 while the recorder is off or being read. */
u32 ring_length;

static __always_inline struct tt_moment *next_moment(struct cpu_watch *c, enum tt_moment_kind kind)
{
	u32 zero = 0, length = ring_length, index;
	void *rings = bpf_map_lookup_elem(&watch_rings, &zero);
	struct tt_moment *moment;

	c->moment = c->moment + 1 < length ? c->moment + 1 : 0;
	index = bpf_get_smp_processor_id() * length + c->moment;
	moment = rings && length ? bpf_map_lookup_elem(rings, &index) : NULL;
	if (moment) {
		moment->at = bpf_ktime_get_ns();
		moment->kind = kind;
	}
	return moment;
}

static __always_inline void record(struct cpu_watch *c, enum tt_moment_kind kind,
				   struct task_struct *p, u32 other, u32 state)
{
	struct tt_moment *moment = next_moment(c, kind);
	u64 *name = (u64 *)p->comm;

	if (!moment)
		return;
	moment->priority = p->prio;
	moment->state = state;
	moment->pid = p->pid;
	moment->process = p->tgid;
	moment->other = other;
	moment->name[0] = name[0];
	moment->name[1] = name[1];
}

static __always_inline void record_throttling(struct cpu_watch *c, u64 cgroup, u64 ago, u64 length)
{
	struct tt_moment *moment = next_moment(c, TT_MOMENT_THROTTLED);

	if (!moment)
		return;
	moment->at -= ago;
	moment->name[0] = cgroup;
	moment->name[1] = length;
}
