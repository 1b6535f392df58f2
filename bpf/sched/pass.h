/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The periodic pass: refills quotas, finds the cgroups that are ahead of their weight, and prods
 * CPUs that slept through work. It runs in one timer, over the groups that were active lately.
 */
#pragma once

/* How often the held tasks of a throttled group are checked for a kill or a freeze. */
#define HELD_CHECK (50 * MSEC)

/* scx's vmlinux.h need not have these, and 6.16 has no callback for cpu.max. */
struct cfs_bandwidth___tt {
	s64 period;
	u64 quota;
	u64 burst;
} __attribute__((preserve_access_index));

struct task_group___tt {
	unsigned long shares;
	struct cfs_bandwidth___tt cfs_bandwidth;
} __attribute__((preserve_access_index));

/* At the first quota, the host attaches the program that tells where a task can be held. */
static __always_inline void note_quota(void)
{
	struct tt_settings *settings = settings_at(0);

	if (settings && !settings->has_quotas) {
		STORE(settings->has_quotas, 1);
		notify_host();
	}
}

static __always_inline void read_cgroup_files(struct tt_group *g, struct share *share)
{
	struct task_group___tt *tg = (void *)cpu_css_in(
		(void *)g->address + bpf_core_field_offset(struct cgroup, subsys));
	u64 quota = 0, period = 0, weight;

	if (!g->address || !tg) {
		g->quota_ns = 0;
		return;
	}
	/* shares is the kernel's weight << 10, which cpu.idle sets as well as cpu.weight. */
	share->weight = BPF_CORE_READ(tg, shares) >> 10;
	weight = (share->weight * 100 + NORMAL_WEIGHT / 2) / NORMAL_WEIGHT;
	weight = MAX(weight, 1);
	if (g->weight != weight)
		g->weight = weight;

	if (bpf_core_field_exists(tg->cfs_bandwidth.quota)) {
		quota = BPF_CORE_READ(tg, cfs_bandwidth.quota);
		period = BPF_CORE_READ(tg, cfs_bandwidth.period);
		if (quota == ~0ULL || !period)
			quota = 0;
		else
			g->burst_ns = BPF_CORE_READ(tg, cfs_bandwidth.burst);
	}
	if (quota == g->quota_ns && (!quota || period == g->period_ns))
		return;

	/*
	 * A new limit starts with a full period. A changed one refills nothing: this period gains
	 * only the rise, and debt beyond one quota is forgiven.
	 */
	if (!g->quota_ns) {
		note_quota();
		g->budget_ns = quota;
		g->period_end = pass.now + period;
		g->period_used_ns = g->throttled_at = 0;
	} else {
		s64 rise = quota > g->quota_ns ? quota - g->quota_ns : 0;

		g->budget_ns = MIN(MAX(g->budget_ns + rise, -(s64)quota), (s64)quota);
		if (g->throttled_at && g->budget_ns > 0) {
			g->throttled_ns += time_delta(pass.now, g->throttled_at);
			g->throttled_at = 0;
		} else if (g->throttled_at && rise) {
			g->quota_ns = quota;
			report_quota(g,
				     time_delta(g->throttled_at, g->period_end - g->period_ns) ?: 1,
				     true);
		}
		g->period_end = MIN(g->period_end, pass.now + period);
	}
	g->period_ns = period;
	g->quota_ns = quota;
}

static __always_inline void refill(struct tt_group *g)
{
	u64 periods, since = g->throttled_at;
	s64 budget, ceiling, grant;

	if (!g->quota_ns || !g->period_ns || time_before(pass.now, g->period_end))
		return;
	periods = (pass.now - g->period_end) / g->period_ns + 1;
	g->period_end += periods * g->period_ns;

	/* A pass may span several short periods, but a long rest earns only the burst. */
	ceiling = g->quota_ns * MIN(periods, BUSY_PERIOD / g->period_ns + 1) + g->burst_ns;
	budget = LOAD(g->budget_ns);
	grant = MIN((s64)(g->quota_ns * MIN(periods, 1 << 16)), ceiling - budget);
	__sync_fetch_and_add(&g->budget_ns, grant);

	g->last_period_used_ns = __sync_lock_test_and_set(&g->period_used_ns, 0);
	g->nr_periods++;
	report_quota(g, 0, since);
	if (since) {
		g->nr_throttled++;
		g->throttled_ns += time_delta(pass.now, since);
	}
	g->throttled_at = budget + grant <= 0 ? pass.now : 0;
}

/* Step 1: reads a group's limits, and adds its own tasks' use to it and to its ancestors. */
__noinline int gather(u32 index)
{
	u32 slot, domain, demand;
	struct tt_group *g = listed(index, &slot);
	u64 billed = 0, used;
	bool competes = true;

	if (!g)
		return 0;
	demand = g->demand;
	if (slot >= TT_FIRST_CGROUP) {
		read_cgroup_files(g, share_at(slot));
		refill(g);
	}
	if (g->rules_revision != pass.rules_revision) {
		struct tt_rule *rule = bpf_map_lookup_elem(&sched_rules, &g->id);
		u32 family =
			rule && rule->enclave_root ? ENCLAVE_FAMILIES + rule->enclave : g->parent;

		g->rules_revision = pass.rules_revision;
		g->returning |= g->family != family;
		g->family = family;
	}

	bpf_for(domain, 0, nr_domains) {
		struct tally *tally = tally_at(domain * TT_MAX_GROUPS + slot);
		s64 waiting = tally ? LOAD(tally->waiting) : 0;

		if (tally)
			billed += tally->used_ns;
		if (waiting > 0) {
			demand |= WAITING;
			share_at(slot)->sample += waiting;
		}
	}
	used = billed - g->billed_ns;
	g->billed_ns = billed;
	pass.busy |= (demand & WAITING) || used > pass.window / 16 || g->quota_ns;
	if (!used && !demand && g->held <= 0)
		return 0;

	bpf_repeat(MAX_DEPTH) {
		struct tt_group *above = group_at(slot);

		if (!slot || !above)
			break;
		if (!__sync_val_compare_and_swap(&above->active, 0, 1))
			follow(slot);
		above->active_at = pass.now;
		if (competes) {
			above->used_ns += used;
			above->demand |= demand;
		}
		/* An enclave's tasks do not contend with those above its root. */
		if (above->family != above->parent)
			competes = false;
		slot = above->parent;
	}
	return 0;
}

__noinline int request_release(u32 slot)
{
	struct tt_group *g = group_at(slot);

	if (g && !__sync_lock_test_and_set(&g->release_queued, 1)) {
		bpf_map_push_elem(&sched_releases, &slot, 0);
		STORE(chores.releases_due, 1);
	}
	return 0;
}

/* Step 5: publishes what switches read, and retires a group that has gone quiet. */
__noinline int publish(u32 index)
{
	u32 slot, at, cap = 0, *kept;
	struct tt_group *g = listed(index, &slot), *family = g ? group_at(g->family) : NULL;

	if (!g || !family)
		return 0;
	publish_share(slot);
	at = slot;
	bpf_repeat(MAX_DEPTH) {
		struct tt_group *above = group_at(at);

		if (!at || !above)
			break;
		if (above->quota_ns) {
			cap = at;
			break;
		}
		at = above->parent;
	}
	if (g->cap != cap)
		g->cap = cap;

	if (g->held > 0) {
		bool throttled = g->quota_ns && g->budget_ns <= 0;

		if (!throttled || time_delta(pass.now, g->released_at) >= HELD_CHECK)
			request_release(slot);
		if (throttled && time_before(g->period_end, pass.next))
			pass.next = g->period_end;
	}
	g->used_ns = g->demand = 0;
	family->least_weight = family->floor = 0;
	family->most = family->clock;

	if (time_delta(pass.now, g->active_at) >= RETIRE_AFTER) {
		g->penalty_ns = g->lead_ns = 0;
		STORE(g->active, 0);
		return 0;
	}
	kept = active_at(pass.nr_kept++);
	if (kept)
		*kept = slot;
	return 0;
}

static __always_inline void kick_one_idle(const struct cpumask *cpus)
{
	s32 cpu = cpus ? scx_bpf_pick_idle_cpu(cpus, 0) : -1;

	if (cpu >= 0)
		scx_bpf_kick_cpu(cpu, SCX_KICK_IDLE);
}

/*
 * A CPU can go idle just as a task is queued, or a real-time task can settle on the CPU that a
 * task was counting on. So where tasks wait for a CPU that runs none of ours, another one looks.
 */
__noinline int prod(u32 cpu)
{
	u32 enclave = enclave_of_cpu(cpu);
	struct shard *shard = shard_at(shard_index(domain_of(cpu), enclave));
	struct cpu_state *c = cpu_at(cpu);

	if (c->pid || !places[BOUNDED(cpu, TT_MAX_CPUS)].online)
		return 0;
	/* On older kernels cpu_release() does this. */
	if (__COMPAT_has_generic_reenq() && scx_bpf_dsq_nr_queued(SCX_DSQ_LOCAL_ON | cpu) > 0)
		scx_bpf_dsq_reenq___compat(SCX_DSQ_LOCAL_ON | cpu, 0);
	if (shard->total <= 0 && c->own_waiting <= 0)
		return 0;
	pass.busy = true;
	scx_bpf_kick_cpu(cpu, SCX_KICK_IDLE);
	bpf_rcu_read_lock();
	kick_one_idle(enclave_mask(enclave));
	bpf_rcu_read_unlock();
	return 0;
}

/*
 * A CPU that is coming online can be left idle with its hotplug thread queued. The kernel queues
 * that thread itself and tells us nothing, so only a look from here ends the wait.
 */
__noinline int prod_newcomers(void)
{
	const struct cpumask *online = scx_bpf_get_online_cpumask();
	u32 cpu;

	bpf_for(cpu, 0, bpf_cpumask_weight(online) > nr_online ? scx_bpf_nr_cpu_ids() : 0) {
		if (bpf_cpumask_test_cpu(cpu, online) && !places[BOUNDED(cpu, TT_MAX_CPUS)].online)
			scx_bpf_kick_cpu(cpu, 0);
	}
	scx_bpf_put_cpumask(online);
	return 0;
}

/* Any CPU can release held tasks. A busy one gets to it at its next tick. */
__noinline int summon_for_chores(void)
{
	const struct cpumask *online = scx_bpf_get_online_cpumask();

	kick_one_idle(online);
	scx_bpf_put_cpumask(online);
	return 0;
}

/* What each CPU adds to a pass. Returns how many tasks it has started. */
__noinline u32 survey(u32 cpu)
{
	struct cpu_state *c = cpu_at(cpu);
	struct tt_group *g = group_at(c->group);

	if (g && c->pid && c->lane != OWN_LANE) {
		g->demand |= RUNNING;
		share_at(c->group)->sample += c->weight;
	}
	if (has_nohz_full)
		watch_lone(cpu, pass.now);
	if (fade_demand(cpu, pass.now) || c->pid)
		pass.needed = true;
	return c->starts;
}

static int run_pass(void *map, u32 *key, struct timer_slot *alarm)
{
	struct tt_settings *settings = settings_at(0);
	u64 now = scx_bpf_now(), took;
	u32 i, slot, starts;

	if (!settings)
		return 0;
	pass.window = time_delta(now, pass.now);
	pass.now = now;
	pass.next = now + BUSY_PERIOD;
	pass.lag = settings->lag_ns;
	pass.rules_revision = settings->rules_revision;
	pass.busy = pass.needed = false;
	STORE(chores.rest, AWAKE);
	STORE(rest.forbidden, 0);
	pass.nr_kept = 0;

	bpf_repeat(TT_MAX_GROUPS) {
		if (bpf_map_pop_elem(&sched_arrivals, &slot))
			break;
		follow(slot);
	}
	starts = pass.starts;
	pass.starts = 0;
	bpf_for(i, 0, nr_cpus)
		pass.starts += survey(i);
	pass.needed |= pass.starts - starts > 2 + pass.window / (REST_PERIOD / REST_WAKES);
	bpf_for(i, 0, TT_MAX_GROUPS) {
		if (i >= pass.nr_active)
			break;
		gather(i);
	}
	bpf_for(i, 0, pass.nr_active)
		advance(i);
	bpf_for(i, 0, pass.nr_active)
		settle(i);
	bpf_for(i, 0, pass.nr_active)
		measure(i);
	bpf_for(i, 0, pass.nr_active)
		publish(i);
	pass.nr_active = pass.nr_kept;

	bpf_for(i, 0, TT_MAX_ENCLAVES)
		pass.needed |= check_lease(i, now);
	bpf_for(i, 0, nr_cpus)
		prod(i);
	prod_newcomers();
	if (chores.releases_due)
		summon_for_chores();

	if (!pass.busy && !pass.needed) {
		begin_rest(now);
		return 0;
	}
	/* With many groups, passes spread out to take 5% of a CPU. One slow pass is noise. */
	took = time_delta(scx_bpf_now(), now);
	now = pass.busy ? MAX(time_delta(pass.next, now), MSEC) : QUIET_PERIOD;
	bpf_timer_start(&alarm->timer, MAX(now, MIN(20 * MIN(took, pass.took), 2 * QUIET_PERIOD)),
			0);
	pass.took = took;
	return 0;
}
