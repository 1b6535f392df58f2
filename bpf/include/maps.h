/* SPDX-License-Identifier: GPL-2.0-only */
/* Declares a map in one line. */
#pragma once

#define MAP(name, kind, flags, entries, key_type, value_type)                                      \
	struct {                                                                                   \
		__uint(type, kind);                                                                \
		__uint(map_flags, flags);                                                          \
		__uint(max_entries, entries);                                                      \
		__type(key, key_type);                                                             \
		__type(value, value_type);                                                         \
	} name SEC(".maps")

#define ARRAY(name, value_type, entries, flags)                                                    \
	MAP(name, BPF_MAP_TYPE_ARRAY, flags, entries, u32, value_type)
