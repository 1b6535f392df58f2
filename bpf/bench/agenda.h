/* SPDX-License-Identifier: GPL-2.0-only */
/* What is to happen, earliest first, and BPF's timers on top of that. */
#pragma once

struct appointment {
	u64 at;
	u64 serial; /* those of one moment come in the order in which they were made */
	void (*happen)(void *subject, u64 serial);
	void *subject;
};

/* A binary heap. */
static struct appointment *agenda;
static size_t agenda_length, agenda_room;
static u64 last_serial;

static inline bool comes_first(const struct appointment *a, const struct appointment *b)
{
	return a->at != b->at ? a->at < b->at : a->serial < b->serial;
}

/* Returns its serial. To cancel one, its subject forgets that. */
static u64 appoint(u64 at, void (*happen)(void *, u64), void *subject)
{
	struct appointment new = {at, ++last_serial, happen, subject};
	size_t hole = agenda_length++;

	if (agenda_length > agenda_room) {
		agenda_room = 2 * agenda_length;
		agenda = grow(agenda, agenda_room * sizeof(*agenda));
	}
	for (; hole && comes_first(&new, &agenda[(hole - 1) / 2]); hole = (hole - 1) / 2)
		agenda[hole] = agenda[(hole - 1) / 2];
	agenda[hole] = new;
	return new.serial;
}

static void keep_appointment(void)
{
	struct appointment first = agenda[0], last = agenda[--agenda_length];
	size_t hole = 0, child;

	for (; (child = 2 * hole + 1) < agenda_length; hole = child) {
		child += child + 1 < agenda_length &&
			 comes_first(&agenda[child + 1], &agenda[child]);
		if (comes_first(&last, &agenda[child]))
			break;
		agenda[hole] = agenda[child];
	}
	agenda[hole] = last;
	first.happen(first.subject, first.serial);
}

struct timer_slot;

/* It is all of a value of an array. */
struct bpf_timer {
	int (*callback)(void *map, u32 *key, struct timer_slot *value);
	u64 serial;
	u32 key;
	u32 cpu;
};

static int bpf_timer_init(struct bpf_timer *timer, void *declaration, u64 clock)
{
	timer->key = timer - (struct bpf_timer *)MAP_AT(declaration)->values;
	return 0;
}

#define bpf_timer_set_callback(timer, function) ((timer)->callback = (function), 0)

static void fire_timer(void *subject, u64 serial)
{
	struct bpf_timer *timer = subject;

	this_cpu = timer->cpu;
	if (timer->serial == serial)
		timer->callback(NULL, &timer->key, subject);
}

static void bpf_timer_start(struct bpf_timer *timer, u64 delay, u64 flags)
{
	timer->cpu = this_cpu;
	timer->serial = appoint(clock_now + delay, fire_timer, timer);
}
