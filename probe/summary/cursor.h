/* Walks a strided tensor in logical order. */
#pragma once
#include <stdint.h>
#include <string.h>

#include "dtypes.h"

typedef struct {
    const char *at;
    int dims, item_size;
    int64_t count, size[MAX_DIMS], step[MAX_DIMS], index[MAX_DIMS]; /* steps in bytes */
} Cursor;

#define GATHER(type) \
    for (int64_t i = 0; i < run; i++) ((type *)into)[i] = *(const type *)(c->at + i * step)

static inline int is_contiguous(const Cursor *c) { return c->dims == 1 && c->step[0] == c->item_size; }

/* The next elements: where they lie if they are adjacent, or else gathered into the buffer. */
static const void *take(Cursor *c, int count, void *buffer) {
    const int last = c->dims - 1;
    const int64_t step = c->step[last];
    if (is_contiguous(c)) {
        c->at += count * step;
        return c->at - count * step;
    }
    for (char *into = buffer; count;) {
        int64_t run = c->size[last] - c->index[last] < count ? c->size[last] - c->index[last] : count;
        if (step == c->item_size) memcpy(into, c->at, (size_t)(run * step));
        else if (c->item_size == 4) GATHER(uint32_t);
        else if (c->item_size == 2) GATHER(uint16_t);
        else if (c->item_size == 8) GATHER(uint64_t);
        else GATHER(uint8_t);
        into += run * c->item_size, count -= (int)run, c->at += run * step, c->index[last] += run;
        for (int dim = last; dim > 0 && c->index[dim] == c->size[dim]; dim--) {
            c->at += c->step[dim - 1] - c->size[dim] * c->step[dim];
            c->index[dim] = 0, c->index[dim - 1]++;
        }
    }
    return buffer;
}

static inline void skip(Cursor *c, int64_t count) {
    for (int dim = c->dims - 1; dim >= 0 && count; count /= c->size[dim--])
        c->index[dim] = count % c->size[dim], c->at += c->index[dim] * c->step[dim];
}

static void start(Cursor *c, const void *address, int item_size) {
    c->at = address, c->item_size = item_size;
    c->dims = 1, c->count = c->size[0] = 1, c->step[0] = item_size, c->index[0] = 0;
}

static void add_axis(Cursor *c, int64_t size, int64_t stride) {
    const int last = c->dims - 1;
    const int64_t step = stride * c->item_size;
    c->count *= size;
    if (size == 1) return;
    if (c->size[last] == 1 || c->step[last] == size * step) /* continues the previous axis */
        c->size[last] *= size, c->step[last] = step;
    else
        c->size[c->dims] = size, c->step[c->dims] = step, c->index[c->dims++] = 0;
}
