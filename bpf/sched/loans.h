/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A task that sleeps on a lock lends its class to the lock's holder, its debtor. The loan ends when
 * the lock is handed on, when the creditor wakes, or after the plan's limit on CPU time.
 *
 * A task's registers say whether it sleeps on a futex, so no hook is needed. The holder is known
 * for a futex that names it, as robust and priority-inheriting ones do, and for glibc's mutexes.
 * The memory is the application's: a wrong holder only gets a class that its own user had.
 */
#pragma once

#define FUTEX_WAIT 0
#define FUTEX_LOCK_PI 6
#define FUTEX_WAIT_BITSET 9
#define FUTEX_LOCK_PI2 13
#define FUTEX_COMMAND 0x7f
#define FUTEX_PRIVATE 0x80
#define FUTEX_WAITERS 0x80000000U
#define FUTEX_HOLDER 0x3fffffffU
/* glibc's word for a mutex that is held and wanted. The holder's id is two words on. */
#define CONTENDED 2
/* How many locks are followed, where a holder sleeps on another. */
#define MAX_CHAIN 4

/* From Linux 6.13. Before that, a thread in a pid namespace lends nothing. */
extern struct task_struct *bpf_task_from_vpid(s32 vpid) __weak __ksym;

/* The loan on a lock, which passes to each waiter that is woken ahead of the creditor. */
struct pledge {
	struct loan loan;
	u32 process;
	u32 debtor;
};

TABLE(pledge, struct pledge, 1024)

static __always_inline struct pledge *pledge_on(u64 lock, u32 process)
{
	return pledge_at((lock + process) * 0x9e3779b97f4a7c15ULL >> 54);
}

/* Has the next look at a task's terms take on its plan anew. */
static __always_inline void stale_terms(struct task_state *t)
{
	if (t->generation)
		STORE(t->generation, ~0ULL);
}

/* The class of a loan's creditor, for as long as that sleeps. Otherwise TT_NO_CLASS. */
__noinline u32 lent_class(struct loan *loan __arg_nonnull, u32 enclave)
{
	struct task_struct *p = loan->creditor ? bpf_task_from_pid(loan->creditor) : NULL;
	u32 class = TT_NO_CLASS;
	struct task_state *t;

	if (!p)
		return class;
	t = task_of(p);
	if (t && t->lock && seq_of(t->ticket) == loan->seq && t->enclave == enclave)
		class = t->class;
	bpf_task_release(p);
	return class;
}

/* A loan that is of no use is kept all the same, since the task's own class may change. */
static __always_inline u32 class_with_loan(struct task_struct *p, struct task_state *t, u32 class)
{
	u32 lent = lent_class(&t->loan, t->enclave);

	if (lent == TT_NO_CLASS || p->se.sum_exec_runtime >= t->loan_until) {
		t->loan.creditor = 0;
		lent = class;
	}
	if (lent < class && !t->borrows) {
		t->attained = 0;
		COUNT(loans);
	}
	t->borrows = lent < class;
	return MIN(lent, class);
}

static __always_inline void take_loan(struct task_struct *p, struct task_state *t,
				      struct pledge *pledge)
{
	struct tt_plan *plan = plan_at(plan_index(t->enclave));

	pledge->debtor = p->pid;
	t->loan = pledge->loan;
	t->loan_until = p->se.sum_exec_runtime + (plan ? plan->loan_ns : 0);
	stale_terms(t);
}

/* Makes a task's CPU, if it has one, look at its class again. */
static __always_inline void reclassify_running(struct task_struct *p)
{
	if (cpu_at(cpu_of(p))->pid == p->pid)
		scx_bpf_kick_cpu(cpu_of(p), SCX_KICK_PREEMPT);
}

/* Lends a sleeper's class to its lock's holder, and on to whoever that one sleeps for. */
__noinline int lend_class(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	struct cpu_state *c = cpu_at(cpu_of(p));

	c->next_lock = t->lock;
	c->next_holder = t->holder;
	bpf_repeat(MAX_CHAIN) {
		struct pledge *pledge = pledge_on(c->next_lock, p->tgid);
		struct task_struct *holder;
		struct task_state *h;

		if (pledge->loan.lock == c->next_lock && pledge->process == p->tgid &&
		    lent_class(&pledge->loan, t->enclave) < t->class + t->may_give_up)
			break;
		holder = bpf_task_from_pid(c->next_holder);
		if (!holder)
			break;
		pledge->loan = (struct loan){c->next_lock, p->pid, seq_of(t->ticket)};
		pledge->process = p->tgid;
		h = task_of(holder);
		if (h && h->enclave == t->enclave && !h->exempt &&
		    !(h->borrows && h->class < t->class))
			take_loan(holder, h, pledge);
		if (h && h->class > t->class) {
			reclassify_running(holder);
			c->debtor = holder->pid;
		}
		c->next_lock = h ? h->lock : 0;
		c->next_holder = h ? h->holder : 0;
		bpf_task_release(holder);
		if (!c->next_lock || !c->next_holder)
			break;
	}
	return 0;
}

/* The id that all of the host knows, of the thread that the current task knows by this one. */
__noinline u32 find_holder(struct task_struct *p __arg_trusted, u32 tid, bool shared)
{
	struct task_struct *holder = NULL;
	u32 pid = 0;

	if (bpf_ksym_exists(bpf_task_from_vpid))
		holder = bpf_task_from_vpid(tid);
	else if (!untrusted(p)->thread_pid->level)
		holder = bpf_task_from_pid(tid);
	if (!holder)
		return 0;
	if (holder->tgid == p->tgid ||
	    (shared && untrusted(holder)->real_cred->euid.val == untrusted(p)->real_cred->euid.val))
		pid = holder->pid;
	bpf_task_release(holder);
	return pid == p->pid ? 0 : pid;
}

__noinline int review(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull);

/* For the current task, as it goes to sleep. */
__noinline int await_lock(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	struct pt_regs *regs = registers_of(p);
	u32 command = CALL_ARG1(regs) & FUTEX_COMMAND, expected = CALL_ARG2(regs), words[3] = {};
	bool inherits = command == FUTEX_LOCK_PI || command == FUTEX_LOCK_PI2;
	bool names = inherits || (expected & FUTEX_WAITERS);
	struct tt_plan *plan = plan_at(t->plan);
	bool lends;

	if (!p->mm || CALL_NUMBER(regs) != CALL_FUTEX || (!names && expected != CONTENDED) ||
	    (!inherits && command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET))
		return 0;
	/* It may have changed its name or its hint since its last tick. */
	if (t->restless)
		review(p, t);
	lends = plan && t->lane < SPARE_LANE && t->class + 1 < plan->nr_classes;
	t->may_give_up = CALL_ARG3(regs);
	bpf_probe_read_user(words, names ? sizeof(u32) : sizeof(words), (void *)CALL_ARG0(regs));
	words[2] = names ? words[0] & FUTEX_HOLDER : words[2];
	t->holder = words[2] ? find_holder(p, words[2], !(CALL_ARG1(regs) & FUTEX_PRIVATE)) : 0;
	t->lock = CALL_ARG0(regs);
	stale_terms(t);
	return lends && t->holder ? lend_class(p, t) : 0;
}

/* For a task that wakes from that sleep. The lock is now its to take, unless its time is up. */
__noinline int leave_lock(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull)
{
	struct pledge *pledge = pledge_on(t->lock, p->tgid);
	bool pledged = pledge->loan.lock == t->lock && pledge->process == p->tgid;
	struct task_struct *debtor;

	t->lock = 0;
	if (!pledged ||
	    (t->may_give_up && pledge->loan.creditor != p->pid && waker_pid() != pledge->debtor))
		return 0;
	debtor = pledge->debtor ? bpf_task_from_pid(pledge->debtor) : NULL;
	pledge->debtor = 0;
	if (debtor) {
		struct task_state *d = task_of(debtor);

		if (d && d->loan.creditor && d->loan.lock == pledge->loan.lock) {
			d->loan.creditor = 0;
			stale_terms(d);
			if (d->borrows)
				reclassify_running(debtor);
		}
		bpf_task_release(debtor);
	}
	if (lent_class(&pledge->loan, t->enclave) != TT_NO_CLASS)
		take_loan(p, t, pledge);
	return 0;
}
