/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Who a task is: its names and its user. A plan may choose classes by them, and a policy may ask to
 * hear of them. Each look at the task's terms compares them, so no change can slip past.
 */
#pragma once

static __always_inline void read_identity(struct task_struct *p, struct identity *into)
{
	struct task_struct *task = untrusted(p);
	u64 *name = (u64 *)task->comm, *process = (u64 *)task->group_leader->comm;

	into->name[0] = name[0];
	into->name[1] = name[1];
	into->process[0] = process[0];
	into->process[1] = process[1];
	into->user = task->real_cred->euid.val;
	into->policy = task->policy;
}

static __always_inline bool has_changed(struct task_struct *p, struct task_state *t)
{
	struct task_struct *task = untrusted(p);
	u64 *name = (u64 *)task->comm, *process = (u64 *)task->group_leader->comm;
	struct identity *was = &t->identity;

	return (was->name[0] ^ name[0]) | (was->name[1] ^ name[1]) |
	       (was->process[0] ^ process[0]) | (was->process[1] ^ process[1]) |
	       (was->user ^ task->real_cred->euid.val) | (was->policy ^ task->policy);
}

/*
 * Holds one of the task's names against a pattern with * and ?. The host has turned that into a bit
 * for each place in it, and this keeps the places that the name so far can have reached.
 */
__noinline bool is_named(struct task_state *t __arg_nonnull, struct tt_match *m __arg_nonnull)
{
	u8 *name = (u8 *)(m->subject == TT_BY_THREAD ? t->identity.name : t->identity.process);
	u32 reached = 1, i;

	bpf_for(i, 0, TT_NAME_BYTES - 1) {
		u8 byte = name[BOUNDED(i, TT_NAME_BYTES)];
		/* In UTF-8 this continues the character for which a ? has stood. */
		bool continues = (byte & 0xc0) == 0x80;
		u32 fits = continues ? 0 : m->anys;

		if (!byte || !reached)
			break;
		fits |= m->lows[BOUNDED(byte, 16)] & m->highs[BOUNDED(byte >> 4, 16)];
		reached = (reached & fits) << 1 |
			  (reached & (m->stars | (continues ? m->anys << 1 : 0)));
	}
	return (reached >> (m->last & 15)) & 1;
}

static __always_inline u32 first_class(u32 classes, struct tt_plan *plan)
{
	u32 first = classes & -classes;

	if (!first)
		return plan->default_class;
	return (first & 0xaa ? 1 : 0) | (first & 0xcc ? 2 : 0) | (first & 0xf0 ? 4 : 0);
}

/* Finds the first class of the task's plan whose every condition it meets. */
__noinline int match(struct task_state *t __arg_nonnull)
{
	struct tt_matches *matches = matches_at(t->plan);
	struct tt_plan *plan = plan_at(t->plan);
	u8 *met = t->met;
	u32 i, rest;

	if (!matches || !plan)
		return 0;
	__builtin_memcpy(met, plan->unasked, TT_SUBJECTS);
	met[TT_BY_BEST_PORT] = met[TT_BY_PORT];
	bpf_for(i, 0, plan->nr_matches) {
		struct tt_match *m = &matches->all[BOUNDED(i, TT_MAX_MATCHES)];

		if (m->subject == TT_BY_USER) {
			met[TT_BY_USER] |= m->first == t->identity.user ? m->classes : 0;
		} else if (m->subject == TT_BY_PORT) {
			met[TT_BY_PORT] |=
				t->port - m->first <= m->last - m->first ? m->classes : 0;
			if (t->best_port - m->first <= m->last - m->first)
				met[TT_BY_BEST_PORT] |= m->classes;
		} else if (is_named(t, m)) {
			met[m->subject & 1] |= m->classes;
		}
	}
	rest = met[TT_BY_THREAD] & met[TT_BY_PROCESS] & met[TT_BY_USER] &
	       (met[TT_BY_CGROUP] | t->rule.covers[BOUNDED(plan->rule_bank, 2)]);
	t->matched = first_class(rest & met[TT_BY_PORT], plan);
	if (t->matched < first_class(rest & met[TT_BY_BEST_PORT], plan))
		t->best_port = t->port;
	return 0;
}

/* Tells the policy that knows of the task that it has exited, or has left the enclave. */
static __always_inline void say_farewell(struct task_struct *p, struct task_state *t)
{
	struct tt_plan *plan = plan_at(plan_index(t->known_in));

	if (plan && plan->introduces && plan->epoch == t->known_to) {
		emit(t->known_in, TT_EVENT_EXITED, 0, p->pid, 0);
		wake_engine(t->known_in);
	}
	t->known_to = 0;
}

/* Describes the task to its policy, unless that knows it as it is. */
__noinline int introduce(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	struct tt_plan *plan = plan_at(plan_index(t->enclave));
	struct tt_thread_event *event;

	if (t->known_to && t->known_in != t->enclave)
		say_farewell(p, t);
	if (!plan || !plan->introduces || t->own ||
	    (t->known_to == plan->epoch && t->known_cgroup == t->cgroup && !t->news))
		return 0;
	event = reserve_event(t->enclave, sizeof(*event));
	if (!event)
		return 0;
	event->event =
		(struct tt_event){.kind = TT_EVENT_THREAD, .pid = p->pid, .cgroup = t->cgroup};
	event->process = p->tgid;
	event->user = t->identity.user;
	event->policy = t->identity.policy;
	event->pad = 0;
	__builtin_memcpy(event->name, t->identity.name, TT_NAME_BYTES);
	__builtin_memcpy(event->process_name, t->identity.process, TT_NAME_BYTES);
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
	t->known_to = plan->epoch;
	t->known_in = t->enclave;
	t->known_cgroup = t->cgroup;
	t->news = false;
	return wake_engine(t->enclave);
}

static __always_inline void inspect(struct task_struct *p, struct task_state *t)
{
	if (has_changed(p, t)) {
		read_identity(p, &t->identity);
		t->matched_at = 0;
		t->news = true;
	}
}

/* Has the sweep look for waiting tasks that now belong in another class. */
static __always_inline void regroup(void)
{
	__sync_fetch_and_add(&chores.regroups, 1);
	__sync_fetch_and_add(&chores.shifts, 1);
}

/* A task that renames only itself is running, and its next tick finds that out. */
SEC("tp_btf/task_rename")
int BPF_PROG(trimtab_rename, struct task_struct *p)
{
	if (p != bpf_get_current_task_btf() || (p->pid == p->tgid && p->signal->nr_threads > 1))
		regroup();
	return 0;
}

/* Unless the two cgroups differ for the cpu controller, the kernel tells a scheduler nothing. */
SEC("tp_btf/cgroup_attach_task")
int BPF_PROG(trimtab_attach)
{
	regroup();
	return 0;
}

/* The rest of a wake-up may be left to another CPU, which cannot know who began it. */
SEC("tp_btf/sched_waking")
int BPF_PROG(trimtab_waking, struct task_struct *p)
{
	struct task_state *t = task_of(p);

	if (t)
		t->waker = waker_pid();
	return 0;
}
