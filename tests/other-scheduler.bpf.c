/* SPDX-License-Identifier: GPL-2.0-only */
/* Someone else's scheduler. With no callbacks, the kernel runs its own global queue under this
 * name. */

struct sched_ext_ops {
	char name[128];
};

char _license[] __attribute__((section("license"))) = "GPL";

struct sched_ext_ops other __attribute__((section(".struct_ops.link"))) = {.name = "someone_else"};
