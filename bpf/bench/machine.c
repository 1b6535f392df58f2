/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The bench's machine: the scheduler's own BPF source, compiled for this CPU, in a model of the
 * kernel that runs on a virtual clock. It is a program, so that a policy's tests link no GPL code.
 *
 * Its host is userspace/policy/src/sched/bench/. Each line from there is a command's name and
 * numbers, and each line back is numbers. A structure of abi.h travels as its words.
 */
#include "../sched/sched.bpf.c"

#include "core.h"
#include "scripts.h"

/* How long the engine takes to hear from a CPU, where it is no task. */
#define ENGINE_DELAY (5 * USEC)

static struct map *ring;
static struct task_struct *engine;
/* When the engine is next to take a step, or ~0. */
static u64 engine_due;
static char *unread;

static u64 number(void)
{
	char *from = unread;
	u64 value = strtoull(from, &unread, 10);

	if (unread == from)
		fail("a command is cut short");
	return value;
}

static bool has_more(void)
{
	return *unread == ' ';
}

static u32 number_below(u64 limit)
{
	u64 value = number();

	return value < limit ? value : (fail("a number is out of range"), 0);
}

static void read_words(void *into, size_t bytes)
{
	for (size_t at = 0; at < bytes; at += 8) {
		u64 word = number();

		memcpy(into + at, &word, MIN(bytes - at, 8));
	}
}

static void print_words(const void *from, size_t bytes)
{
	for (size_t at = 0; at < bytes / 8; at++)
		printf("%llu ", ((u64 *)from)[at]);
}

#define MAKE_ARRAY(name, entries)                                                                  \
	(MAP_AT(&name) = make_map(BPF_MAP_TYPE_ARRAY, 4, sizeof(*name.value), entries))
#define MAKE_DECLARED(name)                                                                        \
	(MAP_AT(&name) =                                                                           \
		 make_map(sizeof(*name.type) / sizeof(int) - 1, sizeof(u64), sizeof(*name.value),  \
			  sizeof(*name.max_entries) / sizeof(int) - 1))

static void make_maps(void)
{
	u32 zero = 0;

	MAKE_DECLARED(sched_settings), MAKE_DECLARED(sched_enclaves), MAKE_DECLARED(sched_plans);
	MAKE_DECLARED(sched_matches), MAKE_DECLARED(sched_masks), MAKE_DECLARED(sched_groups);
	MAKE_DECLARED(sched_rules), MAKE_DECLARED(sched_slots), MAKE_DECLARED(sched_active);
	MAKE_DECLARED(sched_vacant), MAKE_DECLARED(sched_arrivals), MAKE_DECLARED(sched_releases);
	MAKE_DECLARED(sched_pass);
	MAKE_ARRAY(sched_mailboxes, nr_cpus), MAKE_ARRAY(sched_stats, nr_cpus);
	MAKE_ARRAY(sched_alarms, nr_cpus), MAKE_ARRAY(sched_tallies, nr_domains * TT_MAX_GROUPS);
	MAKE_ARRAY(sched_tasks, 0);
	MAP_AT(&sched_hints) = make_map(BPF_MAP_TYPE_HASH, 4, sizeof(ring), 0);
	MAP_AT(&sched_events) = make_map(BPF_MAP_TYPE_HASH, 4, sizeof(ring), 0);
	ring = make_map(BPF_MAP_TYPE_RINGBUF, 0, 0, 0);
	bpf_map_update_elem(&sched_events, &zero, &ring, 0);
}

static void join_cpus(u32 cpu, u32 other)
{
	struct tt_cpu_place *it = &places[cpu];

	if (places[other].domain == it->domain) {
		bpf_cpumask_set_cpu(other, &cache_mates[cpu]);
		it->next = it->next == cpu ? other : it->next;
	}
	if (places[other].core == it->core) {
		bpf_cpumask_set_cpu(other, &core_mates[cpu]);
		if (other != cpu && it->nr_siblings < TT_MAX_SIBLINGS)
			it->siblings[it->nr_siblings++] = other;
	}
}

/* Each CPU's number, core and domain, in order. */
static void describe_cpus_to_bpf(void)
{
	for (nr_online = 0; has_more(); nr_online++) {
		u32 cpu = number_below(TT_MAX_CPUS), core = number_below(TT_MAX_CPUS);
		u32 domain = number_below(TT_MAX_DOMAINS);

		places[cpu] = (struct tt_cpu_place){1, domain, cpu, core, TT_FULL_SPEED};
		bpf_cpumask_set_cpu(cpu, &online_cpus);
		if (!domain_cpus[domain]++)
			domain_first[domain] = cpu;
		ranked[TT_MAX_CPUS - 1 - nr_online % TT_MAX_CPUS] = cpu;
		nr_cpus = cpu_limit = MAX(cpu_limit, cpu + 1);
		nr_domains = MAX(nr_domains, domain + 1);
	}
	if (!nr_online || nr_online != bpf_cpumask_weight(&online_cpus))
		fail("the CPUs are not a list");
	memmove(ranked, ranked + TT_MAX_CPUS - nr_online, nr_online * sizeof(*ranked));
	for (u32 domain = 0; domain < nr_domains; domain++) {
		for (u32 rank = 0; rank + 1 < nr_domains; rank++)
			neighbours[domain][rank] = (domain + 1 + rank) % nr_domains;
	}
	core_mates = allot(nr_cpus * sizeof(*core_mates));
	cache_mates = allot(nr_cpus * sizeof(*cache_mates));
	EACH_CPU(cpu) {
		for (u32 step = 1; places[cpu].online && step <= nr_cpus; step++) {
			if (places[(cpu + step) % nr_cpus].online)
				join_cpus(cpu, (cpu + step) % nr_cpus);
		}
	}
}

static void boot(void)
{
	struct tt_settings settings;

	clock_now = number();
	tick_ns = number() ?: 1;
	switch_ns = number();
	read_words(&settings, sizeof(settings));
	describe_cpus_to_bpf();
	make_maps();
	*settings_at(0) = settings;
	all_queues = allot(QUEUE_IDS * sizeof(*all_queues));
	runqueues = allot(nr_cpus * sizeof(*runqueues));
	EACH_CPU(cpu) {
		on_cpus[cpu] = &runqueues[cpu].idle;
		mark_idle(cpu, places[cpu].online);
	}
	this_cpu = ranked[0];
	if (trimtab_init())
		fail("the scheduler did not start");
	appoint(clock_now + tick_ns, tick, NULL);
}

/* Makes the next cgroup, under this parent. The first is the root. */
static void make_cgroup(void)
{
	static struct cgroup_subsys_state nothing;
	struct cgroup *it = allot(sizeof(*it)),
		      *parent = nr_cgroups ? cgroup_numbered(number()) : NULL;

	all_cgroups = grow(all_cgroups, ++nr_cgroups * sizeof(it));
	all_cgroups[nr_cgroups - 1] = it;
	it->kn->id = nr_cgroups;
	it->level = parent ? parent->level + 1 : 0;
	it->self = (struct cgroup_subsys_state){.cgroup = it,
						.parent = parent ? &parent->self : &nothing};
	it->subsys[0] = parent ? NULL : &it->self;
	it->set = (struct css_set){it, {parent ? parent->set.subsys[0] : &it->self}};
}

/* Gives a cgroup the cpu controller, which its parent must have, with a weight, a quota and a
 * period. */
static void control_cgroup(void)
{
	struct cgroup *it = cgroup_numbered(number());
	struct task_group___tt *group = (void *)&it->self;
	struct scx_cgroup_init_args args = {.weight = 100};

	group->shares = number_below(1 << 20) << 10;
	group->cfs_bandwidth.quota = number() ?: ~0ULL;
	group->cfs_bandwidth.period = number();
	if (it->subsys[0])
		return;
	it->subsys[0] = &it->self;
	trimtab_cgroup_init(it, &args);
	for (u32 i = 1; i < nr_cgroups; i++) {
		struct cgroup *below = all_cgroups[i];

		below->set.subsys[0] =
			below->subsys[0] ?: below->self.parent->cgroup->set.subsys[0];
	}
	for (u32 pid = 0; pid < nr_pids; pid++) {
		if (by_pid[pid])
			trimtab_cgroup_move(by_pid[pid], NULL, NULL);
	}
}

static void set_rule(void)
{
	u64 id = number();
	struct tt_rule rule;

	read_words(&rule, sizeof(rule));
	bpf_map_update_elem(&sched_rules, &id, &rule, 0);
	settings_at(0)->rules_revision++;
	settings_at(0)->watch_cgroups = 1;
	new_generation();
}

static void commit_plan(void)
{
	struct tt_commit_args args = {.slot = number_below(TT_PLAN_SLOTS),
				      .expected = TT_PLAN_SLOTS};

	read_words(plan_at(args.slot), sizeof(struct tt_plan));
	for (u32 i = 0; i < TT_MAX_MATCHES && has_more(); i++)
		read_words(&matches_at(args.slot)->all[i], sizeof(struct tt_match));
	if (trimtab_commit(&args))
		fail("the scheduler did not take a plan");
}

static void kick_cpus(void)
{
	struct tt_kick_args args;

	read_words(&args, sizeof(args));
	trimtab_kick(&args);
}

/* Has the engine hear of every task that waits for it. */
static void list_tasks(void)
{
	for (u32 pid = 0; pid < nr_pids; pid++)
		trimtab_brief(&(struct bpf_iter__task){{{&ring}}, by_pid[pid]});
	ring->woken = true;
}

static void validate_txn(void)
{
	struct tt_validate_args args = {};

	read_words(&args.txn, sizeof(args.txn));
	printf("%d\n", trimtab_validate(&args));
}

static void stage_txn(void)
{
	bool now = number();
	struct tt_mailbox *mailbox;
	struct tt_stage *stage;
	struct tt_txn txn;

	read_words(&txn, sizeof(txn));
	mailbox = mailbox_of(txn.cpu) ?: (fail("no such CPU"), NULL);
	stage = now ? &mailbox->now : &mailbox->next;
	stage->txns[stage->head++ % TT_STAGE_DEPTH] = txn;
	if (now || mailbox->idle)
		scx_bpf_kick_cpu(txn.cpu, SCX_KICK_PREEMPT);
}

/* Makes the next task, which has no script and has not begun. */
static void make_task(void)
{
	struct task_struct *p = allot(sizeof(*p));
	char process[sizeof(p->comm)];
	s32 cpu;

	p->pid = p->thread_pid->numbers[0].nr = nr_pids ?: 1;
	nr_pids = p->pid + 1;
	if (!(p->pid & (p->pid - 1))) {
		all_tasks = grow(all_tasks, 2 * p->pid * sizeof(p));
		by_pid = grow(by_pid, 2 * p->pid * sizeof(p));
	}
	all_tasks[p->pid] = p;
	all_tasks[0] = by_pid[0] = by_pid[p->pid] = NULL;
	p->tgid = number();
	p->cgroups = &cgroup_numbered(number())->set;
	p->prio = p->static_prio = number_below(140);
	p->scx.weight = number();
	p->policy = number();
	p->real_cred->euid.val = number();
	p->flags = number() ? PF_KTHREAD : 0;
	p->mm = p->flags ? NULL : p;
	read_words(p->comm, sizeof(p->comm));
	read_words(process, sizeof(process));
	p->group_leader = p;
	if (memcmp(process, p->comm, sizeof(process)) || p->tgid != p->pid) {
		p->group_leader = allot(sizeof(*p));
		memcpy(p->group_leader->comm, process, sizeof(process));
	}
	EACH_WORD(word)
		p->cpus_ptr->bits[word] = number() & online_cpus.bits[word];
	p->nr_cpus_allowed = bpf_cpumask_weight(p->cpus_ptr);
	cpu = bpf_cpumask_any_and_distribute(p->cpus_ptr, &online_cpus);
	p->thread_info.cpu = cpu < nr_cpus ? cpu : (fail("a task may run on no CPU"), 0);
	p->__state = ASLEEP;
	p->script = allot(sizeof(*p->script));
}

static void extend_script(void)
{
	struct script *script = task_numbered(number())->script;

	while (has_more()) {
		if (script->length == script->room) {
			script->room = 2 * script->room + 4;
			script->steps = grow(script->steps, script->room * sizeof(u64));
		}
		script->steps[script->length++] = number();
	}
}

/* Has a task take a step of those that need no CPU, before it begins. */
static void prepare_task(void)
{
	struct task_struct *p = task_numbered(number());
	u64 step = number();

	act(p, step & 0xff, step >> 8);
}

static void start_task(void)
{
	struct task_struct *p = task_numbered(number());
	u64 at = number();

	p->script->timed = true;
	appoint(MAX(at, clock_now), interrupt, p);
}

/* From now on the policy's steps are those of this task, which is one of Trimtab's own. */
static void appoint_engine(void)
{
	engine = task_numbered(number());
	own_process = engine->tgid;
	own_priority = engine->static_prio;
	begin_task(engine, false);
}

static void call_policy(u64 delay)
{
	if (ring->woken && engine) {
		/* The kernel wakes it from an interrupt of its own. */
		on_cpus[this_cpu]->thread_info.preempt.count = HARDIRQ_BITS;
		if (!engine->script->wakeups)
			post(engine, 0);
		on_cpus[this_cpu]->thread_info.preempt.count = 0;
	} else if (ring->woken) {
		engine_due = MIN(engine_due, clock_now + delay);
	}
	ring->woken = false;
}

/* At each moment tasks come first, then the policy, then the CPUs. */
static void advance_to(u64 end)
{
	for (stops = 0;;) {
		u64 next;

		while (agenda[0].at <= clock_now)
			keep_appointment();
		if (engine_due <= clock_now) {
			ring->woken = true;
			engine_due = ~0ULL;
		}
		call_policy(0);
		stops |= engine_due <= clock_now ? TO_DECIDE : 0;
		if (stops)
			return;
		next = settle_cpus() ? agenda[0].at : MIN(agenda[0].at, clock_now + USEC);
		if (ring->woken) {
			call_policy(ENGINE_DELAY);
			next = engine ? clock_now : next;
		}
		if (clock_now >= end && next > clock_now)
			return;
		clock_now = MIN(MIN(next, engine_due), MAX(end, clock_now));
	}
}

/*
 * Runs up to a time, or to the policy's next step, which may be asked for at another time. The
 * reply has the time, why it stopped, whether the built-in plan has taken over and 1 + the engine's
 * CPU. For a step, how full each stage is follows, and then the ring.
 */
static void run_machine(void)
{
	static u64 heard_due = ~0ULL;
	u64 end = number(), asked = number();
	struct tt_enclave *e = enclave_at(0);

	engine_due = MIN(asked, heard_due);
	advance_to(end);
	heard_due = stops & TO_DECIDE || engine_due == asked ? ~0ULL : engine_due;
	EACH_CPU(cpu)
		update_current(cpu);
	printf("%llu %u %u %u ", clock_now, stops, e->slot == TT_FALLBACK_SLOT,
	       engine ? cpu_of(engine) + 1 : 0);
	if (stops & TO_DECIDE) {
		EACH_CPU(cpu) {
			struct tt_mailbox *it = mailbox_of(cpu);

			printf("%u %u ", it->next.head - it->next.tail,
			       it->now.head - it->now.tail);
		}
		print_words(ring->values, ring->length);
		ring->length = e->engine_awake = e->urgent = 0;
		e->heartbeat++;
	}
	putchar('\n');
}

static void tell_of_task(void)
{
	struct task_struct *p = task_numbered(number());

	printf("%llu %llu %llu\n", p->se.sum_exec_runtime, p->script->finished_at, p->longest_wait);
}

static void tell_of_cpus(void)
{
	EACH_CPU(cpu)
		printf("%u ", on_cpus[cpu]->pid);
	putchar('\n');
}

/* The totals of so many classes. */
static void tell_of_classes(void)
{
	u32 words = number_below(TT_MAX_CLASSES + 1) * sizeof(struct tt_class_stats) / 8;

	for (u32 word = 0; word < words; word++) {
		u64 total = 0;

		EACH_CPU(cpu)
			total += ((u64 *)stats_of(cpu)->classes)[word];
		printf("%llu ", total);
	}
	putchar('\n');
}

/* Counts the waits that are not over as far as they have come. */
static void end_waits(void)
{
	for (u32 pid = 0; pid < nr_pids; pid++) {
		if (by_pid[pid] && by_pid[pid]->waiting_since)
			end_wait(by_pid[pid]);
	}
}

static void tell_of_cgroup(void)
{
	struct cgroup *it = cgroup_numbered(number());

	printf("%llu %llu ", it->runtime, it->waited);
	print_words(it->waits, sizeof(it->waits));
	putchar('\n');
}

static const struct {
	const char *name;
	void (*obey)(void);
} commands[] = {
	{"run", run_machine},       {"stage", stage_txn},
	{"validate", validate_txn}, {"classes", tell_of_classes},
	{"plan", commit_plan},      {"kick", kick_cpus},
	{"task", make_task},        {"steps", extend_script},
	{"start", start_task},      {"prepare", prepare_task},
	{"engine", appoint_engine}, {"list", list_tasks},
	{"cgroup", make_cgroup},    {"control", control_cgroup},
	{"rule", set_rule},         {"task?", tell_of_task},
	{"cpus?", tell_of_cpus},    {"cgroup?", tell_of_cgroup},
	{"end", end_waits},         {"boot", boot},
	{"regroup", regroup},
};

/* Serves standard input to its end. */
int trimtab_machine(void)
{
	const size_t count = sizeof(commands) / sizeof(*commands);
	char *line = NULL;
	size_t room = 0;

	while (getline(&line, &room, stdin) > 0) {
		size_t length = strcspn(line, " \n"), i = 0;

		while (i < count &&
		       (strncmp(line, commands[i].name, length) || commands[i].name[length]))
			i++;
		if (i == count || (commands[i].obey == boot) != !runqueues)
			fail("no such command, or not now");
		unread = line + length;
		commands[i].obey();
		fflush(stdout);
	}
	return 0;
}
