/* SPDX-License-Identifier: GPL-2.0-only */
/* What BPF and the host both read for steer. The rules of ../include/abi.h hold here. */
#pragma once

#include "../include/abi.h"

#define TT_MAX_SERVICES 64
/* Of each service. A backend's slot is its service's times this, plus its place there. */
#define TT_MAX_BACKENDS 64
#define TT_BACKEND_SLOTS (TT_MAX_SERVICES * TT_MAX_BACKENDS)

#define TT_TAKES_IPV4 1
#define TT_TAKES_IPV6 2

/* An IPv4 address is mapped into IPv6. Either kind's address of zeros stands for all of that kind.
 */
struct tt_address {
	u8 bytes[16];
	u32 port;
};

enum tt_method {
	TT_METHOD_LEAST,
	TT_METHOD_HASH,
};

struct tt_service {
	u32 method;
	u32 places;   /* none from this one on has a backend */
	u64 unserved; /* BPF's: connections for which there was no backend */
};

struct tt_backend {
	u64 key; /* for hashing */
	u32 listener;
	u32 weight;
	u32 takes; /* 0 if it is drained or gone */
	u32 stalled;
	u64 connections; /* BPF's */
};

/* A listening socket, which may be a backend of several services. */
struct tt_listener {
	u64 id;
	/* BPF's. */
	u64 opened;
	u64 closed;
};

/* On a listening socket, and so on each connection that it makes. */
struct tt_origin {
	u64 id;
	u32 listener;
	u32 counted;
};
