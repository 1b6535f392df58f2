/* SPDX-License-Identifier: GPL-2.0-only */
/* The kernel's dispatch queues, and the requests to reschedule that go with them. */
#pragma once

/* Past the scheduler's highest id. */
#define QUEUE_IDS 0x40000

struct queue {
	struct task_struct *first, *last;
	s32 length;
};

struct runqueue {
	struct queue local;
	struct queue realtime;
	struct task_struct idle;
	u64 billed_at;
	u64 burst; /* the serial of the end of the present task's */
	u32 kicks; /* a bit for each kind, which takes effect once no callback is running */
	bool resched;
	bool listed;
};

static struct queue *all_queues;
static struct runqueue *runqueues;
/* The CPUs that have been kicked or must reschedule, in the order in which that came about. */
static u32 unsettled[TT_MAX_CPUS], first_unsettled, nr_unsettled;

/* Where the callback that is running has sent its task. */
static struct {
	u64 id, flags;
	bool sorted;
} sent;

static struct runqueue *unsettle(u32 cpu)
{
	if (!runqueues[cpu].listed)
		unsettled[(first_unsettled + nr_unsettled++) % TT_MAX_CPUS] = cpu;
	runqueues[cpu].listed = true;
	return &runqueues[cpu];
}

#define scx_bpf_kick_cpu(cpu, flags) (unsettle(cpu)->kicks |= 1 << (flags))

static struct queue *queue_of(u64 id)
{
	if (id == SCX_DSQ_LOCAL)
		return &runqueues[this_cpu].local;
	return id >= SCX_DSQ_LOCAL_ON ? &runqueues[(u32)id].local : &all_queues[id];
}

static void link_after(struct queue *queue, struct task_struct *earlier, struct task_struct *p)
{
	p->queue = queue;
	p->earlier = earlier;
	p->later = earlier ? earlier->later : queue->first;
	*(earlier ? &earlier->later : &queue->first) = p;
	*(p->later ? &p->later->earlier : &queue->last) = p;
	queue->length++;
}

static void link_by_key(struct queue *queue, struct task_struct *p)
{
	struct task_struct *earlier = queue->last;

	if (earlier && time_before(p->scx.dsq_vtime, queue->first->scx.dsq_vtime))
		earlier = NULL;
	while (earlier && time_before(p->scx.dsq_vtime, earlier->scx.dsq_vtime))
		earlier = earlier->earlier;
	link_after(queue, earlier, p);
}

static void unlink_task(struct task_struct *p)
{
	*(p->earlier ? &p->earlier->later : &p->queue->first) = p->later;
	*(p->later ? &p->later->earlier : &p->queue->last) = p->earlier;
	p->queue->length--;
	p->queue = NULL;
}

struct bpf_iter_scx_dsq {
	struct queue *queue;
	struct task_struct *next;
	bool backwards;
	u64 key;
};

static struct bpf_iter_scx_dsq iterate(u64 id, bool backwards)
{
	struct queue *queue = queue_of(id);

	return (struct bpf_iter_scx_dsq){queue, backwards ? queue->last : queue->first, backwards};
}

/* The task that it returns may be moved away before the next step. */
static struct task_struct *step(struct bpf_iter_scx_dsq *it)
{
	struct task_struct *p = it->next;

	if (p)
		it->next = it->backwards ? p->earlier : p->later;
	return p;
}

#define bpf_iter_scx_dsq_new(it, id, flags) (*(it) = iterate(id, flags), 0)
#define bpf_iter_scx_dsq_destroy(it) ((void)(it))
#define scx_bpf_create_dsq(id, node) ((id) < QUEUE_IDS ? 0 : -EINVAL)
#define scx_bpf_dsq_nr_queued(id) (queue_of(id)->length)
#define scx_bpf_dsq_move_set_vtime(it, vtime) ((it)->key = (vtime))
#define __COMPAT_scx_bpf_dsq_peek(id) (queue_of(id)->first)
/* core.h empties a CPU's local queue when a real-time task takes it. */
#define __COMPAT_has_generic_reenq() false
#define scx_bpf_dsq_reenq___compat(id, flags) ((void)0)
#define scx_bpf_reenqueue_local()

static void scx_bpf_dsq_insert(struct task_struct *p, u64 id, u64 slice, u64 flags)
{
	p->scx.slice = slice;
	sent = (typeof(sent)){id, flags};
}

static void scx_bpf_dsq_insert_vtime(struct task_struct *p, u64 id, u64 slice, u64 key, u64 flags)
{
	scx_bpf_dsq_insert(p, id, slice, flags);
	p->scx.dsq_vtime = key;
	sent.sorted = true;
}

/* To this CPU's local queue, or to that of the task's own. */
static bool scx_bpf_dsq_move(struct bpf_iter_scx_dsq *it, struct task_struct *p, u64 id, u64 flags)
{
	u32 cpu = id == SCX_DSQ_LOCAL ? this_cpu : p->thread_info.cpu;

	if (p->queue != it->queue || !bpf_cpumask_test_cpu(cpu, p->cpus_ptr))
		return false;
	unlink_task(p);
	p->thread_info.cpu = cpu;
	link_after(queue_of(id), queue_of(id)->last, p);
	return true;
}

static bool scx_bpf_dsq_move_vtime(struct bpf_iter_scx_dsq *it, struct task_struct *p, u64 id,
				   u64 flags)
{
	if (p->queue != it->queue)
		return false;
	unlink_task(p);
	p->scx.dsq_vtime = it->key;
	link_by_key(queue_of(id), p);
	return true;
}

static bool scx_bpf_dsq_move_to_local(u64 id, u64 flags)
{
	struct task_struct *p;

	bpf_for_each(scx_dsq, p, id, 0) {
		if (scx_bpf_dsq_move(BPF_FOR_EACH_ITER, p, SCX_DSQ_LOCAL, 0))
			return true;
	}
	return false;
}
