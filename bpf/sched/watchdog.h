/* SPDX-License-Identifier: GPL-2.0-only */
/* Puts the built-in plan in place of an engine that has stopped. The host may bring it back. */
#pragma once

__noinline int kick_enclave(u32 enclave, u64 flags)
{
	u32 cpu;

	bpf_for(cpu, 0, nr_cpus) {
		if (places[BOUNDED(cpu, TT_MAX_CPUS)].online && enclave_of_cpu(cpu) == enclave)
			scx_bpf_kick_cpu(cpu, flags);
	}
	return 0;
}

__noinline int fall_back(u32 enclave, u32 lapse)
{
	struct tt_enclave *e = enclave_at(enclave);

	if (!e)
		return 0;
	e->lapse = lapse;
	if (__sync_lock_test_and_set(&e->slot, TT_FALLBACK_SLOT) == TT_FALLBACK_SLOT)
		return 0;
	new_generation();
	regroup();
	__sync_fetch_and_add(&e->fallbacks, 1);
	kick_enclave(enclave, SCX_KICK_IDLE);
	wake_engine(enclave);
	notify_host();
	return 0;
}

/* A plan that lives on feedback is only as good as its last revision. True if it is one. */
__noinline bool check_lease(u32 enclave, u64 now)
{
	struct tt_plan *plan = plan_at(plan_index(enclave));
	struct tt_enclave *e = enclave_at(enclave);

	if (!e || !plan || !plan->lease_ns)
		return false;
	if (e->heartbeat != e->heartbeat_seen) {
		e->heartbeat_seen = e->heartbeat;
		e->heartbeat_at = now;
	} else if (time_delta(now, e->heartbeat_at) > plan->lease_ns) {
		fall_back(enclave, TT_LAPSE_LEASE);
	}
	return true;
}

/* Whether one of a queue's first tasks could have run on the CPU since before the given time. */
__noinline bool has_overdue(u32 queue, u32 cpu, u64 before)
{
	struct task_struct *p;
	bool found = false;
	u32 seen = 0;

	/* The verifier takes the periodic pass, which calls this too, for code that may sleep. */
	bpf_rcu_read_lock();
	bpf_for_each(scx_dsq, p, queue, 0) {
		struct task_state *t = task_of(p);

		found = t && time_before(t->queued_at, before) && may_run_on(p, cpu);
		if (found || ++seen >= 256)
			break;
	}
	bpf_rcu_read_unlock();
	return found;
}

/*
 * For a CPU that has nothing staged. Returns whether the engine owes it a decision. The debt runs
 * from the first time that a CPU asked, and any commit in the enclave settles it.
 */
__noinline bool await_engine(u32 cpu, u32 enclave, u32 lane, u64 now)
{
	struct tt_settings *settings = settings_at(0);
	struct tt_enclave *e = enclave_at(enclave);
	bool waiting = false;
	u32 domain;
	u64 since;

	if (!e || !settings)
		return false;
	since = LOAD(e->owed_since);
	bpf_for(domain, 0, nr_domains) {
		u32 index = shard_index(domain, enclave);
		struct shard *shard = shard_at(index);

		if (waiting_in(shard, lane) <= 0)
			continue;
		waiting = true;
		if (!since || time_delta(now, since) < settings->deadline_ns)
			break;
		if (has_overdue(lane_queue(index, lane), cpu, now - settings->deadline_ns)) {
			fall_back(enclave, TT_LAPSE_DEADLINE);
			scx_bpf_kick_cpu(cpu, 0);
			return true;
		}
	}
	if (!waiting) {
		if (since)
			e->owed_since = 0;
		return false;
	}
	if (!since)
		e->owed_since = since = now;
	/* Past the deadline with no task overdue here, the periodic pass makes us look again. */
	if (time_delta(now, since) < settings->deadline_ns)
		set_alarm(cpu, since + settings->deadline_ns + ALARM_SLOP, now);
	return true;
}
