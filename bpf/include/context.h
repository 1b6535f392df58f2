/* SPDX-License-Identifier: GPL-2.0-only */
/* What a CPU and its task are in the middle of. Each architecture keeps that in its own way. */
#pragma once

/* In the preemption count: serving a softirq, and serving a hardirq or an NMI. */
#define SOFTIRQ_BIT 0x100
#define HARDIRQ_BITS 0xff0000

#ifdef __TARGET_ARCH_x86
/* Linux 6.12 keeps the count in this. */
struct pcpu_hot___tt {
	int preempt_count;
} __attribute__((preserve_access_index));

extern const struct pcpu_hot___tt pcpu_hot __ksym __weak;
extern const int __preempt_count __ksym __weak;
#endif

/* Where the kernel does not show its count, this is that of a hardirq. */
static __always_inline u32 preemption_count(void)
{
#if defined(__TARGET_ARCH_x86)
	if (bpf_ksym_exists(&__preempt_count))
		return *(int *)bpf_this_cpu_ptr(&__preempt_count);
	if (!bpf_core_field_exists(pcpu_hot.preempt_count) || !bpf_ksym_exists(&pcpu_hot))
		return HARDIRQ_BITS;
	return ((struct pcpu_hot___tt *)bpf_this_cpu_ptr(&pcpu_hot))->preempt_count;
#elif defined(__TARGET_ARCH_arm64)
	return bpf_get_current_task_btf()->thread_info.preempt.count;
#else
	return HARDIRQ_BITS;
#endif
}

static __always_inline bool in_interrupt(void)
{
	return preemption_count() & (SOFTIRQ_BIT | HARDIRQ_BITS);
}

static __always_inline struct pt_regs *registers_of(struct task_struct *p)
{
	return (struct pt_regs *)bpf_task_pt_regs(p);
}

/* The system call that a task is in, and its first four arguments. */
#if defined(__TARGET_ARCH_x86)
#define CALL_NUMBER(regs) ((s32)(regs)->orig_ax)
#define CALL_ARG0(regs) ((regs)->di)
#define CALL_ARG1(regs) ((regs)->si)
#define CALL_ARG2(regs) ((regs)->dx)
#define CALL_ARG3(regs) ((regs)->r10)
#define CALL(on_x86, on_arm64) (on_x86)
#elif defined(__TARGET_ARCH_arm64)
#define CALL_NUMBER(regs) ((s32)(regs)->syscallno)
#define CALL_ARG0(regs) ((regs)->orig_x0)
#define CALL_ARG1(of) ((of)->regs[1])
#define CALL_ARG2(of) ((of)->regs[2])
#define CALL_ARG3(of) ((of)->regs[3])
#define CALL(on_x86, on_arm64) (on_arm64)
#else
#define CALL_NUMBER(regs) ((regs) ? -1 : -1)
#define CALL_ARG0(regs) 0
#define CALL_ARG1(regs) 0
#define CALL_ARG2(regs) 0
#define CALL_ARG3(regs) 0
#define CALL(on_x86, on_arm64) (on_x86)
#endif

#define CALL_FUTEX CALL(202, 98)
#define CALL_CLOCK_NANOSLEEP CALL(230, 115)

/* write, writev, sendfile, sendto, sendmsg, sendmmsg, connect, shutdown and close. */
static __always_inline bool is_sending(s32 call)
{
	return call == CALL(1, 64) || call == CALL(20, 66) || call == CALL(40, 71) ||
	       call == CALL(44, 206) || call == CALL(46, 211) || call == CALL(307, 269) ||
	       call == CALL(42, 203) || call == CALL(48, 210) || call == CALL(3, 57);
}

/*
 * The task that makes a wake-up on this CPU, or 0 for an interrupt. A packet to the same host is
 * delivered by a softirq inside its sender's system call, and counts as the sender's doing.
 */
static __always_inline u32 waker_pid(void)
{
	struct task_struct *current = bpf_get_current_task_btf();
	u32 count = preemption_count();

	if (count & HARDIRQ_BITS)
		return 0;
	if ((count & SOFTIRQ_BIT) &&
	    (!current->mm || !is_sending(CALL_NUMBER(registers_of(current)))))
		return 0;
	return current->pid;
}
