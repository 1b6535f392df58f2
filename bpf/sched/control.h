/* SPDX-License-Identifier: GPL-2.0-only */
/* Programs that the host calls, for the few things that a store to a mapped array cannot do. */
#pragma once

__noinline int fill_mask(u32 plan_id, u32 class)
{
	struct mask_slot *mask = mask_at(plan_id * TT_MAX_CLASSES + class);
	struct tt_plan *plan = plan_at(plan_id);
	struct bpf_cpumask *cpus;
	u32 cpu;

	if (!mask || !plan)
		return -EINVAL;
	cpus = bpf_cpumask_create();
	if (!cpus)
		return -ENOMEM;
	bpf_for(cpu, 0, nr_cpus) {
		if (class_has_cpu(class_of(plan, class), cpu))
			bpf_cpumask_set_cpu(cpu, cpus);
	}
	cpus = bpf_kptr_xchg(&mask->cpus, cpus);
	if (cpus)
		bpf_cpumask_release(cpus);
	return 0;
}

/* Brings the pass forward for a quota that has risen, unless passes would take over 5% of a CPU. */
SEC("syscall")
int trimtab_nudge(u32 *unused)
{
	u64 rested = time_delta(scx_bpf_now(), pass.now);

	if (!is_nohz_full(bpf_get_smp_processor_id()))
		schedule_pass(time_delta(MIN(20 * pass.took, BUSY_PERIOD), rested));
	return 0;
}

/* Puts the plan that the host has written to a slot in force, with one store. */
SEC("syscall")
int trimtab_commit(struct tt_commit_args *args)
{
	u32 enclave = args->enclave, slot = args->slot, class;
	struct tt_plan *plan = plan_at(enclave * TT_PLAN_SLOTS + slot);
	struct tt_enclave *e = enclave_at(enclave);

	if (!e || !plan || slot >= TT_PLAN_SLOTS)
		return -EINVAL;
	bpf_for(class, 0, plan->nr_classes) {
		int error = fill_mask(enclave * TT_PLAN_SLOTS + slot, class);

		if (error)
			return error;
	}
	e->owed_since = 0;
	e->heartbeat++;
	if (args->expected == TT_PLAN_SLOTS)
		STORE(e->slot, slot);
	else if (__sync_val_compare_and_swap(&e->slot, args->expected, slot) != args->expected)
		return -ESTALE;
	new_generation();
	if (slot != TT_FALLBACK_SLOT && e->hooks != plan->hooks) {
		e->hooks = plan->hooks;
		notify_host();
	}
	return 0;
}

/* For when classes have gained or lost members. */
SEC("syscall")
int trimtab_regroup(void *args)
{
	regroup();
	return 0;
}

/* Makes CPUs call dispatch(). One that runs a task keeps it, unless something should replace it. */
SEC("syscall")
int trimtab_kick(struct tt_kick_args *args)
{
	struct tt_kick_args copy = *args;
	u32 cpu;

	bpf_for(cpu, 0, nr_cpus) {
		if ((copy.cpus[BOUNDED(cpu / 64, TT_CPU_WORDS)] >> (cpu % 64)) & 1)
			scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	}
	return 0;
}

/* Says what a transaction's outcome would be now. The host checks a group before it stages any. */
SEC("syscall")
int trimtab_validate(struct tt_validate_args *args)
{
	struct tt_plan *plan = plan_at(plan_index(args->enclave));
	struct task_struct *p = bpf_task_from_pid(args->txn.pid);
	struct tt_txn txn = args->txn;
	u32 outcome = TT_REFUSED_STALE;
	struct task_state *t;

	if (!p)
		return outcome;
	bpf_rcu_read_lock();
	t = task_of(p);
	if (t && plan)
		outcome = judge(p, t, LOAD(t->ticket), &txn, args->enclave, plan);
	bpf_rcu_read_unlock();
	bpf_task_release(p);
	return outcome;
}

/* Marks a thread as one of Trimtab's, or unmarks it. Returns its id in the first pid namespace. */
SEC("syscall")
int trimtab_enlist(struct tt_enlist_args *args)
{
	u32 pid = args->pid ?: (u32)bpf_get_current_pid_tgid();
	struct task_struct *p = bpf_task_from_pid(pid);
	struct task_state *t;

	if (!p)
		return -ESRCH;
	t = bpf_task_storage_get(&sched_tasks, p, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (!args->pid) {
		own_process = p->tgid;
		own_priority = p->static_prio;
	}
	if (t) {
		t->own = args->own;
		t->cgroup = t->generation = 0;
	}
	bpf_task_release(p);
	return t ? pid : -ENOMEM;
}

/*
 * The briefing: a record for each task that waits for a transaction. It is read as a file, so it
 * does not matter how many tasks the ring holds.
 */
SEC("iter/task")
int trimtab_brief(struct bpf_iter__task *ctx)
{
	struct task_struct *p = ctx->task;
	struct task_state *t = p ? task_of(p) : NULL;
	struct tt_plan *plan = t ? plan_at(plan_index(t->enclave)) : NULL;
	struct tt_pinned_event record;

	if (!p || !t || !plan || !is_lane(t->ticket, t->enclave, plan->engine_class))
		return 0;
	t->announced = true;
	if (plan->introduces) {
		inspect(p, t);
		introduce(p, t);
	}
	describe(&record.event, p, t, plan);
	describe_cpus(&record, p);
	bpf_seq_write(ctx->meta->seq, &record, sizeof(record));
	return 0;
}
