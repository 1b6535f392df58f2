/* SPDX-License-Identifier: GPL-2.0-only */
/* The histogram of waits that abi.h describes. */
#pragma once

/* Two bits for each value up to 31: its octave, counting from that of 4. */
#define OCTAVES 0xaaaaaaaa55550000ULL

/* Every dispatch comes here, so short waits take few steps. */
__noinline u32 wait_bucket(u64 ns)
{
	u64 scaled = ns >> (TT_WAIT_SHIFT - 2);
	u32 octave = 0, last;

	if (scaled < 4)
		return 0;
	if (scaled >= 4ULL << (TT_WAIT_BUCKETS / 4))
		return TT_WAIT_BUCKETS - 1;
#pragma nounroll
	for (; scaled >= 32 && octave < TT_WAIT_BUCKETS / 4; octave += 3)
		scaled >>= 3;
	last = (OCTAVES >> 2 * (scaled & 31)) & 3;
	return (octave + last) * 4 + ((scaled >> last) & 3);
}
