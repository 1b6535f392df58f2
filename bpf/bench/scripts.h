/* SPDX-License-Identifier: GPL-2.0-only */
/* What tasks do. Each has a script of steps, and goes through it while it has a CPU. */
#pragma once

#define MAX_LOCKS 1024

/* Each is the letter by which the host spells it. */
enum verb {
	RUN = 'r',        /* for so long */
	SLEEP = 's',      /* likewise */
	SLEEP_TILL = 't', /* a time, unless that has passed */
	AWAIT = 'a',      /* a wake-up, unless one has come since it last did */
	WAKE = 'w',       /* a task, or starts it if it has not begun */
	WAKE_SYNC = 'y',  /* likewise, through a pipe or a socket */
	LOCK = 'l',       /* a mutex, by its number */
	UNLOCK = 'u',
	RENAME = 'n',  /* to the next two words */
	MOVE = 'm',    /* to a cgroup */
	REQUEST = 'q', /* takes one from a port */
	CLAIM = 'c',   /* a class, by a hint */
	DUE = 'd',     /* so long from now, likewise */
	REPEAT = 'b',  /* from the beginning */
	DECIDE = 'p',  /* the engine's: has the policy take a step */
	FLAG = 'f',    /* ends the run */
};

/* A step is its argument << 8 | its verb. */
struct script {
	u64 *steps;
	u32 length, room, next;
	u32 wakeups; /* that it has yet to await */
	bool awaits;
	bool begun;
	bool timed; /* it begins at a time, and not when another task wakes it */
	u64 finished_at;
	struct tcp_sock socket;
	struct task_struct *next_waiter;
};

/* It begins as glibc's does. */
static struct mutex {
	u32 word, count, owner;
	struct task_struct *waiters;
} mutexes[MAX_LOCKS];

static struct task_struct **all_tasks;
static struct cgroup **all_cgroups;
static u32 nr_cgroups;
/* Why the present run must end: a bit for each. */
static enum {
	TO_DECIDE = 1,
	FLAGGED = 2
} stops;

static struct task_struct *task_numbered(u64 pid)
{
	return pid < nr_pids && all_tasks[pid] ? all_tasks[pid] : (fail("no such task"), NULL);
}

static struct cgroup *cgroup_numbered(u64 id)
{
	return id - 1 < nr_cgroups ? all_cgroups[id - 1] : (fail("no such cgroup"), NULL);
}

static struct mutex *mutex_numbered(u64 number)
{
	return number < MAX_LOCKS ? &mutexes[number] : (fail("too many locks"), NULL);
}

/* From this_cpu. With forked, the task there has made it. */
static void begin_task(struct task_struct *p, bool forked)
{
	struct scx_init_task_args args = {.fork = forked};

	p->script->begun = true;
	by_pid[p->pid] = p;
	trimtab_init_task(p, &args);
	wake_task(p, forked ? SCX_WAKE_FORK : 0);
}

/* A wake-up by a timer or a device. */
static void interrupt(void *subject, u64 serial)
{
	struct task_struct *p = subject;
	u32 *count = &on_cpus[this_cpu = cpu_of(p)]->thread_info.preempt.count;

	*count = HARDIRQ_BITS;
	if (p->script->begun)
		wake_task(p, 0);
	else
		begin_task(p, false);
	*count = 0;
}

static void post(struct task_struct *p, u64 flags)
{
	if (!p->script->begun && !p->script->timed) {
		begin_task(p, true);
	} else if (p->script->awaits) {
		p->script->awaits = false;
		wake_task(p, flags);
	} else {
		p->script->wakeups++;
	}
}

/* False if it must sleep, and try again. */
static bool take_mutex(struct task_struct *p, struct mutex *mutex)
{
	struct task_struct **last = &mutex->waiters;

	if (!mutex->owner) {
		mutex->owner = p->pid;
		return true;
	}
	while (*last)
		last = &(*last)->script->next_waiter;
	*last = p;
	p->script->next_waiter = NULL;
	p->registers = (struct pt_regs){{0, FUTEX_WAIT, CONTENDED}, (u64)mutex, CALL_FUTEX};
	return false;
}

static void release_mutex(struct mutex *mutex)
{
	struct task_struct *waiter = mutex->waiters;

	mutex->owner = 0;
	if (waiter) {
		mutex->waiters = waiter->script->next_waiter;
		wake_task(waiter, 0);
	}
}

static void take_request(struct task_struct *p, u16 port)
{
	static u32 bytes;
	struct tcp_sock *socket = &p->script->socket;

	*socket = (struct tcp_sock){{{p->pid, FAMILY_INET, port, 1}, 1, IPPROTO_TCP}, ++bytes};
	if (enclave_at(0)->hooks & TT_HOOK_REQUESTS)
		trimtab_receive(&socket->sock, 1, 0);
	/* It answers before it next sleeps. */
	socket->write_seq = ++bytes;
}

/* The slot of the task's hints. */
static u32 hint_slot(struct task_struct *p, struct tt_hint_page **page)
{
	u32 zero = 0, slot = p->pid % TT_HINT_SLOTS;

	if (!bpf_map_lookup_elem(&sched_hints, &p->tgid)) {
		struct map *new = make_map(BPF_MAP_TYPE_ARRAY, 4, sizeof(**page), 1);

		bpf_map_update_elem(&sched_hints, &p->tgid, &new, 0);
	}
	*page = bpf_map_lookup_elem(bpf_map_lookup_elem(&sched_hints, &p->tgid), &zero);
	(*page)->slots[slot].tid = p->pid;
	return slot;
}

/* The steps that take no time and never sleep. */
static void act(struct task_struct *p, enum verb verb, u64 argument)
{
	struct script *script = p->script;
	struct tt_hint_page *page;
	u32 slot;

	switch (verb) {
	case WAKE:
	case WAKE_SYNC:
		post(task_numbered(argument), verb == WAKE_SYNC ? SCX_WAKE_SYNC : 0);
		break;
	case UNLOCK:
		release_mutex(mutex_numbered(argument));
		break;
	case RENAME:
		if (script->length - script->next < 2)
			fail("a name is cut short");
		memcpy(p->comm, &script->steps[script->next], sizeof(p->comm));
		script->next += 2;
		break;
	case MOVE:
		p->cgroups = &cgroup_numbered(argument)->set;
		trimtab_cgroup_move(p, NULL, NULL);
		break;
	case REQUEST:
		take_request(p, argument);
		break;
	case CLAIM:
		slot = hint_slot(p, &page);
		page->slots[slot].class = argument + 1;
		break;
	case DUE:
		slot = hint_slot(p, &page);
		page->deadlines[slot] = clock_now + argument;
		break;
	case REPEAT:
		script->next = 0;
		break;
	case DECIDE:
	case FLAG:
		stops |= verb == FLAG ? FLAGGED : TO_DECIDE;
		break;
	default:
		fail("no such step");
	}
}

/* Goes on with a task's script until it has work to do, or returns the state in which it leaves. */
static u32 perform(struct task_struct *p)
{
	struct script *script = p->script;

	while (!p->left) {
		u64 argument;
		enum verb verb;

		if (script->next == script->length) {
			script->finished_at = clock_now;
			p->flags |= PF_EXITING;
			return TASK_DEAD;
		}
		argument = script->steps[script->next] >> 8;
		verb = script->steps[script->next++] & 0xff;
		if (verb == RUN) {
			p->left = argument;
		} else if (verb == SLEEP || verb == SLEEP_TILL) {
			argument += verb == SLEEP ? clock_now : 0;
			if (argument <= clock_now)
				continue;
			appoint(argument, interrupt, p);
			return ASLEEP;
		} else if (verb == AWAIT) {
			script->awaits = !script->wakeups;
			if (script->awaits)
				return ASLEEP;
			script->wakeups--;
		} else if (verb != LOCK) {
			act(p, verb, argument);
		} else if (!take_mutex(p, mutex_numbered(argument))) {
			script->next--;
			return ASLEEP;
		}
	}
	return 0;
}

static void finish_burst(void *subject, u64 serial)
{
	struct task_struct *p = subject;
	struct runqueue *rq = &runqueues[cpu_of(p)];

	if (!p->on_cpu || rq->burst != serial)
		return;
	update_current(this_cpu = cpu_of(p));
	p->__state = perform(p);
	rq->burst = p->__state ? 0 : appoint(clock_now + p->left, finish_burst, p);
	if (p->__state)
		unsettle(cpu_of(p))->resched = true;
}
