/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * How long the scheduler has held a task for its quota, so that the watcher blames nobody else for
 * that. The host gives both programs the same map.
 */
#pragma once

#include "maps.h"

ARRAY(held_tasks, struct tt_held, TT_HELD_SLOTS, 0);

static __always_inline struct tt_held *held_slot(struct task_struct *p)
{
	u32 slot = p->pid & (TT_HELD_SLOTS - 1);

	return bpf_map_lookup_elem(&held_tasks, &slot);
}

/* Names the task's present wait, by how many turns it has had. */
static __always_inline u64 wait_of(struct task_struct *p)
{
	u64 turns = bpf_core_field_exists(p->sched_info) ? p->sched_info.pcount : 0;

	return turns << 32 | (u32)p->pid;
}

static __always_inline void note_held(struct task_struct *p, u64 ns)
{
	struct tt_held *held = held_slot(p);

	if (!held)
		return;
	held->ns = held->wait == wait_of(p) ? held->ns + ns : ns;
	held->wait = wait_of(p);
}
