/* SPDX-License-Identifier: GPL-2.0-only */
/* As much of the kernel's types as the scheduler reads, and the helpers that only read them. */
#pragma once

#define PF_EXITING 0x4
#define PF_KTHREAD 0x200000
#define IPPROTO_TCP 6
#define IPPROTO_UDP 17
#define CLOCK_MONOTONIC 1

#define SCX_DSQ_LOCAL (1ULL << 63)
#define SCX_DSQ_LOCAL_ON (3ULL << 62)
#define SCX_DSQ_ITER_REV 1
#define SCX_SLICE_INF (~0ULL)
#define SCX_TASK_QUEUED 1
#define SCX_EXIT_UNREG_KERN 1
#define SCX_ECODE_ACT_RESTART 1

enum {
	SCX_ENQ_WAKEUP = 1,
	SCX_ENQ_HEAD = 2,
	SCX_ENQ_PREEMPT = 4,
	SCX_ENQ_LAST = 8
};
enum {
	SCX_WAKE_FORK = 1,
	SCX_WAKE_SYNC = 2
};
enum {
	SCX_KICK_IDLE = 1,
	SCX_KICK_PREEMPT = 2
};
enum cgroup_subsys_id {
	cpu_cgrp_id
};

struct cpumask {
	u64 bits[TT_CPU_WORDS];
};

#define bpf_cpumask cpumask

struct cgroup_subsys_state {
	u64 task_group[4]; /* the scheduler reads that at the same address */
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};

struct css_set {
	struct cgroup *dfl_cgrp;
	struct cgroup_subsys_state *subsys[1];
};

struct cgroup {
	struct cgroup_subsys_state self;
	struct cgroup_subsys_state *subsys[1];
	struct {
		u64 id;
	} kn[1];
	int level;
	/* The bench's own. */
	struct css_set set;
	u64 runtime;
	u64 waited;
	u64 waits[TT_WAIT_BUCKETS];
};

struct upid {
	int nr;
};

struct pid {
	u32 level;
	struct upid numbers[1];
};

struct time_namespace {
	struct {
		struct {
			s64 tv_sec, tv_nsec;
		} monotonic;
	} offsets;
};

struct nsproxy {
	struct time_namespace *time_ns;
};

struct pt_regs {
	u64 regs[4];
	u64 orig_x0;
	s32 syscallno;
};

struct sock {
	struct {
		u32 skc_hash;
		u16 skc_family, skc_num, skc_dport;
	} __sk_common;
	u32 sk_max_ack_backlog;
	u16 sk_protocol;
	u8 sk_userlocks;
};

struct tcp_sock {
	struct sock sock;
	u32 write_seq;
};

struct task_struct {
	struct {
		u32 cpu;
		struct {
			u32 count;
		} preempt;
	} thread_info;
	u32 __state;
	u32 flags;
	u32 pid;
	u32 tgid;
	u32 policy;
	s32 prio;
	s32 static_prio;
	u32 nr_cpus_allowed;
	u8 on_cpu;
	u8 migration_disabled;
	u8 in_iowait;
	u64 jobctl;
	char comm[16] __attribute__((aligned(8)));
	struct {
		u64 sum_exec_runtime;
		struct {
			struct {
				u64 clock;
			} *rq;
		} *cfs_rq;
	} se;
	struct {
		u64 pcount;
	} sched_info;
	struct {
		u64 slice, dsq_vtime;
		u32 flags, weight;
	} scx;
	struct {
		u32 flags, nr_threads;
	} signal[1];
	struct {
		struct {
			u32 val;
		} euid;
	} real_cred[1];
	struct pid thread_pid[1];
	struct cpumask cpus_ptr[1];
	struct task_struct *group_leader;
	struct css_set *cgroups;
	struct nsproxy *nsproxy;
	void *mm;

	/* The bench's own. */
	struct pt_regs registers;
	void *storage;
	struct queue *queue;
	struct task_struct *earlier, *later;
	u64 waiting_since; /* 0 unless it waits for a CPU */
	u64 longest_wait;
	u64 left; /* of its present burst */
	struct script *script;
};

struct scx_cpu_release_args;

struct scx_init_task_args {
	bool fork;
};

struct scx_cgroup_init_args {
	u32 weight;
};

struct scx_exit_info {
	u32 kind;
	u64 exit_code;
	char *reason, *msg, *dump;
};

struct bpf_iter__task {
	struct {
		void *seq;
	} meta[1];
	struct task_struct *task;
};

static u64 clock_now;
static u32 this_cpu;
static struct task_struct *on_cpus[TT_MAX_CPUS];
static struct task_struct **by_pid;
static u32 nr_pids;

static void fail(const char *cause)
{
	fprintf(stderr, "the bench's machine: %s\n", cause);
	exit(1);
}

static void *grow(void *memory, size_t bytes)
{
	return realloc(memory, bytes) ?: (fail("out of memory"), NULL);
}

static void *allot(size_t bytes)
{
	return calloc(1, bytes) ?: (fail("out of memory"), NULL);
}

#define scx_bpf_now() clock_now
#define bpf_ktime_get_ns() clock_now
#define bpf_get_smp_processor_id() this_cpu
#define bpf_get_current_task_btf() on_cpus[this_cpu]
#define bpf_get_current_pid_tgid() on_cpus[this_cpu]->pid
#define bpf_get_prandom_u32() ((u32)rand())
#define bpf_task_pt_regs(p) (&(p)->registers)
#define bpf_task_release(p) ((void)(p))
#define bpf_rcu_read_lock()
#define bpf_rcu_read_unlock()
#define bpf_probe_read_kernel(into, bytes, from) memcpy(into, from, bytes)
#define bpf_probe_read_user bpf_probe_read_kernel
#define bpf_probe_read_kernel_str(into, bytes, from) snprintf(into, bytes, "%s", from)
#define scx_bpf_cpuperf_cap(cpu) 1024
#define scx_bpf_cpuperf_cur(cpu) 1024
#define scx_bpf_cpuperf_set(cpu, level) ((void)(level))
#define scx_bpf_task_set_slice(p, ns) ((p)->scx.slice = (ns))

static struct task_struct *bpf_task_from_pid(u32 pid)
{
	return pid < nr_pids ? by_pid[pid] : NULL;
}

struct task_struct *bpf_task_from_vpid(s32 pid)
{
	return bpf_task_from_pid(pid);
}
