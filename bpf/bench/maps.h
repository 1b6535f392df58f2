/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * BPF's maps. The first word of a map's declaration points to one of these, or is NULL for a map
 * that the bench leaves empty. A map of maps holds such words, so its values can be looked in too.
 */
#pragma once

enum {
	BPF_MAP_TYPE_ARRAY,
	BPF_MAP_TYPE_ARRAY_OF_MAPS,
	BPF_MAP_TYPE_HASH,
	BPF_MAP_TYPE_HASH_OF_MAPS,
	BPF_MAP_TYPE_QUEUE,
	BPF_MAP_TYPE_RINGBUF,
	BPF_MAP_TYPE_TASK_STORAGE,
};

enum {
	BPF_F_MMAPABLE,
	BPF_F_NO_PREALLOC,
	BPF_F_TIMER_CPU_PIN,
	BPF_LOCAL_STORAGE_GET_F_CREATE
};
enum {
	BPF_RB_NO_WAKEUP,
	BPF_RB_FORCE_WAKEUP
};

#define BUCKETS 4096

struct entry {
	struct entry *next;
	u64 key;
	u64 value[];
};

struct map {
	u32 type;
	u32 key_size;
	u32 value_size;
	u32 entries;
	char *values;
	struct entry **buckets;
	u32 head, length; /* of a queue; a ring's length is in bytes */
	bool woken;       /* a ring's reader */
};

#define MAP_AT(declaration) (*(struct map **)(declaration))

static struct map *make_map(u32 type, u32 key_size, u32 value_size, u32 entries)
{
	struct map *map = allot(sizeof(*map));

	*map = (struct map){type, key_size, value_size, entries};
	if (type == BPF_MAP_TYPE_HASH)
		map->buckets = allot(BUCKETS * sizeof(*map->buckets));
	else
		map->values = allot((size_t)value_size * entries + 1);
	return map;
}

/* Where a hash map has a key's entry, or would have it. */
static struct entry **find_entry(struct map *map, const void *key, u64 *word)
{
	struct entry **link;

	*word = 0;
	memcpy(word, key, map->key_size);
	link = &map->buckets[*word * 0x9e3779b97f4a7c15ULL >> 52];
	while (*link && (*link)->key != *word)
		link = &(*link)->next;
	return link;
}

static inline void *bpf_map_lookup_elem(void *declaration, const void *key)
{
	struct map *map = MAP_AT(declaration);
	struct entry *entry;
	u64 word;

	if (!map)
		return NULL;
	if (map->type == BPF_MAP_TYPE_ARRAY)
		return *(u32 *)key < map->entries
			       ? map->values + (size_t)map->value_size * *(u32 *)key
			       : NULL;
	entry = *find_entry(map, key, &word);
	return entry ? entry->value : NULL;
}

static int bpf_map_update_elem(void *declaration, const void *key, const void *value, u64 flags)
{
	struct map *map = MAP_AT(declaration);
	u64 word;
	struct entry **link = find_entry(map, key, &word);

	*link = *link ?: allot(sizeof(**link) + map->value_size);
	(*link)->key = word;
	memcpy((*link)->value, value, map->value_size);
	return 0;
}

static void bpf_map_delete_elem(void *declaration, const void *key)
{
	u64 word;
	struct entry **link = find_entry(MAP_AT(declaration), key, &word), *entry = *link;

	if (entry)
		*link = entry->next;
	free(entry);
}

static void bpf_map_push_elem(void *declaration, const u32 *value, u64 flags)
{
	struct map *map = MAP_AT(declaration);

	if (map->length < map->entries)
		((u32 *)map->values)[(map->head + map->length++) % map->entries] = *value;
}

static int bpf_map_pop_elem(void *declaration, u32 *value)
{
	struct map *map = MAP_AT(declaration);

	if (!map->length)
		return -ENOENT;
	*value = ((u32 *)map->values)[map->head];
	map->head = (map->head + 1) % map->entries;
	map->length--;
	return 0;
}

/* Each record follows a word with its size. A ring grows where BPF's would overflow. */
static void *bpf_ringbuf_reserve(void *declaration, u64 size, u64 flags)
{
	struct map *ring = MAP_AT(declaration);
	u64 *record;

	if (ring->length + 8 + size > ring->entries) {
		ring->entries = 2 * (ring->length + 8 + size);
		ring->values = grow(ring->values, ring->entries);
	}
	record = (u64 *)(ring->values + ring->length);
	*record = size;
	ring->length += 8 + size;
	return record + 1;
}

#define bpf_ringbuf_submit(record, flags) ((void)(record))
#define bpf_seq_write(ring, record, size) memcpy(bpf_ringbuf_reserve(ring, size, 0), record, size)

/* What is written this way carries nothing that the bench reads. */
static int bpf_ringbuf_output(void *declaration, void *record, u64 size, u64 flags)
{
	if (MAP_AT(declaration))
		MAP_AT(declaration)->woken = true;
	return 0;
}

static inline void *bpf_task_storage_get(void *declaration, struct task_struct *p, void *from,
					 u64 create)
{
	if (create && !p->storage)
		p->storage = allot(MAP_AT(declaration)->value_size);
	return p->storage;
}
