/* Scans a tile with AVX2. */
#pragma once
#include <immintrin.h>

#include "tile.h"

#define AVX2 __attribute__((target("avx2,fma,f16c")))

typedef struct {
    __m256 high, low, sum, squares[2];
    __m256i tally; /* the digest, or the count of small magnitudes */
} Lanes;

AVX2 INLINE Lanes no_lanes(void) { return (Lanes){.high = _mm256_set1_ps(-INFINITY), .low = _mm256_set1_ps(INFINITY)}; }

AVX2 INLINE __m256i load_words(const char *at, Dtype dtype) {
    return dtype == FLOAT32 ? _mm256_loadu_si256((const __m256i *)at)
                            : _mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)at));
}

AVX2 INLINE __m256 load_floats(const char *at, Dtype dtype) {
    if (dtype == FLOAT16) return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at));
    const __m256i words = load_words(at, dtype);
    return _mm256_castsi256_ps(dtype == BFLOAT16 ? _mm256_slli_epi32(words, 16) : words);
}

AVX2 INLINE __m256d widen(__m256 v) {
    return _mm256_add_pd(_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1)));
}

/* Short runs keep float32 sums accurate. */
AVX2 INLINE void end_run(Lanes *l, __m256d *sum, __m256d *squares) {
    *sum += widen(l->sum), *squares += widen(l->squares[0] + l->squares[1]);
    l->sum = l->squares[0] = l->squares[1] = _mm256_setzero_ps();
}

/* By value: indexing the caller's lanes would keep them in memory throughout. */
AVX2 INLINE void join_lanes(Tile *t, Lanes l, __m256d sum, __m256d squares, int light) {
    for (int lane = 0; lane < 8; lane++) {
        t->max = l.high[lane] > t->max ? l.high[lane] : t->max;
        t->min = l.low[lane] < t->min ? l.low[lane] : t->min;
        if (light) t->small_count += ((__v8si)l.tally)[lane];
    }
    for (int lane = 0; lane < 4; lane++) {
        t->sum += sum[lane], t->squares += squares[lane];
        if (!light) t->digest += (uint64_t)l.tally[lane];
    }
}

/* `fresh` masks the lanes that no other block has. */
AVX2 INLINE void scan_block(Lanes *l, Tile *t, const char *data, int block, int rows, __m256i tile_key, __m256i fresh,
                            Dtype dtype) {
    const __m256 sign_bit = _mm256_set1_ps(-0.0f);
    __m256 sum = _mm256_setzero_ps(), signed_sum = sum;
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; row++) {
        if (row >= rows) break;
        const char *at = data + (row * WIDTH + first_column(block)) * ITEM_SIZE[dtype];
        const __m256i word = load_words(at, dtype) & fresh;
        __m256 x = load_floats(at, dtype);
        l->high = _mm256_max_ps(l->high, x);
        l->low = _mm256_min_ps(l->low, x);
        __m256i key = _mm256_mullo_epi32(_mm256_load_si256((const __m256i *)block_keys[block][row]), tile_key);
        __m256i odd_lanes = _mm256_mul_epi32(_mm256_srli_epi64(word, 32), _mm256_srli_epi64(key, 32));
        l->tally = _mm256_add_epi64(l->tally, _mm256_add_epi64(_mm256_mul_epi32(word, key), odd_lanes));
        signed_sum += _mm256_xor_ps(x, _mm256_and_ps(_mm256_castsi256_ps(key), sign_bit));
        x = _mm256_castsi256_ps(_mm256_castps_si256(x) & fresh);
        sum += x;
        l->squares[row & 1] = _mm256_fmadd_ps(x, x, l->squares[row & 1]);
        __asm__("" : "+x"(l->tally), "+x"(l->high), "+x"(l->low)); /* or GCC regroups the rows, and spills them */
    }
    l->sum += sum;
    _mm256_storeu_ps(t->columns + first_column(block), signed_sum);
}

AVX2 INLINE void scan_whole_rows(Tile *t, int rows, Dtype dtype) {
    const char *data = t->data, *ahead = data + TILE * ITEM_SIZE[dtype];
    const __m256i key = _mm256_set1_epi32((int)t->key), all = _mm256_set1_epi32(-1);
    const __m256i last = _mm256_cmpgt_epi32(_mm256_setr_epi32(1, 2, 3, 4, 5, 6, 7, 8), _mm256_set1_epi32(OVERLAP));
    Lanes l = no_lanes();
    __m256d sum = _mm256_setzero_pd(), squares = sum;
    scan_block(&l, t, data, BLOCKS - 1, rows, key, last, dtype);
    for (int block = 0; block < BLOCKS - 1; block++) {
        for (int line = 0; line < ITEM_SIZE[dtype]; line++, ahead += 64) _mm_prefetch(ahead, _MM_HINT_T1);
        scan_block(&l, t, data, block, rows, key, all, dtype);
        if (block % 8 == 6) end_run(&l, &sum, &squares);
    }
    join_lanes(t, l, sum, squares, 0);
}

AVX2 INLINE void add_lightly(Lanes *l, __m256 x, __m256 eps, int turn) {
    const __m256 is_small = _mm256_cmp_ps(_mm256_andnot_ps(_mm256_set1_ps(-0.0f), x), eps, _CMP_LT_OQ);
    l->high = _mm256_max_ps(l->high, x), l->low = _mm256_min_ps(l->low, x);
    l->tally = _mm256_sub_epi32(l->tally, _mm256_castps_si256(is_small));
    l->squares[turn] = _mm256_fmadd_ps(x, x, l->squares[turn]);
}

/* With no sketch there are no columns, so the tile is read straight through. */
AVX2 INLINE void scan_lightly(Tile *t, Dtype dtype) {
    const int step = 8 * ITEM_SIZE[dtype], pairs = t->count / 16;
    const char *at = t->data;
    const __m256 eps = _mm256_set1_ps(t->eps);
    Lanes l = no_lanes();
    __m256d sum = _mm256_setzero_pd(), squares = sum;
    for (int start = 0; start < pairs; start += 16) {
        for (int pair = start; pair < start + 16 && pair < pairs; pair++, at += 2 * step) {
            const __m256 first = load_floats(at, dtype), second = load_floats(at + step, dtype);
            _mm_prefetch(at + 2048, _MM_HINT_T0);
            add_lightly(&l, first, eps, 0), add_lightly(&l, second, eps, 1);
            l.sum += first + second;
        }
        end_run(&l, &sum, &squares);
    }
    join_lanes(t, l, sum, squares, 1);
    scan_rest_lightly(t, 16 * pairs, dtype);
}

AVX2 INLINE void scan_avx2(Tile *t, Dtype dtype, int light) {
    const int rows = t->count / WIDTH;
    if (light) {
        scan_lightly(t, dtype);
        return;
    }
    if (rows == ROWS) scan_whole_rows(t, ROWS, dtype);
    else if (rows) scan_whole_rows(t, rows, dtype);
    else memset(t->columns, 0, t->count * sizeof *t->columns);
    scan_last_row(t, rows, dtype);
}
