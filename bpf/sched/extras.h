/* SPDX-License-Identifier: GPL-2.0-only */
/* What only some plans ask of a switch. A task under any other pays one comparison for all of it.
 */
#pragma once

#define TASK_DEAD 0x80

/* For the task on a CPU, once it is settled that it runs or goes on. */
__noinline int begin_extras(struct task_state *t __arg_nonnull, u32 cpu, u64 now, bool switched)
{
	struct cpu_state *c = cpu_at(cpu);
	u32 enclave = enclave_of_cpu(cpu), plan_id = plan_index(enclave);
	struct shard *shard = shard_at(shard_index(domain_of(cpu), enclave));
	struct tt_plan *plan = plan_at(plan_id);

	if (!plan || t->lane == OWN_LANE)
		return 0;
	c->paid = c->busy;
	if (t->visits && enclave != t->enclave) {
		c->tier = VISITING;
		c->class = TT_MAX_CLASSES + t->class;
		set_rank(c, cpu, GUEST_RANK);
		/* A task of the enclave's that woke meanwhile found nobody to preempt. */
		if (switched && shard->total > MAX(c->unwanted, 0))
			set_alarm(cpu, now + BOUNCE_SLICE, now);
	} else if (plan->has_shares || plan->whole_cores) {
		c->tier = tier_of(plan_id, t->lane, now);
		if (plan->has_shares && t->lane < SPARE_LANE && holds_up_earlier(shard, t->lane))
			set_alarm(cpu, now + SHARE_SLICE, now);
	} else {
		c->tier = WITHIN;
	}
	return plan->whole_cores ? clear_core(cpu, plan_id) : 0;
}

/* For the task on a CPU, once it has been billed. */
__noinline int charge_extras(struct task_state *t __arg_nonnull, u32 cpu)
{
	if (cpu_at(cpu)->renewed_at)
		begin_request(t, cpu_at(cpu));
	notice_answer(t);
	return t->has_shares ? pay_share(cpu, t->plan) : 0;
}

/* For a task that has been billed and has left its CPU. */
__noinline int end_extras(struct task_struct *p __arg_trusted, struct task_state *t __arg_nonnull,
			  bool runnable)
{
	struct tt_plan *plan = plan_at(t->plan);
	u32 cpu = cpu_of(p);

	charge_extras(t, cpu);
	free_core(cpu, cpu_at(cpu));
	/* The kernel also stops a task to change it. */
	if (!plan || runnable || !p->__state || p != bpf_get_current_task_btf())
		return 0;
	if (plan->introduces) {
		inspect(p, t);
		introduce(p, t);
		if (p->__state == TASK_DEAD)
			say_farewell(p, t);
	}
	if (t->by_port)
		await_request(t);
	return plan->loan_ns && !t->exempt ? await_lock(p, t) : 0;
}
