/* SPDX-License-Identifier: GPL-2.0-only */
/* In place of scx's: the words that the scheduler is written in, for an ordinary C compiler. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../include/abi.h"

/* kernel.h lays out a task's registers and its preemption count as that architecture does. */
#define __TARGET_ARCH_arm64
#define FIXED static
#define SEC(name)
#undef __always_inline
#define __always_inline inline
#define __noinline static
#define __arg_nonnull
#define __arg_trusted
#define __kptr
#define __ksym
#define __weak
#define preserve_access_index unused

#define __uint(name, value) int(*name)[(value) + 1]
#define __type(name, type) typeof(type) *name
#define __array(name, type) typeof(type) *name[1]

#define BPF_PROG(name, ...) name(__VA_ARGS__)
#define BPF_STRUCT_OPS BPF_PROG
#define BPF_STRUCT_OPS_SLEEPABLE BPF_PROG
#define SCX_OPS_DEFINE(name, ...) extern int name

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define barrier_var(variable) ((void)(variable))
#define bpf_ksym_exists(symbol) false
#define bpf_for(i, from, to) for (i = (from); (s32)i < (s32)(to); i++)
#define bpf_repeat(count) for (u32 turn__ = 0; turn__ < (count); turn__++)
#define BPF_FOR_EACH_ITER (&iterator__)
#define bpf_for_each(kind, p, queue, flags)                                                        \
	for (struct bpf_iter_scx_dsq iterator__ = iterate(queue, flags); (p = step(&iterator__));)

#define time_before(a, b) ((s64)((a) - (b)) < 0)
#define time_before_eq(a, b) ((s64)((a) - (b)) <= 0)

static inline s64 time_delta(u64 after, u64 before)
{
	return time_before(before, after) ? after - before : 0;
}

#include "../kernel.h"
#include "../maps.h"
#include "../agenda.h"
#include "../cpus.h"
#include "../queues.h"
