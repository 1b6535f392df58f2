/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Finds the wake-ups that completions make, times them, and marks them for the scheduler.
 *
 * A hook on each source notes what its CPU is in the middle of, and sched_waking reads the note.
 * The hooks in a module are loaded once it is there, with the first load's maps.
 */
#define BPF_NO_KFUNC_PROTOTYPES
#include "vmlinux.h"
#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include "abi.h"
#include "../include/marks.h"
#include "../include/waits.h"
#include "queues.h"

char _license[] SEC("license") = "GPL";

#define PF_WQ_WORKER 0x20
#define FUTEX_WAKE_BITSET 10
#define FUTEX_COMMAND 0x7f
#define MAX_DEPTH 32
#define NR_PENDING 4096

struct rdma_restrack_entry___tt {
	u32 id;
} __attribute__((preserve_access_index));

struct ib_device___tt {
	char name[64];
	u32 index;
} __attribute__((preserve_access_index));

struct ib_cq___tt {
	struct ib_device___tt *device;
	struct rdma_restrack_entry___tt res;
} __attribute__((preserve_access_index));

/* Threads that have been woken and have yet to run, by pid. A collision loses one sample. */
struct pending {
	u32 pid;
	u32 cpu;
	u64 queue; /* 0 for a worker of soft-RoCE's, which is not timed */
	u64 at;
} pending[NR_PENDING];

static __always_inline struct pending *pending_of(u32 pid)
{
	pid &= NR_PENDING - 1;
	barrier_var(pid);
	return &pending[pid & (NR_PENDING - 1)];
}

/* Not where ib_core has no BTF. */
static __always_inline bool knows_queues(struct ib_cq___tt *cq)
{
	return bpf_core_field_exists(cq->res.id) &&
	       bpf_core_field_exists(struct ib_device___tt, index);
}

/* The number is the one that `rdma resource show cq` gives, or else a hash of the address. */
static __always_inline u64 id_of(enum tt_source source, struct ib_cq___tt *cq)
{
	if (!knows_queues(cq))
		return queue_id(source, 0, (u64)cq * 0x9e3779b97f4a7c15 >> 44);
	return queue_id(source, BPF_CORE_READ(cq, device, index), BPF_CORE_READ(cq, res.id));
}

static __always_inline struct tt_activity *begin(enum tt_source source, struct ib_cq___tt *cq)
{
	struct tt_wake_cpu *c = this_cpu();

	if (!c)
		return NULL;
	c->source = source;
	c->queue = id_of(source, cq);
	return complete(c, c->queue, knows_queues(cq) ? BPF_CORE_READ(cq, device)->name : NULL);
}

static __always_inline int set_source(enum tt_source source)
{
	struct tt_wake_cpu *c = this_cpu();

	if (c)
		c->source = source;
	return 0;
}

/* A driver may complete in a tasklet after its interrupt. A worker has no interrupt to move. */
static __always_inline u32 carrying_irq(struct tt_wake_cpu *c)
{
	return c->in_irq || !(bpf_get_current_task_btf()->flags & PF_WQ_WORKER) ? c->last_irq : 0;
}

/* The arguments are read as numbers, since the module's types are not in vmlinux.h. */
static __always_inline void *first_argument(u64 *ctx)
{
	void *argument = NULL;

	bpf_probe_read_kernel(&argument, sizeof(argument), ctx);
	return argument;
}

/* The cq_* tracepoints never fire for an application's queues. */
SEC("fentry/ib_uverbs_comp_handler")
int trimtab_user(u64 *ctx)
{
	begin(TT_SOURCE_USER, first_argument(ctx));
	return 0;
}

SEC("fexit/ib_uverbs_comp_handler")
int trimtab_user_end(void *ctx)
{
	return set_source(TT_SOURCE_NONE);
}

/* UCX makes its queues through DEVX, whose completions pass ib_uverbs by. */
SEC("fentry/devx_cq_comp")
int trimtab_devx(u64 *ctx)
{
	struct tt_wake_cpu *c = this_cpu();

	if (c) {
		c->source = TT_SOURCE_USER;
		c->queue = queue_id(TT_SOURCE_USER, 0,
				    (u64)first_argument(ctx) * 0x9e3779b97f4a7c15 >> 44);
		complete(c, c->queue, NULL);
	}
	return 0;
}

SEC("fexit/devx_cq_comp")
int trimtab_devx_end(void *ctx)
{
	return set_source(TT_SOURCE_NONE);
}

SEC("fentry/rxe_sched_task")
int trimtab_rxe(void *ctx)
{
	return set_source(TT_SOURCE_PROVIDER);
}

SEC("fexit/rxe_sched_task")
int trimtab_rxe_end(void *ctx)
{
	return set_source(TT_SOURCE_NONE);
}

/* The same four, for modules with no BTF. */
SEC("kprobe/ib_uverbs_comp_handler")
int BPF_KPROBE(trimtab_kuser, struct ib_cq___tt *cq)
{
	begin(TT_SOURCE_USER, cq);
	return 0;
}

SEC("kretprobe/ib_uverbs_comp_handler")
int trimtab_kuser_end(void *ctx)
{
	return set_source(TT_SOURCE_NONE);
}

SEC("kprobe/rxe_sched_task")
int trimtab_krxe(void *ctx)
{
	return set_source(TT_SOURCE_PROVIDER);
}

SEC("kretprobe/rxe_sched_task")
int trimtab_krxe_end(void *ctx)
{
	return set_source(TT_SOURCE_NONE);
}

/* The note lasts until a worker is woken, the queue is polled or the CPU switches tasks. */
SEC("raw_tp/cq_schedule")
int BPF_PROG(trimtab_cq_due, struct ib_cq___tt *cq)
{
	struct tt_activity *a = begin(TT_SOURCE_KERNEL, cq);
	struct tt_wake_cpu *c = this_cpu();

	if (a && c && !a->scheduled_at) {
		a->scheduled_at = bpf_ktime_get_ns();
		a->scheduled_on = bpf_get_smp_processor_id();
		vote(&a->irq, carrying_irq(c));
	}
	return 0;
}

SEC("raw_tp/cq_process")
int BPF_PROG(trimtab_cq_run, struct ib_cq___tt *cq)
{
	u64 id = id_of(TT_SOURCE_KERNEL, cq), since;
	struct tt_activity *a = bpf_map_lookup_elem(&wake_queues, &id);
	struct tt_wake_cpu *c = this_cpu();

	if (!a || !c)
		return 0;
	c->source = TT_SOURCE_NONE;
	since = __sync_lock_test_and_set(&a->scheduled_at, 0);
	if (since)
		count_wakeup(c, a, a->scheduled_on, since);
	return 0;
}

SEC("tp_btf/irq_handler_entry")
int BPF_PROG(trimtab_irq, int irq)
{
	struct tt_wake_cpu *c = this_cpu();

	if (c) {
		c->last_irq = irq + 1;
		c->in_irq = true;
	}
	return 0;
}

/* Moving such an interrupt would bring the work of receiving packets along. */
SEC("fentry/napi_schedule_prep")
int trimtab_napi(void *ctx)
{
	struct tt_wake_cpu *c = this_cpu();
	u32 irq = c && c->in_irq ? c->last_irq - 1 : 0, polled = true;

	if (irq && !bpf_map_lookup_elem(&wake_polled, &irq))
		bpf_map_update_elem(&wake_polled, &irq, &polled, BPF_ANY);
	return 0;
}

SEC("tp_btf/irq_handler_exit")
int trimtab_irq_end(void *ctx)
{
	struct tt_wake_cpu *c = this_cpu();

	if (c)
		c->in_irq = false;
	return 0;
}

/* By the registers of the system call, so that no other futex call pays for a hook. */
static __always_inline bool is_handing_off(void)
{
	struct pt_regs *regs = (void *)bpf_task_pt_regs(bpf_get_current_task_btf());

	return (u32)PT_REGS_PARM6_SYSCALL(regs) == TT_HANDOFF_BITSET &&
	       (PT_REGS_PARM2_SYSCALL(regs) & FUTEX_COMMAND) == FUTEX_WAKE_BITSET;
}

static __always_inline enum tt_source source_of(struct tt_wake_cpu *c, struct task_struct *p)
{
	u32 irq = c->last_irq - 1;
	struct tt_steering *steering;

	if (c->source == TT_SOURCE_USER || (c->source && (p->flags & PF_WQ_WORKER)))
		return c->source;
	if (!c->in_irq)
		return is_handing_off() ? TT_SOURCE_HANDOFF : TT_SOURCE_NONE;
	steering = bpf_map_lookup_elem(&wake_irqs, &irq);
	return steering && steering->named ? TT_SOURCE_IRQ : TT_SOURCE_NONE;
}

/* Through a cast, since plain loads cost a tenth of what BPF_CORE_READ does. */
static __always_inline struct cgroup *cgroup_of(struct task_struct *p)
{
	return bpf_core_cast(p, struct task_struct)->cgroups->dfl_cgrp;
}

/* What the rules for a task's cgroup and its ancestors allow between them. */
static __always_inline u32 rules_for(struct task_struct *p)
{
	struct cgroup *cgroup = cgroup_of(p);
	u32 allowed = 0;

	for (u32 depth = 0; depth < MAX_DEPTH && cgroup; depth++) {
		u64 id = cgroup->kn->id;
		u32 *rule = bpf_map_lookup_elem(&wake_rules, &id);

		allowed |= rule ? *rule : 0;
		cgroup = cgroup->self.parent ? cgroup->self.parent->cgroup : NULL;
	}
	return allowed;
}

static __always_inline bool is_favoured(struct tt_wake_plan *plan, struct task_struct *p,
					enum tt_source source)
{
	u32 cpu = bpf_get_smp_processor_id(), needed = TT_RULE_FAVOURED;

	if (source == TT_SOURCE_KERNEL || source == TT_SOURCE_PROVIDER)
		return plan->workers;
	/* On a CPU that is polled, a hand-off is how a completion arrives. */
	if (source == TT_SOURCE_HANDOFF)
		needed = TT_RULE_HANDOFF |
			 ((plan->poll[cpu / 64 & (TT_CPU_WORDS - 1)] >> cpu % 64 & 1) ? needed : 0);
	return rules_for(p) & needed;
}

static __always_inline void start_timing(struct tt_wake_cpu *c, struct task_struct *p,
					 enum tt_source source)
{
	struct pending *woken = pending_of(p->pid);
	u64 at = bpf_ktime_get_ns(), id = c->queue;
	struct tt_activity *a;

	if (source == TT_SOURCE_USER) {
		a = bpf_map_lookup_elem(&wake_queues, &id);
	} else {
		id = queue_id(source, 0, source == TT_SOURCE_IRQ ? c->last_irq - 1 : p->tgid);
		a = complete(c, id, NULL);
	}
	if (a) {
		a->pid = p->pid;
		a->cgroup = cgroup_of(p)->kn->id;
		vote(&a->irq, source == TT_SOURCE_HANDOFF ? 0 : carrying_irq(c));
	}
	woken->cpu = bpf_get_smp_processor_id();
	woken->queue = id;
	woken->at = at;
	woken->pid = p->pid;
}

SEC("tp_btf/sched_waking")
int BPF_PROG(trimtab_waking, struct task_struct *p)
{
	struct tt_wake_cpu *c = this_cpu();
	struct tt_wake_plan *plan;
	enum tt_source source;
	u32 zero = 0;

	if (!c)
		return 0;
	c->marked = 0;
	source = source_of(c, p);
	plan = source ? bpf_map_lookup_elem(&wake_plan, &zero) : NULL;
	if (!plan)
		return 0;
	if (source == TT_SOURCE_KERNEL)
		c->source = TT_SOURCE_NONE;
	else if (source == TT_SOURCE_PROVIDER)
		*pending_of(p->pid) = (struct pending){.pid = p->pid};
	else
		start_timing(c, p, source);
	if (plan->budget_ns && is_favoured(plan, p, source)) {
		c->marked = p->pid;
		c->marked_by = source;
		c->slice_ns = plan->slice_ns;
		c->budget_ns = plan->budget_ns;
		c->period_ns = plan->period_ns;
		pass_mark(c, &wake_cpus, p->thread_info.cpu);
	}
	return 0;
}

SEC("tp_btf/sched_switch")
int BPF_PROG(trimtab_switch, bool preempt, struct task_struct *prev, struct task_struct *next)
{
	struct pending *woken = pending_of(prev->pid);
	struct tt_wake_cpu *c = this_cpu();
	u64 id;

	if (!c)
		return 0;
	c->source = TT_SOURCE_NONE;
	c->last_irq = 0;
	/* It was woken before it had left its CPU, and never waited. */
	if (woken->pid == prev->pid)
		woken->pid = 0;
	woken = pending_of(next->pid);
	if (!next->pid || woken->pid != next->pid)
		return 0;
	woken->pid = 0;
	id = woken->queue;
	/* Work that is queued twice wakes one worker, which wakes the second as it begins. */
	if (!id)
		c->source = TT_SOURCE_PROVIDER;
	else
		count_wakeup(c, bpf_map_lookup_elem(&wake_queues, &id), woken->cpu, woken->at);
	return 0;
}

/* The host calls this each tick, so its work does not grow with the rate of completions. */
SEC("syscall")
int trimtab_queues(void *ctx)
{
	bpf_for_each_map_elem(&wake_queues, report_queue, NULL, 0);
	return 0;
}
