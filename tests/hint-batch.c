/* Spins in the batch class, by way of the C header. */
#include <stdio.h>

#include "trimtab_hint.h"

int main(void)
{
	struct trimtab_hints hints;
	struct trimtab_hint *hint;

	if (trimtab_hints_connect(&hints) || !(hint = trimtab_hint_open(&hints)))
		return 1;
	puts("ready");
	fflush(stdout);
	for (;;) {
		trimtab_hint_set(hint, TRIMTAB_BATCH);
		for (unsigned turn = 0; turn < 1000000; turn++)
			__asm__ volatile("");
	}
}
