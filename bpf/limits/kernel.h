/* SPDX-License-Identifier: GPL-2.0-only */
/* The few fields that the limits program reads, which vmlinux.h need not have. */
#pragma once

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct hrtimer___tt {
	s64 _softexpires;
};

struct cfs_bandwidth___tt {
	s64 period;
	u64 quota;
	u64 runtime;      /* what is left of this period's quota */
	u64 runtime_snap; /* what there was at the last refill */
	struct hrtimer___tt period_timer;
	struct list_head throttled_cfs_rq;
};

struct task_group___tt {
	struct cgroup_subsys_state css;
	struct cfs_bandwidth___tt cfs_bandwidth;
};

struct cfs_rq___tt {
	struct task_group___tt *tg;
};

struct page_counter___tt {
	atomic_long_t usage;
	unsigned long high;
	unsigned long max;
	struct page_counter___tt *parent;
};

struct mem_cgroup___tt {
	struct cgroup_subsys_state css;
	struct page_counter___tt memory;
};

#pragma clang attribute pop

enum cgroup_subsys_id___tt {
	cpu_cgrp_id___tt,
	memory_cgrp_id___tt,
};

#define OUTER(pointer, type, field)                                                                \
	((type *)((void *)(pointer) - bpf_core_field_offset(type, field)))

extern struct cgroup *bpf_cgroup_from_id(u64 id) __ksym;
extern void bpf_cgroup_release(struct cgroup *cgroup) __ksym;

/* The same address as a number, on which the verifier allows any arithmetic. */
static __always_inline void *untyped(void *pointer)
{
	void *number = NULL;

	bpf_probe_read_kernel(&number, sizeof(number), &pointer);
	return number;
}

/* A controller's state in a cgroup, or NULL if it is not enabled there. */
static __always_inline void *css_in(struct cgroup *cgroup, u32 controller)
{
	void *css = NULL;

	bpf_probe_read_kernel(&css, sizeof(css),
			      (void *)BPF_CORE_READ(cgroup, self.cgroup) +
				      bpf_core_field_offset(struct cgroup, subsys) +
				      controller * sizeof(css));
	return css;
}

#define CSS_IN(cgroup, name)                                                                       \
	(bpf_core_enum_value_exists(enum cgroup_subsys_id___tt, name)                              \
		 ? css_in(cgroup, bpf_core_enum_value(enum cgroup_subsys_id___tt, name))           \
		 : NULL)
