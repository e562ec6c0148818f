/* Statistics, sketch and digest of a CPU tensor in one pass. keys.py defines the function, and portable.py
 * is the same thing in NumPy.
 *
 * A tensor is read tile by tile. A tile of ordinary float32, bfloat16 or float16 values takes a vectorised
 * path in float32; any other tile is done in float64. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#include <immintrin.h>
#endif

enum { WIDTH = 509, PADDED_WIDTH = 512, TILE = 8 * WIDTH, SKETCH = 64, MAX_DIMS = 64 };
enum { FLUSH_TILES = 4, UNLOCK_COUNT = 1 << 15 };
typedef enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, UINT8, DTYPE_COUNT } Dtype; /* as in host.py */
static const int ITEM_SIZE[DTYPE_COUNT] = {4, 2, 2, 8, 8, 4, 1};
static const uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ULL;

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
    float signed_values[TILE + 8];
} TileSums;

static uint32_t position_keys[TILE];
static float mixer[WIDTH][SKETCH];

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

AVX2 INLINE void scan_avx2(TileSums *s, const void *data, int count, uint32_t tile_key, Dtype dtype) {
    const __m256i multiplier = _mm256_set1_epi32((int)tile_key), sign_bit = _mm256_set1_epi32(INT32_MIN);
    __m256 high = _mm256_set1_ps(-INFINITY), low = _mm256_set1_ps(INFINITY);
    __m256d wide_sum = _mm256_setzero_pd(), wide_squares = wide_sum;
    __m256i digest = _mm256_setzero_si256();
    const int whole = count & ~7;
    for (int start = 0; start < whole; start += 256) {
        __m256 sum = _mm256_setzero_ps(), squares = sum;
        const int end = whole - start < 256 ? whole : start + 256;
        for (int i = start; i < end; i += 8) {
            const char *at = (const char *)data + i * ITEM_SIZE[dtype];
            __m256i word;
            __m256 x;
            _mm_prefetch(at + 2048, _MM_HINT_T0);
            if (dtype == FLOAT32) {
                word = _mm256_loadu_si256((const __m256i *)at);
                x = _mm256_castsi256_ps(word);
            } else {
                __m128i halves = _mm_loadu_si128((const __m128i *)at);
                word = _mm256_cvtepi16_epi32(halves);
                x = dtype == FLOAT16 ? _mm256_cvtph_ps(halves) : _mm256_castsi256_ps(_mm256_slli_epi32(word, 16));
            }
            __m256i key = _mm256_mullo_epi32(_mm256_loadu_si256((const __m256i *)(position_keys + i)), multiplier);
            __m256i odd_lanes = _mm256_mul_epi32(_mm256_srli_epi64(word, 32), _mm256_srli_epi64(key, 32));
            digest = _mm256_add_epi64(digest, _mm256_add_epi64(_mm256_mul_epi32(word, key), odd_lanes));
            high = _mm256_max_ps(high, x);
            low = _mm256_min_ps(low, x);
            sum = _mm256_add_ps(sum, x);
            squares = _mm256_fmadd_ps(x, x, squares);
            __m256 sign = _mm256_castsi256_ps(_mm256_and_si256(key, sign_bit));
            _mm256_storeu_ps(s->signed_values + i, _mm256_xor_ps(x, sign));
        }
        wide_sum = _mm256_add_pd(wide_sum, widen(sum));
        wide_squares = _mm256_add_pd(wide_squares, widen(squares));
    }
    for (int lane = 0; lane < 8; lane++) {
        s->max = high[lane] > s->max ? high[lane] : s->max;
        s->min = low[lane] < s->min ? low[lane] : s->min;
    }
    for (int lane = 0; lane < 4; lane++)
        s->sum += wide_sum[lane], s->squares += wide_squares[lane], s->digest += (uint64_t)digest[lane];
    scan_plainly(s, data, whole, count, tile_key, dtype);
}
#endif

/* Adds a scanned tile, unless float32 could not hold it: NaN, extreme values, or squares that underflow. */
INLINE int accept_tile(Totals *t, TileSums *s, int count, double limit) {
    float magnitude = fmaxf(s->max, -s->min);
    if (!(magnitude < limit) || isnan(s->squares) || (magnitude < 0x1p-44f && magnitude != 0)) return 0;
    t->max = fmax(t->max, s->max), t->min = fmin(t->min, s->min);
    t->sum += s->sum, t->squares += s->squares, t->digest += s->digest;
    memset(s->signed_values + count, 0, (size_t)(TILE + 8 - count) * sizeof(float));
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

INLINE void finish(Summary *out, Totals *t, int64_t count) {
    int64_t finite = count - t->nan_count - t->inf_count;
    double sketch[SKETCH] = {0};
    flush_columns(t);
    for (int column = 0; column < WIDTH && column < count; column++)
        for (int k = 0; k < SKETCH; k++) sketch[k] += t->columns[column] * mixer[column][k];
    *out = (Summary){finite ? t->max + 0.0 : NAN, finite ? t->min + 0.0 : NAN, finite ? t->sum / (double)finite : NAN,
                     sqrt(t->squares + t->extreme_squares), sqrt(t->squares),
                     t->nan_count, t->inf_count, t->extreme_count, t->digest, {0}};
    for (int k = 0; k < SKETCH; k++) out->sketch[k] = (float)sketch[k];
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

/* One body, compiled once for each instruction set. SCAN gets a constant dtype, so that it specialises. */
#define DEFINE_SUMMARISE(name, attributes, SCAN)                                                          \
    attributes static void name(Summary *out, Cursor *cursor, Dtype dtype) {                              \
        const double limit = dtype == FLOAT16 ? 61440.0 : 0x1p56;                                         \
        Totals totals = {.max = -INFINITY, .min = INFINITY};                                              \
        TileSums sums;                                                                                    \
        uint64_t buffer[TILE];                                                                            \
        for (int64_t tile = 0; tile * TILE < cursor->count; tile++) {                                     \
            int count = cursor->count - tile * TILE < TILE ? (int)(cursor->count - tile * TILE) : TILE;   \
            uint32_t key = odd_key((1ULL << 32) + (uint64_t)tile);                                        \
            const void *data = take(cursor, count, buffer);                                               \
            sums.max = -INFINITY, sums.min = INFINITY, sums.sum = sums.squares = 0, sums.digest = 0;      \
            if (dtype == FLOAT32) SCAN(FLOAT32);                                                          \
            else if (dtype == BFLOAT16) SCAN(BFLOAT16);                                                   \
            else if (dtype == FLOAT16) SCAN(FLOAT16);                                                     \
            if (dtype > FLOAT16 || !accept_tile(&totals, &sums, count, limit))                            \
                add_tile_exactly(&totals, data, count, key, dtype, limit);                                \
            if (tile % FLUSH_TILES == FLUSH_TILES - 1) flush_columns(&totals);                            \
        }                                                                                                 \
        finish(out, &totals, cursor->count);                                                              \
    }

#define SCAN_PLAINLY(dtype) scan_plainly(&sums, data, 0, count, key, dtype)
DEFINE_SUMMARISE(summarise_plainly, , SCAN_PLAINLY)
#ifdef HAVE_AVX2
#define SCAN_AVX2(dtype) scan_avx2(&sums, data, count, key, dtype)
DEFINE_SUMMARISE(summarise_avx2, AVX2, SCAN_AVX2)
#endif

static void (*summarise_best)(Summary *, Cursor *, Dtype) = summarise_plainly;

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
    (plainly ? summarise_plainly : summarise_best)(&summary, &cursor, (Dtype)dtype);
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
        for (int k = 0; k < SKETCH; k++)
            mixer[column][k] = splitmix64((1ULL << 31) + (uint64_t)column) >> k & 1 ? -1.0f : 1.0f;
#ifdef HAVE_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) summarise_best = summarise_avx2;
#endif
    return PyModule_Create(&definition);
}
