/* Statistics, sketch and digest in one pass. keys.py defines the function, and numpy_kernel.py is the same in NumPy.
 *
 * A tensor is read tile by tile. A tile of ordinary float32, bfloat16 or float16 values takes a vectorised
 * path in float32; any other tile is done in float64. */
#include <math.h>

#include "cursor.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#include <immintrin.h>
#endif

enum { WIDTH = 509, BLOCKS = 64, ROWS = 8, TILE = ROWS * WIDTH, SKETCH = 64, FLUSH_TILES = 4 };
static const uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ULL;

typedef float Floats __attribute__((vector_size(32)));

typedef struct {
    Dtype dtype;
    int light;  /* no sketch and no digest, but a count of small magnitudes */
    double eps; /* ... those under this */
} Task;

typedef struct {
    double max, min, sum, squares, extreme_squares;
    int64_t nan_count, inf_count, extreme_count, small_count;
    uint64_t digest;
} Sums;

typedef struct {
    Sums sums;
    double columns[WIDTH];
    float recent_columns[WIDTH]; /* of the last few tiles: float32 would lose precision over more */
} Totals;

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
/* The mixer, as a bit for each sign, so that it stays in the first-level cache. */
static uint8_t mixer_bits[WIDTH][SKETCH / 8];
static Floats signs_of_bits[256];

static uint64_t splitmix64(uint64_t n) {
    uint64_t z = (n + 1) * GOLDEN_RATIO;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
    return z ^ (z >> 31);
}

static uint32_t odd_key(uint64_t n) { return (uint32_t)(splitmix64(n) >> 32) | 1; }

#define INLINE static inline __attribute__((always_inline))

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

/* ---- the float64 path: any dtype, any value ---- */

static void add_tile_exactly(Totals *totals, const Tile *tile, Task task, double limit) {
    const Dtype dtype = task.dtype;
    Sums t = totals->sums;
    for (int i = 0, column = 0; i < tile->count; i++, column = column + 1 == WIDTH ? 0 : column + 1) {
        int32_t key = (int32_t)(position_keys[i] * tile->key);
        uint64_t word;
        double x;
        if (ITEM_SIZE[dtype] == 8) {
            int64_t bits = ((const int64_t *)tile->data)[i];
            word = (uint64_t)(int32_t)bits + (uint64_t)(bits >> 32) * GOLDEN_RATIO;
            x = dtype == FLOAT64 ? ((const double *)tile->data)[i] : (double)bits;
        } else {
            int32_t bits = narrow_word(tile->data, i, dtype);
            word = (uint64_t)bits;
            x = dtype == INT32 ? (double)bits : dtype == UINT8 ? (double)(uint8_t)bits : narrow_float(bits, dtype);
        }
        t.digest += word * (uint64_t)key;
        if (!isfinite(x)) {
            t.nan_count += x != x, t.inf_count += x == x;
            continue;
        }
        t.max = x > t.max ? x : t.max;
        t.min = x < t.min ? x : t.min;
        t.sum += x;
        t.small_count += fabs(x) < task.eps;
        if (fabs(x) >= limit) {
            t.extreme_count++;
            t.extreme_squares += x * x;
        } else {
            t.squares += x * x;
            if (!task.light) totals->columns[column] += x * (double)((key >> 31) | 1);
        }
    }
    totals->sums = t;
}

/* ---- the float32 path. Its functions get a constant `dtype` and `light`, so that they specialise. ---- */

/* From a row on, in plain C for the compiler to vectorise. Short runs keep float32 sums accurate. */
INLINE void scan_rows(Tile *t, int first_row, Dtype dtype, int light) {
    const uint32_t tile_key = t->key;
    const float eps = t->eps;
    for (int row = first_row; row * WIDTH < t->count; row++) {
        const char *restrict data = (const char *)t->data + row * WIDTH * ITEM_SIZE[dtype];
        const uint32_t *keys = position_keys + row * WIDTH;
        const int length = t->count - row * WIDTH < WIDTH ? t->count - row * WIDTH : WIDTH;
        for (int start = 0; start < length; start += 128) {
            float high = t->max, low = t->min, sum = 0, squares = 0;
            uint64_t digest = 0;
            int small = 0, end = length - start < 128 ? length : start + 128;
#pragma omp simd reduction(max : high) reduction(min : low) reduction(+ : sum, squares, digest, small)
            for (int i = start; i < end; i++) {
                int32_t word = narrow_word(data, i, dtype), key = (int32_t)(keys[i] * tile_key);
                float x = narrow_float(word, dtype);
                high = x > high ? x : high;
                low = x < low ? x : low;
                sum += x;
                squares += x * x;
                if (light) {
                    small += fabsf(x) < eps;
                } else {
                    digest += (uint64_t)((int64_t)word * key);
                    t->columns[i] += from_bits(to_bits(x) ^ ((uint32_t)key & 0x80000000u));
                }
            }
            t->max = high, t->min = low, t->sum += sum, t->squares += squares;
            t->digest += digest, t->small_count += small;
        }
    }
}

INLINE void scan_plainly(Tile *t, Dtype dtype, int light) {
    if (!light) memset(t->columns, 0, sizeof t->columns);
    scan_rows(t, 0, dtype, light);
}

#ifdef HAVE_AVX2
#define AVX2 __attribute__((target("avx2,fma,f16c")))

/* Whole rows are read downwards, in blocks of eight columns, so that a column's sum stays in a register. The last
 * block overlaps the one before it. */
enum { OVERLAP = 8 * BLOCKS - WIDTH };
static uint32_t block_keys[BLOCKS][ROWS][8] __attribute__((aligned(64))); /* position_keys in that order */

INLINE int first_column(int block) { return block == BLOCKS - 1 ? WIDTH - 8 : 8 * block; }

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
    for (int i = 16 * pairs; i < t->count; i++) {
        const float x = narrow_float(narrow_word(t->data, i, dtype), dtype);
        t->max = x > t->max ? x : t->max, t->min = x < t->min ? x : t->min;
        t->sum += x, t->squares += x * x, t->small_count += fabsf(x) < t->eps;
    }
}

AVX2 INLINE void scan_avx2(Tile *t, Dtype dtype, int light) {
    const int rows = t->count / WIDTH;
    if (light) {
        scan_lightly(t, dtype);
        return;
    }
    if (rows == ROWS) scan_whole_rows(t, ROWS, dtype);
    else if (rows) scan_whole_rows(t, rows, dtype);
    else memset(t->columns, 0, sizeof t->columns);
    scan_rows(t, rows, dtype, 0);
}
#endif

/* Adds a scanned tile, unless float32 could not hold it: NaN, extreme values, or squares that underflow. */
INLINE int accept_tile(Totals *totals, const Tile *t, int light, double limit) {
    Sums *s = &totals->sums;
    float magnitude = t->max > -t->min ? t->max : -t->min;
    if (!(magnitude < limit) || isnan(t->squares) || (magnitude < 0x1p-44f && magnitude != 0)) return 0;
    s->max = t->max > s->max ? t->max : s->max, s->min = t->min < s->min ? t->min : s->min;
    s->sum += t->sum, s->squares += t->squares, s->digest += t->digest, s->small_count += t->small_count;
    if (!light)
        for (int column = 0; column < WIDTH; column++) totals->recent_columns[column] += t->columns[column];
    return 1;
}

INLINE void flush_columns(Totals *t) {
    for (int column = 0; column < WIDTH; column++) t->columns[column] += t->recent_columns[column];
    memset(t->recent_columns, 0, sizeof t->recent_columns);
}

INLINE void mix_columns(float *out, const Totals *t, int64_t count) {
    const int used = count < WIDTH ? (int)count : WIDTH;
    double sketch[SKETCH] = {0};
    for (int start = 0; start < used; start += 16) { /* short runs in float32, joined in float64 */
        Floats run[SKETCH / 8] = {{0}};
        for (int column = start; column < start + 16 && column < used; column++)
            for (int k = 0; k < SKETCH / 8; k++) run[k] += (float)t->columns[column] * signs_of_bits[mixer_bits[column][k]];
        float sums[SKETCH];
        memcpy(sums, run, sizeof sums);
        for (int k = 0; k < SKETCH; k++) sketch[k] += sums[k];
    }
    for (int k = 0; k < SKETCH; k++) out[k] = (float)sketch[k];
}

static void merge(Totals *into, const Totals *from, int light) {
    Sums *a = &into->sums;
    const Sums *b = &from->sums;
    a->max = fmax(a->max, b->max), a->min = fmin(a->min, b->min);
    a->sum += b->sum, a->squares += b->squares, a->extreme_squares += b->extreme_squares, a->digest += b->digest;
    a->nan_count += b->nan_count, a->inf_count += b->inf_count;
    a->extreme_count += b->extreme_count, a->small_count += b->small_count;
    for (int column = 0; column < WIDTH && !light; column++) into->columns[column] += from->columns[column];
}

/* ---- one body, compiled for each instruction set ---- */

typedef struct {
    void (*add_tiles)(Totals *, Cursor *, int64_t first, int64_t end, Task);
    void (*mix_columns)(float *sketch, const Totals *, int64_t count);
} Kernel;

#define SPECIALISED(scan, type) (task.light ? scan(&tile, type, 1) : scan(&tile, type, 0))
#define DEFINE_KERNEL(name, attributes, scan)                                                                    \
    attributes static void name##_add_tiles(Totals *t, Cursor *cursor, int64_t first, int64_t end, Task task) {  \
        const double limit = task.dtype == FLOAT16 ? 61440.0 : 0x1p56;                                           \
        uint64_t buffer[TILE];                                                                                   \
        Tile tile;                                                                                               \
        tile.eps = (float)task.eps < task.eps ? nextafterf((float)task.eps, INFINITY) : (float)task.eps;         \
        if (!task.light) memset(t, 0, sizeof *t);                                                                \
        t->sums = (Sums){.max = -INFINITY, .min = INFINITY};                                                     \
        for (int64_t n = first; n < end; n++) {                                                                  \
            tile.count = cursor->count - n * TILE < TILE ? (int)(cursor->count - n * TILE) : TILE;               \
            tile.key = odd_key((1ULL << 32) + (uint64_t)n);                                                      \
            tile.data = take(cursor, tile.count, buffer);                                                        \
            tile.max = -INFINITY, tile.min = INFINITY;                                                           \
            tile.sum = tile.squares = 0, tile.digest = 0, tile.small_count = 0;                                  \
            if (task.dtype == FLOAT32) SPECIALISED(scan, FLOAT32);                                               \
            else if (task.dtype == BFLOAT16) SPECIALISED(scan, BFLOAT16);                                        \
            else if (task.dtype == FLOAT16) SPECIALISED(scan, FLOAT16);                                          \
            if (task.dtype > FLOAT16 || !accept_tile(t, &tile, task.light, limit))                               \
                add_tile_exactly(t, &tile, task, limit);                                                         \
            if (!task.light && (n % FLUSH_TILES == FLUSH_TILES - 1 || n == end - 1)) flush_columns(t);           \
        }                                                                                                        \
    }                                                                                                            \
    attributes static void name##_mix_columns(float *sketch, const Totals *t, int64_t count) {                   \
        mix_columns(sketch, t, count);                                                                           \
    }                                                                                                            \
    static const Kernel name = {name##_add_tiles, name##_mix_columns};

DEFINE_KERNEL(plain_kernel, , scan_plainly)
#ifdef HAVE_AVX2
DEFINE_KERNEL(avx2_kernel, AVX2, scan_avx2)
#endif

/* Fills the tables, and returns the fastest kernel that this processor can run. */
static const Kernel *prepare_kernels(void) {
    for (int i = 0; i < TILE; i++) position_keys[i] = odd_key((uint64_t)i);
    for (int column = 0; column < WIDTH; column++)
        for (int k = 0; k < SKETCH / 8; k++)
            mixer_bits[column][k] = (uint8_t)(splitmix64((1ULL << 31) + (uint64_t)column) >> 8 * k);
    for (int bits = 0; bits < 256; bits++)
        for (int lane = 0; lane < 8; lane++) signs_of_bits[bits][lane] = bits >> lane & 1 ? -1.0f : 1.0f;
#ifdef HAVE_AVX2
    for (int block = 0; block < BLOCKS; block++)
        for (int row = 0; row < ROWS; row++)
            memcpy(block_keys[block][row], position_keys + row * WIDTH + first_column(block), sizeof **block_keys);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &avx2_kernel;
#endif
    return &plain_kernel;
}
