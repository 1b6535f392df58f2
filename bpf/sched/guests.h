/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * An enclave may lend its idle CPUs to the top level. A task that runs on one is a guest: it stays
 * in its own queues and under its own plan, and any task of the enclave's preempts it.
 */
#pragma once

static __always_inline bool takes_guests(u32 enclave)
{
	struct tt_settings *settings = settings_at(0);

	return settings && (settings->lenders >> (enclave & 7)) & 1;
}

/* For a task that has been queued. */
__noinline int call_lender(struct task_struct *p __arg_trusted)
{
	u32 enclave;

	bpf_for(enclave, 1, TT_MAX_ENCLAVES) {
		const struct cpumask *cpus = takes_guests(enclave) ? enclave_mask(enclave) : NULL;
		s32 cpu = cpus && bpf_cpumask_intersects(cpus, p->cpus_ptr)
				  ? scx_bpf_pick_idle_cpu(cpus, 0)
				  : -1;

		if (cpu >= 0) {
			scx_bpf_kick_cpu(cpu, SCX_KICK_IDLE);
			break;
		}
	}
	return 0;
}

/* Takes a queue's first task that may be a guest on the CPU. */
__noinline bool invite(u32 queue, u32 cpu)
{
	struct task_struct *p;
	u32 *seen = &cpu_at(cpu)->seen;

	*seen = 0;
	bpf_for_each(scx_dsq, p, queue, 0) {
		struct task_state *t = task_of(p);

		if (t && t->visits && may_run_on(p, cpu) &&
		    scx_bpf_dsq_move(BPF_FOR_EACH_ITER, p, SCX_DSQ_LOCAL, 0))
			return true;
		if (++*seen > SCAN_LIMIT)
			break;
	}
	return false;
}

/* Takes a guest from a shard, down to this lane. */
__noinline bool invite_from(u32 index, u32 cpu, u32 last, u64 now)
{
	struct shard *shard = shard_at(index);
	u64 order;

	if (shard->total <= 0)
		return false;
	order = order_lanes(plan_index(index % TT_MAX_ENCLAVES), now);
	for (u32 step = 0; step < NR_LANES; step++, order >>= 4) {
		if (waiting_in(shard, order & 15) > 0 && invite(lane_queue(index, order & 15), cpu))
			return true;
		if ((order & 15) == last)
			break;
	}
	return false;
}

/* For a CPU that its enclave has no use for. last is the lane of the guest that it has, if any. */
__noinline bool take_guest(u32 cpu, u32 last, u64 now)
{
	struct tt_enclave *top = enclave_at(0);
	u32 parts = top && top->parts ? top->parts : 1, home = domain_of(cpu), i;

	bpf_for(i, 0, nr_domains * TT_MAX_ENCLAVES) {
		u32 rank = i / TT_MAX_ENCLAVES, part = i % TT_MAX_ENCLAVES;

		if ((parts >> part) & 1 &&
		    invite_from(shard_index(rank ? neighbour(home, rank - 1) : home, part), cpu,
				last, now))
			return true;
	}
	return false;
}

/* Tenants that must have cores to themselves, and classes likewise, come before guests. */
static __always_inline bool has_room_for_guest(u32 cpu, u32 enclave, u32 plan_id)
{
	struct tt_plan *plan = plan_at(plan_id);

	return takes_guests(enclave) && plan && !plan->exclusive &&
	       !(plan->whole_cores && is_barred(cpu, plan_id, TT_MAX_CLASSES, VISITING));
}
