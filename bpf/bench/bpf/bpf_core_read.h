/* SPDX-License-Identifier: GPL-2.0-only */
/* In place of libbpf's: here every structure is as it was compiled, and every pointer can be read.
 */
#pragma once

#define FOURTH(a, b, c, d, ...) d
#define READ1(from, a) ((from)->a)
#define READ2(from, a, b) ((from)->a->b)
#define READ3(from, a, b, c) ((from)->a->b->c)
#define BPF_CORE_READ(from, ...) FOURTH(__VA_ARGS__, READ3, READ2, READ1, )(from, __VA_ARGS__)
#define BPF_CORE_READ_BITFIELD_PROBED READ1

/* With one argument, the field is one of the task p. */
#define OFFSET_IN_TASK(field) ((char *)&(field) - (char *)p)
#define bpf_core_field_offset(...) FOURTH(__VA_ARGS__, , offsetof, OFFSET_IN_TASK, )(__VA_ARGS__)

#define bpf_core_cast(pointer, type) ((type *)(pointer))
#define bpf_core_enum_value(type, value) (value)
#define bpf_core_field_exists(field) true
#define bpf_core_type_exists(type) false
#define bpf_core_type_size(type) sizeof(type)
