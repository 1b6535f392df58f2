/* SPDX-License-Identifier: GPL-2.0-only */
/* The mark that the wake program puts on a wake-up, and the scheduler reads. */
#pragma once

/* The kernel may leave the rest of a wake-up to the task's CPU, which then needs the mark too. */
static __always_inline void pass_mark(const struct tt_wake_cpu *from, void *wake_cpus, u32 cpu)
{
	struct tt_wake_cpu *to = bpf_map_lookup_elem(wake_cpus, &cpu);

	if (!to)
		return;
	to->marked_by = from->marked_by;
	to->slice_ns = from->slice_ns;
	to->budget_ns = from->budget_ns;
	to->period_ns = from->period_ns;
	to->marked = from->marked;
}
