/* SPDX-License-Identifier: GPL-2.0-only */
/* The histogram of waits that abi.h describes. */
#pragma once

__noinline u32 wait_bucket(u64 ns)
{
	u64 scaled = ns >> (TT_WAIT_SHIFT - 2);
	u32 octave = 0;

	if (scaled < 4)
		return 0;
	if (scaled >= 4ULL << (TT_WAIT_BUCKETS / 4))
		return TT_WAIT_BUCKETS - 1;
#pragma unroll
	for (u32 step = 16; step; step /= 2) {
		if (scaled >= 4ULL << step) {
			scaled >>= step;
			octave += step;
		}
	}
	return octave * 4 + (scaled & 3);
}
