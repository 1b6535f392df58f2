/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Where a task that is out of quota may be held. In the kernel it may have a lock that others need,
 * so there it goes on, in the short slices of slices.h, until one of them ends in user mode.
 */
#pragma once

/* A task that runs this long past its quota is hard to catch, and its slices' ends are aimed. */
#define ELUSIVE MSEC
/* One that runs this long, and never leaves the kernel, is held where it is. */
#define MAX_OVERRUN (100 * MSEC)
/* An aimed alarm is set this far ahead. Its interrupt may take up to the spread to come. */
#define AIM_LEAD (3 * USEC)
#define AIM_SPREAD (2 * USEC)

/* The slot whose quota holds the task, or 0. */
static __always_inline u32 holder_of(struct task_struct *p, struct task_state *t)
{
	struct tt_settings *settings = settings_at(0);
	s32 left = allowance_of(p, t);

	t->overdrawn = left < 0;
	if (!t->overdrawn) {
		t->overrun = 0;
		return 0;
	}
	if (t->holdable || t->overrun > MAX_OVERRUN)
		return -left;
	if (t->overrun > ELUSIVE && settings && !settings->has_overruns) {
		STORE(settings->has_overruns, 1);
		notify_host();
	}
	return 0;
}

/*
 * A runnable task calls the scheduler itself only on its way to user mode, or to yield. Anywhere
 * else it is preempted. The host attaches this once a cgroup has a quota.
 */
SEC("tp_btf/sched_entry_tp")
int BPF_PROG(trimtab_entry, bool preempted)
{
	cpu_at(bpf_get_smp_processor_id())->in_kernel = preempted;
	return 0;
}

/* The same moment, on a kernel that has no such tracepoint. */
SEC("fentry/rcu_note_context_switch")
int BPF_PROG(trimtab_note, bool preempted)
{
	cpu_at(bpf_get_smp_processor_id())->in_kernel = preempted;
	return 0;
}

/*
 * A task that goes from one long system call to the next is in user mode for a thousandth of the
 * time. It cannot be held here, inside an RCU section, and BPF cannot ask for a switch that waits
 * for user mode. So the call returns just as an alarm is due. The host attaches this once it is
 * needed.
 */
SEC("tp_btf/sys_exit")
int BPF_PROG(trimtab_return)
{
	u32 cpu = bpf_get_smp_processor_id();
	struct cpu_state *c = cpu_at(cpu);
	u64 now, until;

	if (likely(!c->elusive || !c->pid))
		return 0;
	now = scx_bpf_now();
	set_alarm(cpu, now + AIM_LEAD, now);
	until = now + AIM_LEAD - AIM_SPREAD / 4 + bpf_get_prandom_u32() % (u32)AIM_SPREAD;
	bpf_repeat(512) {
		if (!time_before(scx_bpf_now(), until))
			break;
	}
	return 0;
}
