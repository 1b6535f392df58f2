/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Records when each task runs, sleeps and wakes another, for `trimtab predict`. It goes by the
 * kernel's own tracepoints, so it works under any scheduler.
 */
#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include "abi.h"
#include "../include/context.h"
#include "../include/requests.h"

#define PF_KTHREAD 0x200000
#define TASK_DEAD 0x80
#define NICE_0_PRIO 120
#define TIMER_ABSTIME 1
#define DIGESTS 65536

char _license[] SEC("license") = "GPL";

const volatile u32 nr_cpus = 1;
const volatile u32 nr_online = 1;

/* The host sets this. A full ring clears it, since what followed a gap would mislead. */
bool recording;
/* By pid, what was last said of a task. Two that collide are only described more often. */
u64 digests[DIGESTS];

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, TT_TASK_RING_BYTES);
} tasks_records SEC(".maps");

static __always_inline void *reserve(const u64 size)
{
	void *record = recording ? bpf_ringbuf_reserve(&tasks_records, size, 0) : NULL;

	if (!record && recording)
		recording = false;
	return record;
}

static __always_inline void note(enum tt_happening kind, u32 pid, u32 other)
{
	struct tt_happened *record = reserve(sizeof(*record));

	if (!record)
		return;
	*record = (struct tt_happened){bpf_ktime_get_ns(), kind, pid, other};
	bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
}

static __always_inline u64 digest_of(struct task_struct *p)
{
	u64 *name = (u64 *)p->comm, digest = p->pid;
	u64 parts[] = {name[0], name[1], (u64)p->cgroups->dfl_cgrp->kn->id << 32 | p->policy,
		       (u64)p->static_prio << 32 | p->nr_cpus_allowed};

	for (u32 i = 0; i < sizeof(parts) / sizeof(*parts); i++)
		digest = (digest ^ digest >> 29 ^ parts[i]) * 0x9e3779b97f4a7c15ULL;
	return digest | 1;
}

static __always_inline void describe(struct task_struct *task)
{
	struct task_struct *p = bpf_core_cast(task, struct task_struct);
	u64 digest = digest_of(p), *known = &digests[p->pid & (DIGESTS - 1)];
	struct tt_described *it = p->pid && *known != digest ? reserve(sizeof(*it)) : NULL;
	u32 bytes = (nr_cpus + 63) / 64 * 8;

	if (!it)
		return;
	*known = digest;
	it->head = (struct tt_happened){bpf_ktime_get_ns(), TT_DESCRIBED, p->pid};
	it->cgroup = p->cgroups->dfl_cgrp->kn->id;
	it->process = p->tgid;
	it->user = p->real_cred->euid.val;
	it->policy = p->policy;
	it->nice = p->static_prio - NICE_0_PRIO;
	it->kernel = !!(p->flags & PF_KTHREAD);
	it->confined = p->nr_cpus_allowed < nr_online;
	bpf_probe_read_kernel(it->name, sizeof(it->name), p->comm);
	bpf_probe_read_kernel(it->process_name, sizeof(it->name), p->group_leader->comm);
	__builtin_memset(it->cpus, 0, sizeof(it->cpus));
	bpf_probe_read_kernel(it->cpus, bytes < sizeof(it->cpus) ? bytes : sizeof(it->cpus),
			      &p->cpus_mask);
	bpf_ringbuf_submit(it, BPF_RB_NO_WAKEUP);
}

static __always_inline enum tt_happening why_it_leaves(struct task_struct *p, u32 state)
{
	struct pt_regs *regs = registers_of(p);

	if (state & TASK_DEAD)
		return TT_EXITS;
	if (p->mm && CALL_NUMBER(regs) == CALL_CLOCK_NANOSLEEP && (CALL_ARG1(regs) & TIMER_ABSTIME))
		return TT_SLEEPS_TO_TIME;
	return TT_SLEEPS;
}

SEC("tp_btf/sched_switch")
int BPF_PROG(trimtab_switch, bool preempted, struct task_struct *prev, struct task_struct *next,
	     u32 state)
{
	enum tt_happening kind = TT_PREEMPTED;

	if (!preempted && state)
		kind = why_it_leaves(bpf_get_current_task_btf(), state);
	/* A task that exits has left its cgroup and its credentials. */
	if (kind != TT_EXITS)
		describe(prev);
	else
		digests[prev->pid & (DIGESTS - 1)] = 0;
	describe(next);
	note(kind, prev->pid, next->pid);
	return 0;
}

SEC("tp_btf/sched_waking")
int BPF_PROG(trimtab_woken, struct task_struct *p)
{
	struct task_struct *current = bpf_get_current_task_btf();
	bool data = (preemption_count() & (SOFTIRQ_BIT | HARDIRQ_BITS)) == SOFTIRQ_BIT &&
		    !BPF_CORE_READ_BITFIELD_PROBED(p, in_iowait) && p->mm;
	u32 waker = waker_pid();

	if (waker) {
		data = current->mm && is_sending(CALL_NUMBER(registers_of(current)));
		describe(current);
	}
	describe(p);
	note(data ? TT_WOKEN_BY_DATA : TT_WOKEN, p->pid, waker);
	return 0;
}

SEC("tp_btf/sched_wakeup_new")
int BPF_PROG(trimtab_forked, struct task_struct *p)
{
	describe(bpf_get_current_task_btf());
	describe(p);
	note(TT_FORKED, p->pid, bpf_get_current_task_btf()->pid);
	return 0;
}

SEC("tp_btf/sock_recv_length")
int BPF_PROG(trimtab_taken, struct sock *sk, int length, int flags)
{
	u32 port = port_of_request(sk, length, flags);

	if (port)
		note(TT_TAKES_REQUEST, bpf_get_current_task_btf()->pid, port);
	return 0;
}

/* A task that has a CPU to itself may never pass a tracepoint. */
SEC("iter/task")
int trimtab_present(struct bpf_iter__task *ctx)
{
	struct task_struct *p = ctx->task;

	if (p && !p->__state) {
		describe(p);
		note(BPF_CORE_READ_BITFIELD_PROBED(p, on_cpu) ? TT_WAS_RUNNING : TT_WAS_WAITING,
		     p->pid, 0);
	}
	return 0;
}
