/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Transactions: the policy's "run this task on that CPU". The task waits in its class's lane
 * meanwhile, and the CPU itself checks each transaction when it comes to carry it out.
 */
#pragma once

/* Not outcomes: the transaction stays staged until the core is clear, or the task is queued. */
#define CLEARING_CORE 254
#define NOT_YET 255

static __always_inline bool is_staged(struct tt_stage *stage)
{
	return LOAD(stage->head) != stage->tail;
}

static __always_inline u32 judge(struct task_struct *p, struct task_state *t, u64 ticket,
				 struct tt_txn *txn, u32 enclave, struct tt_plan *plan)
{
	/* Another enclave's task looks like one that is gone, so that a policy learns nothing. */
	if (seq_of(ticket) != txn->seq || !is_lane(ticket, enclave, plan->engine_class))
		return TT_REFUSED_STALE;
	if (txn->cpu >= nr_cpus || !may_run_on(p, txn->cpu) ||
	    !class_has_cpu(class_of(plan, plan->engine_class), txn->cpu))
		return TT_REFUSED_AFFINITY;
	return TT_COMMITTED;
}

/*
 * The kernel refuses to move a task that was queued after the iterator began, and a change of
 * affinity queues the task anew. So checks made after that point still hold when the move succeeds.
 */
__noinline u32 carry_out(struct tt_txn *txn __arg_nonnull, u32 enclave, u32 plan_id, bool now)
{
	struct tt_plan *plan = plan_at(plan_id);
	struct task_struct *p = bpf_task_from_pid(txn->pid);
	u32 outcome = TT_REFUSED_STALE;
	struct bpf_iter_scx_dsq it;
	struct task_state *t;
	u64 ticket;

	if (!p)
		return outcome;
	t = task_of(p);
	ticket = t ? LOAD(t->ticket) : 0;
	if (!t || !plan || !is_lane(ticket, enclave, plan->engine_class))
		goto release;
	if (bpf_iter_scx_dsq_new(&it, (u32)ticket, 0) || LOAD(t->ticket) != ticket)
		goto destroy;
	outcome = judge(p, t, ticket, txn, enclave, plan);
	if (outcome != TT_COMMITTED)
		goto destroy;
	if (plan->exclusive && !claim_core(txn->cpu, tenant_of(t, plan), now)) {
		outcome = now ? CLEARING_CORE : TT_REFUSED_CORE_BUSY;
	} else if (scx_bpf_dsq_move(&it, p, SCX_DSQ_LOCAL, 0)) {
		t->slice = txn->slice_ns;
		t->committed = true;
		t->announced = false;
	} else {
		/*
		 * The engine can outrun the enqueue() that told it of the task. A task that left by
		 * another way gives up its ticket within moments, so the next try settles it.
		 */
		outcome = NOT_YET;
	}
destroy:
	bpf_iter_scx_dsq_destroy(&it);
release:
	bpf_task_release(p);
	return outcome;
}

enum staged {
	NOTHING_STAGED,
	TAKEN,
	PENDING,
};

__noinline int report_outcome(struct tt_txn *txn __arg_nonnull, u32 enclave, u32 lane, u32 outcome)
{
	struct shard *shard = shard_at(shard_index(domain_of(txn->cpu), enclave));
	struct tt_mailbox *mailbox = mailbox_of(txn->cpu);
	struct tt_enclave *e = enclave_at(enclave);
	struct tt_stats *stats = stats_of(txn->cpu);

	emit(enclave, TT_EVENT_OUTCOME | outcome << 8, txn->cpu, txn->pid, txn->seq);
	cpu_at(txn->cpu)->told_idle = 0;
	if (!mailbox || !e || !stats)
		return 0;
	if (outcome != TT_COMMITTED) {
		stats->refused_stale += outcome == TT_REFUSED_STALE;
		stats->refused_affinity += outcome == TT_REFUSED_AFFINITY;
		stats->refused_core_busy += outcome == TT_REFUSED_CORE_BUSY;
		return 0;
	}
	stats->committed++;
	if (e->owed_since)
		e->owed_since = 0;
	/* The next decision is made while this task runs. */
	if (!is_staged(&mailbox->next) && waiting_in(shard, lane) > 1)
		wake_engine(enclave);
	return 0;
}

__noinline u32 take_staged(u32 cpu, u32 enclave, u32 plan_id, bool now)
{
	struct tt_mailbox *mailbox = mailbox_of(cpu);
	struct tt_plan *plan = plan_at(plan_id);
	struct tt_stage *stage;

	if (!mailbox || !plan)
		return NOTHING_STAGED;
	stage = now ? &mailbox->now : &mailbox->next;
	bpf_repeat(TT_STAGE_DEPTH) {
		struct tt_txn txn;
		u32 outcome;

		/* An atomic read, which orders the slot's contents after the head on every CPU. */
		if (__sync_fetch_and_or(&stage->head, 0) == stage->tail)
			break;
		txn = stage->txns[BOUNDED(stage->tail, TT_STAGE_DEPTH)];
		txn.cpu = cpu;
		if (txn.epoch != plan->epoch) {
			STORE(stage->tail, stage->tail + 1);
			continue;
		}
		outcome = carry_out(&txn, enclave, plan_id, now);
		if (outcome == CLEARING_CORE)
			return PENDING;
		if (outcome == NOT_YET) {
			scx_bpf_kick_cpu(cpu, 0);
			return PENDING;
		}
		STORE(stage->tail, stage->tail + 1);
		report_outcome(&txn, enclave, plan->engine_class, outcome);
		if (outcome == TT_COMMITTED)
			return TAKEN;
	}
	return NOTHING_STAGED;
}

/* For a CPU that has run out of transactions and is about to idle, or to run a spare task. */
__noinline int report_idle(u32 cpu, u32 enclave, u32 epoch, bool owed)
{
	struct tt_mailbox *mailbox = mailbox_of(cpu);
	struct cpu_state *c = cpu_at(cpu);

	if (!mailbox)
		return 0;
	c->offered = true;
	/* The host stages and then reads this flag; we set it and then look at the stages. */
	__sync_lock_test_and_set(&mailbox->idle, 1);
	if (is_staged(&mailbox->next) || is_staged(&mailbox->now)) {
		scx_bpf_kick_cpu(cpu, 0);
	} else if (c->told_idle != epoch) {
		c->told_idle = epoch;
		emit(enclave, TT_EVENT_IDLE, cpu, 0, 0);
		if (owed)
			wake_engine(enclave);
	}
	return 0;
}
