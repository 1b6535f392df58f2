/* SPDX-License-Identifier: GPL-2.0-only */
/* What BPF and the host both read for warm. The rules of ../include/abi.h hold here. */
#pragma once

#include "../include/abi.h"

#define TT_MAX_TARGETS 1024
/* What reaches a target after this long with nothing is a new call. */
#define TT_QUIET_NS 300000000

struct tt_target {
	u64 id;        /* its cgroup's, or 0 in a free slot */
	u64 expect_ns; /* until when a call is expected */
	/* BPF's. */
	u64 heard_ns;
	u64 windows; /* connections that began with a remembered window */
};

struct tt_call {
	u64 id;
	u64 at_ns;
};

/* Where a target has connected to. An IPv4 address is in the last word. */
struct tt_peer {
	u64 id;
	u32 address[4];
	u32 port;
	u32 family;
};

struct tt_window {
	u64 at_ns;
	u64 segments;
};
