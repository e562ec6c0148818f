/* Scans a tile on any processor, four elements at a time. On Arm, the steps that compilers do badly are NEON's. */
#pragma once
#include "tile.h"

typedef float Floats4 __attribute__((vector_size(16)));
typedef int32_t Words4 __attribute__((vector_size(16)));
typedef uint32_t Keys4 __attribute__((vector_size(16)));
typedef uint64_t Digests2 __attribute__((vector_size(16)));
typedef int16_t Halves4 __attribute__((vector_size(8)));

INLINE Halves4 four_halves(const char *at) { Halves4 halves; memcpy(&halves, at, sizeof halves); return halves; }

#ifdef __aarch64__
#include <arm_neon.h>

INLINE Words4 widened(Halves4 halves) { return (Words4)vmovl_s16((int16x4_t)halves); }
INLINE Floats4 from_halves(Halves4 halves) { return (Floats4)vcvt_f32_f16((float16x4_t)halves); }
INLINE Floats4 larger(Floats4 a, Floats4 b) { return (Floats4)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Floats4 smaller(Floats4 a, Floats4 b) { return (Floats4)vminq_f32((float32x4_t)a, (float32x4_t)b); }

INLINE void add_products(Digests2 sums[2], Words4 a, Words4 b) {
    sums[0] = (Digests2)vmlal_s32((int64x2_t)sums[0], vget_low_s32((int32x4_t)a), vget_low_s32((int32x4_t)b));
    sums[1] = (Digests2)vmlal_high_s32((int64x2_t)sums[1], (int32x4_t)a, (int32x4_t)b);
}
#else
INLINE Words4 widened(Halves4 halves) { return __builtin_convertvector(halves, Words4); }

INLINE Floats4 from_halves(Halves4 halves) {
    Floats4 floats;
    for (int lane = 0; lane < 4; lane++) floats[lane] = from_half((uint16_t)halves[lane]);
    return floats;
}

INLINE Floats4 either(Words4 mask, Floats4 a, Floats4 b) { return (Floats4)((mask & (Words4)a) | (~mask & (Words4)b)); }
INLINE Floats4 larger(Floats4 a, Floats4 b) { return either(a > b, a, b); }
INLINE Floats4 smaller(Floats4 a, Floats4 b) { return either(a < b, a, b); }

INLINE void add_products(Digests2 sums[2], Words4 a, Words4 b) {
    for (int lane = 0; lane < 4; lane++) sums[lane / 2][lane % 2] += (uint64_t)((int64_t)a[lane] * b[lane]);
}
#endif

INLINE Words4 four_words(const char *at, Dtype dtype) {
    Words4 words;
    if (dtype != FLOAT32) return widened(four_halves(at));
    memcpy(&words, at, sizeof words);
    return words;
}

INLINE Floats4 four_floats(const char *at, Dtype dtype) {
    if (dtype == FLOAT16) return from_halves(four_halves(at));
    return (Floats4)((Keys4)four_words(at, dtype) << (dtype == BFLOAT16 ? 16 : 0));
}

typedef struct { /* a block's two halves each have their own, so that neither waits for the other */
    Floats4 high, low, sum, squares;
    Digests2 digest[2];
    Words4 small;
} Quad;

INLINE Quad no_quad(void) { return (Quad){.high = (Floats4){0} - INFINITY, .low = (Floats4){0} + INFINITY}; }

/* Short runs keep float32 sums accurate. */
INLINE void end_quad_run(Tile *t, Quad *q) {
    t->sum += ((double)q->sum[0] + q->sum[1]) + ((double)q->sum[2] + q->sum[3]);
    t->squares += ((double)q->squares[0] + q->squares[1]) + ((double)q->squares[2] + q->squares[3]);
    q->sum = q->squares = (Floats4){0};
}

INLINE void join_quad(Tile *t, Quad q) {
    for (int lane = 0; lane < 4; lane++) {
        t->max = q.high[lane] > t->max ? q.high[lane] : t->max;
        t->min = q.low[lane] < t->min ? q.low[lane] : t->min;
        t->small_count += q.small[lane], t->digest += q.digest[lane / 2][lane % 2];
    }
}

/* Four columns of a block, downwards. `fresh` masks the lanes that no other block has. */
INLINE void scan_quad(Quad *q, Tile *t, const char *data, int block, int half, int rows, Words4 fresh, Dtype dtype) {
    const int column = first_column(block) + 4 * half;
    const uint32_t tile_key = t->key;
    Floats4 sum = {0}, signed_sum = {0};
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; row++) {
        if (row >= rows) break;
        const char *at = data + (row * WIDTH + column) * ITEM_SIZE[dtype];
        Keys4 key;
        memcpy(&key, block_keys[block][row] + 4 * half, sizeof key);
        key *= tile_key;
        Floats4 x = four_floats(at, dtype);
        q->high = larger(q->high, x), q->low = smaller(q->low, x);
        add_products(q->digest, four_words(at, dtype) & fresh, (Words4)key);
        signed_sum += (Floats4)((Keys4)x ^ (key & 0x80000000u));
        x = (Floats4)((Words4)x & fresh);
        sum += x, q->squares += x * x;
    }
    q->sum += sum;
    memcpy(t->columns + column, &signed_sum, sizeof signed_sum);
}

INLINE void scan_rows_by_quads(Tile *t, int rows, Dtype dtype) {
    const char *data = t->data;
    const Words4 all = {-1, -1, -1, -1}, last = (Words4){1, 2, 3, 4} > OVERLAP;
    Quad left = no_quad(), right = no_quad();
    scan_quad(&left, t, data, BLOCKS - 1, 0, rows, last, dtype);
    scan_quad(&right, t, data, BLOCKS - 1, 1, rows, all, dtype);
    for (int block = 0; block < BLOCKS - 1; block++) {
        scan_quad(&left, t, data, block, 0, rows, all, dtype);
        scan_quad(&right, t, data, block, 1, rows, all, dtype);
        if (block % 4 == 2) end_quad_run(t, &left), end_quad_run(t, &right);
    }
    join_quad(t, left), join_quad(t, right);
}

INLINE void add_quad_lightly(Quad *q, Floats4 x, float eps) {
    q->high = larger(q->high, x), q->low = smaller(q->low, x);
    q->small -= (Floats4)((Keys4)x & 0x7FFFFFFFu) < eps;
    q->sum += x, q->squares += x * x;
}

/* With no sketch there are no columns, so the tile is read straight through. */
INLINE void scan_quads_lightly(Tile *t, Dtype dtype) {
    const int step = 4 * ITEM_SIZE[dtype], pairs = t->count / 8;
    const char *at = t->data;
    const float eps = t->eps;
    Quad left = no_quad(), right = no_quad();
    for (int start = 0; start < pairs; start += 32) {
        const int end = start + 32 < pairs ? start + 32 : pairs;
        for (int pair = start; pair < end; pair++, at += 2 * step) {
            add_quad_lightly(&left, four_floats(at, dtype), eps);
            add_quad_lightly(&right, four_floats(at + step, dtype), eps);
        }
        end_quad_run(t, &left), end_quad_run(t, &right);
    }
    join_quad(t, left), join_quad(t, right);
    scan_rest_lightly(t, 8 * pairs, dtype);
}

INLINE void scan_plainly(Tile *t, Dtype dtype, int light) {
    const int rows = t->count / WIDTH;
    if (light) {
        scan_quads_lightly(t, dtype);
        return;
    }
    if (rows == ROWS) scan_rows_by_quads(t, ROWS, dtype);
    else if (rows) scan_rows_by_quads(t, rows, dtype);
    else memset(t->columns, 0, t->count * sizeof *t->columns);
    scan_last_row(t, rows, dtype);
}
