/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Being new earns a task nothing. It starts with no credit, and with the debt and the service of
 * its creator or of that one's last child, so a loop that forks its work counts as one task.
 */
#pragma once

static __always_inline void inherit(struct task_struct *p, struct task_state *t,
				    struct task_struct *creator, u64 now)
{
	struct task_state *from = task_of(creator);
	struct legacy *legacy;
	u64 theirs, childs;

	if (!from)
		return;
	legacy = &from->legacy;
	theirs = debt_of(from->vtime, from->clock, from->rate);
	childs = debt_of(legacy->vtime, legacy->clock, legacy->rate);
	t->creator = creator->pid;
	/* A process that a server starts may be anybody's, as under sshd. */
	if (p->tgid == creator->tgid)
		t->port = t->best_port = from->best_port;
	t->vtime = MAX(theirs, childs);
	/* A pause between two children makes up for as much service. */
	t->attained = MAX(from->attained, time_delta(legacy->at + legacy->attained, now));
}

/* For an exiting task that leaves its CPU. */
__noinline int bequeath(struct task_state *t __arg_nonnull, u64 now)
{
	struct task_struct *creator = t->creator ? bpf_task_from_pid(t->creator) : NULL;
	struct task_state *to;

	if (!creator)
		return 0;
	to = task_of(creator);
	if (to && to->group == t->group)
		to->legacy = (struct legacy){
			.vtime = t->vtime + weigh(t->turn, t->rate),
			.attained = MIN(t->attained, LONG_TURN),
			.at = now,
			.clock = t->clock,
			.rate = t->rate,
		};
	bpf_task_release(creator);
	return 0;
}
