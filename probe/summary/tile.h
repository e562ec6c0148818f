/* What all the ways of scanning a tile share: its sizes, its keys, and the scan of its last, partial row. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "dtypes.h"

enum { WIDTH = 509, BLOCKS = 64, ROWS = 8, TILE = ROWS * WIDTH };

typedef struct { /* one tile, and what the float32 path finds in it */
    const void *data;
    int count, small_count;
    uint32_t key;
    float eps, max, min;
    double sum, squares;
    uint64_t digest;
    float columns[WIDTH];
} Tile;

static uint32_t position_keys[TILE];

/* Whole rows are read downwards, in blocks of eight columns, so that a column's sum stays in a register. The last
 * block overlaps the one before it. */
enum { OVERLAP = 8 * BLOCKS - WIDTH };
static uint32_t block_keys[BLOCKS][ROWS][8] __attribute__((aligned(64))); /* position_keys in that order */

#define INLINE static inline __attribute__((always_inline))

INLINE int columns_of(int64_t count) { return count < WIDTH ? (int)count : WIDTH; } /* that so many elements reach */
INLINE int first_column(int block) { return block == BLOCKS - 1 ? WIDTH - 8 : 8 * block; }
INLINE float from_bits(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t to_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }

INLINE float from_half(uint16_t half) {
    uint32_t magnitude = half & 0x7FFFu, sign = (uint32_t)(half & 0x8000u) << 16;
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00u ? 0x70000000u : 0x38000000u);
    return from_bits(sign | (magnitude < 0x400u ? to_bits((float)(int32_t)magnitude * 0x1p-24f) : normal));
}

INLINE int32_t narrow_word(const void *data, int i, Dtype dtype) {
    return ITEM_SIZE[dtype] == 4 ? ((const int32_t *)data)[i]
           : ITEM_SIZE[dtype] == 2 ? ((const int16_t *)data)[i] : ((const int8_t *)data)[i];
}

INLINE float narrow_float(int32_t word, Dtype dtype) {
    return dtype == FLOAT16 ? from_half((uint16_t)word) : from_bits((uint32_t)word << (dtype == BFLOAT16 ? 16 : 0));
}

/* A scan gets a constant `dtype` and `light`, so that it specialises. */

/* What is left after `row` whole rows, for the compiler to vectorise. Short runs keep float32 sums accurate. */
INLINE void scan_last_row(Tile *t, int row, Dtype dtype) {
    const char *restrict data = (const char *)t->data + row * WIDTH * ITEM_SIZE[dtype];
    const uint32_t *keys = position_keys + row * WIDTH, tile_key = t->key;
    const int length = t->count - row * WIDTH;
    for (int start = 0; start < length; start += 128) {
        float high = t->max, low = t->min, sum = 0, squares = 0;
        uint64_t digest = 0;
        const int end = length - start < 128 ? length : start + 128;
#pragma omp simd reduction(max : high) reduction(min : low) reduction(+ : sum, squares, digest)
        for (int i = start; i < end; i++) {
            int32_t word = narrow_word(data, i, dtype), key = (int32_t)(keys[i] * tile_key);
            float x = narrow_float(word, dtype);
            high = x > high ? x : high;
            low = x < low ? x : low;
            sum += x;
            squares += x * x;
            digest += (uint64_t)((int64_t)word * key);
            t->columns[i] += from_bits(to_bits(x) ^ ((uint32_t)key & 0x80000000u));
        }
        t->max = high, t->min = low, t->sum += sum, t->squares += squares, t->digest += digest;
    }
}

/* The few elements from `first` on, without sketch and digest. */
INLINE void scan_rest_lightly(Tile *t, int first, Dtype dtype) {
    for (int i = first; i < t->count; i++) {
        const float x = narrow_float(narrow_word(t->data, i, dtype), dtype);
        t->max = x > t->max ? x : t->max, t->min = x < t->min ? x : t->min;
        t->sum += x, t->squares += x * x, t->small_count += fabsf(x) < t->eps;
    }
}
