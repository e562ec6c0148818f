/* Statistics, sketch and digest of a CPU tensor in one pass. keys.py defines the function, and portable.py
 * is the same thing in NumPy.
 *
 * A tensor is read tile by tile. A tile of ordinary float32, bfloat16 or float16 values takes a vectorised
 * path in float32; any other tile is done in float64. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#include <immintrin.h>
#endif

enum { WIDTH = 509, PADDED_WIDTH = 512, TILE = 8 * WIDTH, SKETCH = 64, MAX_DIMS = 64 };
enum { FLUSH_TILES = 4, UNLOCK_COUNT = 1 << 15, TILES_PER_THREAD = 16, MAX_THREADS = 8 };
typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, UINT8, DTYPE_COUNT } Dtype; /* as in host.py */
static const int ITEM_SIZE[DTYPE_COUNT] = {4, 2, 2, 8, 8, 4, 1};
static const uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ULL;

typedef float Floats __attribute__((vector_size(32)));

typedef struct { /* records.SUMMARY */
    double max, min, mean, norm, sketched_norm;
    int64_t nan_count, inf_count, extreme_count;
    uint64_t digest;
    float sketch[SKETCH];
} Summary;

typedef struct {
    double max, min, sum, squares, extreme_squares;
    int64_t nan_count, inf_count, extreme_count;
    uint64_t digest;
    double columns[WIDTH];
    float recent_columns[PADDED_WIDTH]; /* of the last few tiles: float32 would lose precision over more */
} Totals;

typedef struct { /* what the fast path finds in one tile */
    float max, min;
    double sum, squares;
    uint64_t digest;
    float signed_values[TILE + 8] __attribute__((aligned(32)));
} TileSums;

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

static void add_tile_exactly(Totals *t, const void *data, int count, uint32_t tile_key, Dtype dtype, double limit) {
    for (int i = 0, column = 0; i < count; i++, column = column + 1 == WIDTH ? 0 : column + 1) {
        int32_t key = (int32_t)(position_keys[i] * tile_key);
        uint64_t word;
        double x;
        if (ITEM_SIZE[dtype] == 8) {
            int64_t bits = ((const int64_t *)data)[i];
            word = (uint64_t)(int32_t)bits + (uint64_t)(bits >> 32) * GOLDEN_RATIO;
            x = dtype == FLOAT64 ? ((const double *)data)[i] : (double)bits;
        } else {
            int32_t bits = narrow_word(data, i, dtype);
            word = (uint64_t)bits;
            x = dtype == INT32 ? (double)bits : dtype == UINT8 ? (double)(uint8_t)bits : narrow_float(bits, dtype);
        }
        t->digest += word * (uint64_t)key;
        if (!isfinite(x)) {
            *(isnan(x) ? &t->nan_count : &t->inf_count) += 1;
            continue;
        }
        t->max = x > t->max ? x : t->max;
        t->min = x < t->min ? x : t->min;
        t->sum += x;
        if (fabs(x) >= limit) {
            t->extreme_count++;
            t->extreme_squares += x * x;
        } else {
            t->squares += x * x;
            t->columns[column] += x * (double)((key >> 31) | 1);
        }
    }
}

/* ---- the float32 path ---- */

/* Elements start to count, in plain C for the compiler to vectorise. Short runs keep float32 sums accurate. */
INLINE void scan_plainly(TileSums *s, const void *data, int start, int count, uint32_t tile_key, Dtype dtype) {
    for (; start < count; start += 128) {
        float high = s->max, low = s->min, sum = 0, squares = 0;
        uint64_t digest = 0;
        int end = count - start < 128 ? count : start + 128;
#pragma omp simd reduction(max : high) reduction(min : low) reduction(+ : sum, squares, digest)
        for (int i = start; i < end; i++) {
            int32_t word = narrow_word(data, i, dtype), key = (int32_t)(position_keys[i] * tile_key);
            float x = narrow_float(word, dtype);
            digest += (uint64_t)((int64_t)word * key);
            high = x > high ? x : high;
            low = x < low ? x : low;
            sum += x;
            squares += x * x;
            s->signed_values[i] = from_bits(to_bits(x) ^ ((uint32_t)key & 0x80000000u));
        }
        s->max = high, s->min = low, s->sum += sum, s->squares += squares, s->digest += digest;
    }
}

#ifdef HAVE_AVX2
#define AVX2 __attribute__((target("avx2,fma,f16c")))

AVX2 INLINE __m256d widen(__m256 v) {
    return _mm256_add_pd(_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1)));
}

typedef struct {
    __m256 high, low, sum, squares;
    __m256i digest;
} Lanes;

AVX2 INLINE void scan_eight(Lanes *l, float *signed_values, const void *data, size_t i, __m256i tile_key, Dtype dtype) {
    const char *at = (const char *)data + i * (size_t)ITEM_SIZE[dtype];
    __m256i word;
    __m256 x;
    if (dtype == FLOAT32) {
        word = _mm256_loadu_si256((const __m256i *)at);
        x = _mm256_castsi256_ps(word);
    } else {
        __m128i halves = _mm_loadu_si128((const __m128i *)at);
        word = _mm256_cvtepi16_epi32(halves);
        x = dtype == FLOAT16 ? _mm256_cvtph_ps(halves) : _mm256_castsi256_ps(_mm256_slli_epi32(word, 16));
    }
    __m256i key = _mm256_mullo_epi32(_mm256_loadu_si256((const __m256i *)(position_keys + i)), tile_key);
    __m256i odd_lanes = _mm256_mul_epi32(_mm256_srli_epi64(word, 32), _mm256_srli_epi64(key, 32));
    l->digest = _mm256_add_epi64(l->digest, _mm256_add_epi64(_mm256_mul_epi32(word, key), odd_lanes));
    l->high = _mm256_max_ps(l->high, x);
    l->low = _mm256_min_ps(l->low, x);
    l->sum = _mm256_add_ps(l->sum, x);
    l->squares = _mm256_fmadd_ps(x, x, l->squares);
    __m256 sign = _mm256_castsi256_ps(_mm256_and_si256(key, _mm256_set1_epi32(INT32_MIN)));
    _mm256_store_ps(signed_values + i, _mm256_xor_ps(x, sign));
}

AVX2 INLINE void scan_avx2(TileSums *s, const void *data, int count, uint32_t tile_key, Dtype dtype) {
    const __m256i key = _mm256_set1_epi32((int)tile_key);
    const int whole = count & ~7;
    Lanes l = {.high = _mm256_set1_ps(-INFINITY), .low = _mm256_set1_ps(INFINITY)};
    __m256d sum = _mm256_setzero_pd(), squares = sum;
    for (int start = 0; start < whole; start += 256) {
        const size_t end = (size_t)(whole - start < 256 ? whole : start + 256);
        size_t i = (size_t)start;
        l.sum = l.squares = _mm256_setzero_ps();
        for (; i + 16 <= end; i += 16) {
            _mm_prefetch((const char *)data + i * (size_t)ITEM_SIZE[dtype] + 4096, _MM_HINT_T0);
            scan_eight(&l, s->signed_values, data, i, key, dtype);
            scan_eight(&l, s->signed_values, data, i + 8, key, dtype);
        }
        if (i < end) scan_eight(&l, s->signed_values, data, i, key, dtype);
        sum = _mm256_add_pd(sum, widen(l.sum));
        squares = _mm256_add_pd(squares, widen(l.squares));
    }
    const Lanes last = l; /* indexing `l` itself would keep it in memory throughout */
    for (int lane = 0; lane < 8; lane++) {
        s->max = last.high[lane] > s->max ? last.high[lane] : s->max;
        s->min = last.low[lane] < s->min ? last.low[lane] : s->min;
    }
    for (int lane = 0; lane < 4; lane++)
        s->sum += sum[lane], s->squares += squares[lane], s->digest += (uint64_t)last.digest[lane];
    if (whole < count) scan_plainly(s, data, whole, count, tile_key, dtype);
}
#endif

/* Adds a scanned tile, unless float32 could not hold it: NaN, extreme values, or squares that underflow. */
INLINE int accept_tile(Totals *t, TileSums *s, int count, double limit) {
    float magnitude = fmaxf(s->max, -s->min);
    if (!(magnitude < limit) || isnan(s->squares) || (magnitude < 0x1p-44f && magnitude != 0)) return 0;
    t->max = fmax(t->max, s->max), t->min = fmin(t->min, s->min);
    t->sum += s->sum, t->squares += s->squares, t->digest += s->digest;
    if (count < TILE) {
        for (int start = 0; start < count; start += WIDTH) {
            const int length = count - start < WIDTH ? count - start : WIDTH;
            for (int column = 0; column < length; column++) t->recent_columns[column] += s->signed_values[start + column];
        }
        return 1;
    }
    for (int column = 0; column < PADDED_WIDTH; column++) { /* the padding columns are never read */
        const float *v = s->signed_values + column;
        t->recent_columns[column] += ((v[0] + v[WIDTH]) + (v[2 * WIDTH] + v[3 * WIDTH])) +
                                     ((v[4 * WIDTH] + v[5 * WIDTH]) + (v[6 * WIDTH] + v[7 * WIDTH]));
    }
    return 1;
}

INLINE void flush_columns(Totals *t) {
    for (int column = 0; column < WIDTH; column++) t->columns[column] += t->recent_columns[column];
    memset(t->recent_columns, 0, sizeof t->recent_columns);
}

INLINE void finish(Summary *out, const Totals *t, int64_t count) {
    const int64_t finite = count - t->nan_count - t->inf_count;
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
    *out = (Summary){finite ? t->max + 0.0 : NAN, finite ? t->min + 0.0 : NAN, finite ? t->sum / (double)finite : NAN,
                     sqrt(t->squares + t->extreme_squares), sqrt(t->squares),
                     t->nan_count, t->inf_count, t->extreme_count, t->digest, {0}};
    for (int k = 0; k < SKETCH; k++) out->sketch[k] = (float)sketch[k];
}

static void merge(Totals *into, const Totals *t) {
    into->max = fmax(into->max, t->max), into->min = fmin(into->min, t->min);
    into->sum += t->sum, into->squares += t->squares, into->extreme_squares += t->extreme_squares;
    into->nan_count += t->nan_count, into->inf_count += t->inf_count, into->extreme_count += t->extreme_count;
    into->digest += t->digest;
    for (int column = 0; column < WIDTH; column++) into->columns[column] += t->columns[column];
}

/* ---- walking a strided tensor in logical order ---- */

typedef struct {
    const char *at;
    int dims, item_size;
    int64_t count, size[MAX_DIMS], step[MAX_DIMS], index[MAX_DIMS]; /* steps in bytes */
} Cursor;

#define GATHER(type) \
    for (int64_t i = 0; i < run; i++) ((type *)into)[i] = *(const type *)(c->at + i * step)

/* The next elements: where they lie if they are adjacent, or else gathered into the buffer. */
static const void *take(Cursor *c, int count, void *buffer) {
    const int last = c->dims - 1;
    const int64_t step = c->step[last];
    if (last == 0 && step == c->item_size) {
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

static void skip(Cursor *c, int64_t count) {
    for (int dim = c->dims - 1; dim >= 0 && count; count /= c->size[dim--])
        c->index[dim] = count % c->size[dim], c->at += c->index[dim] * c->step[dim];
}

/* ---- one body, compiled for each instruction set ---- */

typedef struct {
    void (*add_tiles)(Totals *, Cursor *, int64_t first, int64_t end, Dtype);
    void (*finish)(Summary *, const Totals *, int64_t count);
} Kernel;

/* SCAN gets a constant dtype, so that it specialises. */
#define DEFINE_KERNEL(name, attributes, SCAN)                                                                    \
    attributes static void name##_add_tiles(Totals *t, Cursor *cursor, int64_t first, int64_t end, Dtype dtype) { \
        const double limit = dtype == FLOAT16 ? 61440.0 : 0x1p56;                                                \
        TileSums sums;                                                                                           \
        uint64_t buffer[TILE];                                                                                   \
        *t = (Totals){.max = -INFINITY, .min = INFINITY};                                                        \
        memset(sums.signed_values + TILE, 0, 8 * sizeof(float));                                                 \
        for (int64_t tile = first; tile < end; tile++) {                                                         \
            int count = cursor->count - tile * TILE < TILE ? (int)(cursor->count - tile * TILE) : TILE;          \
            uint32_t key = odd_key((1ULL << 32) + (uint64_t)tile);                                               \
            const void *data = take(cursor, count, buffer);                                                      \
            sums.max = -INFINITY, sums.min = INFINITY, sums.sum = sums.squares = 0, sums.digest = 0;             \
            if (dtype == FLOAT32) SCAN(FLOAT32);                                                                 \
            else if (dtype == BFLOAT16) SCAN(BFLOAT16);                                                          \
            else if (dtype == FLOAT16) SCAN(FLOAT16);                                                            \
            if (dtype > FLOAT16 || !accept_tile(t, &sums, count, limit))                                         \
                add_tile_exactly(t, data, count, key, dtype, limit);                                             \
            if (tile % FLUSH_TILES == FLUSH_TILES - 1 || tile == end - 1) flush_columns(t);                      \
        }                                                                                                        \
    }                                                                                                            \
    attributes static void name##_finish(Summary *out, const Totals *t, int64_t count) { finish(out, t, count); } \
    static const Kernel name = {name##_add_tiles, name##_finish};

#define SCAN_PLAINLY(dtype) scan_plainly(&sums, data, 0, count, key, dtype)
DEFINE_KERNEL(plain_kernel, , SCAN_PLAINLY)
#ifdef HAVE_AVX2
#define SCAN_AVX2(dtype) scan_avx2(&sums, data, count, key, dtype)
DEFINE_KERNEL(avx2_kernel, AVX2, SCAN_AVX2)
#endif

static const Kernel *best_kernel = &plain_kernel;

/* ---- sharing a large tensor among torch's own threads ----
 *
 * They spin between ops anyway, and obey torch.set_num_threads. Their runtime is looked up, not linked: a second
 * copy of it would bring a second pool. */

static void (*run_in_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*thread_limit)(void);

typedef struct {
    const Kernel *kernel;
    const Cursor *cursor;
    Dtype dtype;
    int64_t tiles;
    int parts, next_part;
    Totals totals[MAX_THREADS];
} Work;

static void do_parts(void *shared) {
    Work *w = shared;
    for (int part; (part = __atomic_fetch_add(&w->next_part, 1, __ATOMIC_RELAXED)) < w->parts;) {
        const int64_t first = w->tiles * part / w->parts, end = w->tiles * (part + 1) / w->parts;
        Cursor cursor = *w->cursor;
        skip(&cursor, first * TILE);
        w->kernel->add_tiles(&w->totals[part], &cursor, first, end, w->dtype);
    }
}

static void summarise_tensor(Summary *out, const Kernel *kernel, const Cursor *cursor, Dtype dtype) {
    Work w;
    w.kernel = kernel, w.cursor = cursor, w.dtype = dtype, w.tiles = (cursor->count + TILE - 1) / TILE;
    w.parts = 1, w.next_part = 0;
    if (w.tiles >= 2 * TILES_PER_THREAD && run_in_parallel && thread_limit)
        w.parts = (int)fmin(fmin(thread_limit(), MAX_THREADS), (double)(w.tiles / TILES_PER_THREAD));
    if (w.parts > 1) run_in_parallel(do_parts, &w, 0, 0); /* the whole team: another size would rebuild the pool */
    else do_parts(&w);
    for (int part = 1; part < w.parts; part++) merge(&w.totals[0], &w.totals[part]);
    kernel->finish(out, &w.totals[0], cursor->count);
}

/* ---- Python ---- */

static int read_geometry(Cursor *c, PyObject *shape, PyObject *stride) {
    if (!PyTuple_Check(shape) || !PyTuple_Check(stride) || PyTuple_GET_SIZE(shape) != PyTuple_GET_SIZE(stride) ||
        PyTuple_GET_SIZE(shape) >= MAX_DIMS) {
        PyErr_SetString(PyExc_ValueError, "shape and stride must be tuples of one length, below 64");
        return 0;
    }
    c->dims = 1, c->count = c->size[0] = 1, c->step[0] = c->item_size, c->index[0] = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(shape); i++) {
        int64_t size = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, i));
        int64_t step = PyLong_AsLongLong(PyTuple_GET_ITEM(stride, i)) * c->item_size;
        int last = c->dims - 1;
        c->count *= size;
        if (size == 1) continue;
        if (c->size[last] == 1 || c->step[last] == size * step) /* continues the previous axis */
            c->size[last] *= size, c->step[last] = step;
        else
            c->size[c->dims] = size, c->step[c->dims] = step, c->index[c->dims++] = 0;
    }
    return !PyErr_Occurred();
}

static PyObject *summarise(PyObject *module, PyObject *const *args, Py_ssize_t arg_count) {
    (void)module;
    if (arg_count != 4 && arg_count != 5) return PyErr_Format(PyExc_TypeError, "expected 4 or 5 arguments");
    long dtype = PyLong_AsLong(args[1]);
    if (dtype < 0 || dtype >= DTYPE_COUNT) return PyErr_Format(PyExc_ValueError, "unknown dtype code");
    Cursor cursor;
    cursor.at = PyLong_AsVoidPtr(args[0]), cursor.item_size = ITEM_SIZE[dtype];
    if (!read_geometry(&cursor, args[2], args[3])) return NULL;

    Summary summary;
    int plainly = arg_count == 5 && args[4] == Py_True;
    PyThreadState *unlocked = cursor.count >= UNLOCK_COUNT ? PyEval_SaveThread() : NULL;
    summarise_tensor(&summary, plainly ? &plain_kernel : best_kernel, &cursor, (Dtype)dtype);
    if (unlocked) PyEval_RestoreThread(unlocked);

    double magnitude = fmax(summary.max, -summary.min);
    if (magnitude > 1e140 || (magnitude > 0 && magnitude < 1e-140)) Py_RETURN_NONE; /* squares leave float64 */
    return PyBytes_FromStringAndSize((const char *)&summary, sizeof summary);
}

static PyMethodDef methods[] = {{"summarise", (PyCFunction)(void (*)(void))summarise, METH_FASTCALL, NULL}, {0}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    for (int i = 0; i < TILE; i++) position_keys[i] = odd_key((uint64_t)i);
    for (int column = 0; column < WIDTH; column++)
        for (int k = 0; k < SKETCH / 8; k++)
            mixer_bits[column][k] = (uint8_t)(splitmix64((1ULL << 31) + (uint64_t)column) >> 8 * k);
    for (int bits = 0; bits < 256; bits++)
        for (int lane = 0; lane < 8; lane++) signs_of_bits[bits][lane] = bits >> lane & 1 ? -1.0f : 1.0f;
    *(void **)&run_in_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    *(void **)&thread_limit = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
#ifdef HAVE_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) best_kernel = &avx2_kernel;
#endif
    return PyModule_Create(&definition);
}
