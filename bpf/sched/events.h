/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What BPF tells the host. Each enclave has a ring of its own, so a policy hears of no other's
 * tasks. Events pile up silently, and the engine is woken only when a CPU needs it.
 */
#pragma once

struct event_ring {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, TT_EVENT_RING_BYTES);
};

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(max_entries, TT_MAX_ENCLAVES);
	__type(key, u32);
	__array(values, struct event_ring);
} sched_events SEC(".maps");

/* Wakes the host's control loop, which then looks at what may have changed. */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 64 * 1024);
} sched_notices SEC(".maps");

static __always_inline void notify_host(void)
{
	u64 nothing = 0;

	bpf_ringbuf_output(&sched_notices, &nothing, sizeof(nothing), BPF_RB_FORCE_WAKEUP);
}

/* A lost event costs a briefing, never a task. The host looks after each read and when notified. */
static __always_inline void event_lost(struct tt_enclave *e)
{
	COUNT(events_dropped);
	if (!__sync_lock_test_and_set(&e->overflowed, 1))
		notify_host();
}

/*
 * Call this after the events are in the ring. The engine clears engine_awake before it reads and
 * does not sleep while it is set, so if it is set, the engine will read them.
 */
__noinline int wake_engine(u32 enclave)
{
	struct tt_enclave *e = enclave_at(enclave);
	void *ring = bpf_map_lookup_elem(&sched_events, &enclave);
	u32 kind = TT_EVENT_WAKE;

	if (!e || !ring || __sync_lock_test_and_set(&e->engine_awake, 1))
		return 0;
	if (bpf_ringbuf_output(ring, &kind, sizeof(kind), BPF_RB_FORCE_WAKEUP))
		event_lost(e);
	return 0;
}

static __always_inline void *reserve_event(u32 enclave, const u64 size)
{
	void *ring = bpf_map_lookup_elem(&sched_events, &enclave);
	struct tt_enclave *e = enclave_at(enclave);
	void *event;

	if (!ring || !e)
		return NULL;
	event = bpf_ringbuf_reserve(ring, size, 0);
	if (event)
		COUNT(events);
	else
		event_lost(e);
	return event;
}

/* For every kind but TT_EVENT_RUNNABLE. kind_outcome is the kind | the outcome << 8. */
__noinline int emit(u32 enclave, u32 kind_outcome, u32 cpu, u32 pid, u32 seq)
{
	struct tt_event *event = reserve_event(enclave, sizeof(*event));

	if (!event)
		return 0;
	*event = (struct tt_event){
		.kind = kind_outcome & 0xff,
		.detail = kind_outcome >> 8,
		.cpu = cpu,
		.pid = pid,
		.seq = seq,
	};
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
	return 0;
}

static __always_inline void describe(struct tt_event *event, struct task_struct *p,
				     struct task_state *t, struct tt_plan *plan)
{
	*event = (struct tt_event){
		.kind = TT_EVENT_RUNNABLE,
		.cpu = t->cpu,
		.pid = p->pid,
		.seq = seq_of(t->ticket),
		.detail = t->woke && plan->introduces ? t->waker : 0,
		.weight = p->scx.weight,
		.tenant = tenant_of(t, plan),
		.class = t->class,
		.woke = t->woke,
		.enclave = t->enclave,
		.cgroup = t->cgroup,
		.runtime_ns = p->se.sum_exec_runtime,
	};
}

static __always_inline void describe_cpus(struct tt_pinned_event *event, struct task_struct *p)
{
	u32 bytes = MIN((nr_cpus + 63) / 64 * 8, sizeof(event->cpus));

	__builtin_memset(event->cpus, 0, sizeof(event->cpus));
	if (is_anchored(p))
		event->cpus[BOUNDED(cpu_of(p) / 64, TT_CPU_WORDS)] = 1ULL << cpu_of(p) % 64;
	else
		bpf_probe_read_kernel(event->cpus, bytes, untrusted(p)->cpus_ptr);
}

static __always_inline void announce(struct task_struct *p, struct task_state *t,
				     struct tt_plan *plan)
{
	t->announced = true;
	if (p->nr_cpus_allowed >= nr_cpus && !is_anchored(p)) {
		struct tt_event *event = reserve_event(t->enclave, sizeof(*event));

		if (!event)
			return;
		describe(event, p, t, plan);
		bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
	} else {
		struct tt_pinned_event *event = reserve_event(t->enclave, sizeof(*event));

		if (!event)
			return;
		describe(&event->event, p, t, plan);
		describe_cpus(event, p);
		bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
	}
}

/* Tells the policy that a task it knows of has stopped waiting, other than by its transaction. */
static __always_inline void retract(struct task_struct *p, struct task_state *t, u64 ticket)
{
	if (!t->announced)
		return;
	t->announced = false;
	emit(t->enclave, TT_EVENT_GONE, 0, p->pid, seq_of(ticket));
}
