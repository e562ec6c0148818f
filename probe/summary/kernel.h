/* Statistics, sketch and digest in one pass. keys.py defines the function, and numpy_kernel.py is the same in NumPy.
 *
 * A tensor is read tile by tile. A tile of ordinary float32, bfloat16 or float16 values takes a vectorised
 * path in float32; any other tile is done in float64. */
#include <math.h>

#include "cursor.h"
#include "scan_plain.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#include "scan_avx2.h"
#endif

enum { SKETCH = 64, FLUSH_TILES = 4 };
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

/* ---- the float32 path ---- */

/* Adds a scanned tile, unless float32 could not hold it: NaN, extreme values, or squares that underflow. */
INLINE int accept_tile(Totals *totals, const Tile *t, int light, double limit) {
    Sums *s = &totals->sums;
    float magnitude = t->max > -t->min ? t->max : -t->min;
    if (!(magnitude < limit) || isnan(t->squares) || (magnitude < 0x1p-44f && magnitude != 0)) return 0;
    s->max = t->max > s->max ? t->max : s->max, s->min = t->min < s->min ? t->min : s->min;
    s->sum += t->sum, s->squares += t->squares, s->digest += t->digest, s->small_count += t->small_count;
    if (!light)
        for (int column = 0, used = columns_of(t->count); column < used; column++)
            totals->recent_columns[column] += t->columns[column];
    return 1;
}

INLINE void clear_columns(Totals *t, int used) {
    memset(t->columns, 0, used * sizeof *t->columns);
    memset(t->recent_columns, 0, used * sizeof *t->recent_columns);
}

INLINE void flush_columns(Totals *t, int used) {
    for (int column = 0; column < used; column++)
        t->columns[column] += t->recent_columns[column], t->recent_columns[column] = 0;
}

INLINE void mix_columns(float *out, const Totals *t, int64_t count) {
    const int used = columns_of(count);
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
        const int used = columns_of(cursor->count);                                                              \
        uint64_t buffer[TILE];                                                                                   \
        Tile tile;                                                                                               \
        tile.eps = (float)task.eps < task.eps ? nextafterf((float)task.eps, INFINITY) : (float)task.eps;         \
        if (!task.light) clear_columns(t, used);                                                                 \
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
            if (!task.light && (n % FLUSH_TILES == FLUSH_TILES - 1 || n == end - 1)) flush_columns(t, used);     \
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
    for (int block = 0; block < BLOCKS; block++)
        for (int row = 0; row < ROWS; row++)
            memcpy(block_keys[block][row], position_keys + row * WIDTH + first_column(block), sizeof **block_keys);
#ifdef HAVE_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &avx2_kernel;
#endif
    return &plain_kernel;
}
