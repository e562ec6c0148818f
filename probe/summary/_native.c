/* Runs kernel.h for Python, on torch's own threads. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <stddef.h>

#include "exchange.h"
#include "kernel.h"

enum { UNLOCK_COUNT = 1 << 15, TILES_PER_THREAD = 4, MAX_THREADS = 8, REMEMBERED = 128 };

typedef struct { /* records.SUMMARY */
    double max, min, mean, norm, sketched_norm;
    int64_t nan_count, inf_count, extreme_count;
    uint64_t digest;
    float sketch[SKETCH];
} Summary;

typedef struct {
    const Kernel *kernel;
    Cursor cursor;
    Task task;
    int64_t tiles;
    int parts;
    Totals totals[MAX_THREADS];
} Work;

static const Kernel *best_kernel;

/* Torch's threads spin between ops anyway, and obey torch.set_num_threads. Their runtime is looked up, not linked:
 * a second copy of it would bring a second pool. */
static void (*run_in_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*thread_limit)(void), (*thread_number)(void), (*team_size)(void);

/* Torch gives each thread the same share of a tensor, so each reads what its own cache holds. */
static void do_parts(void *shared) {
    Work *w = shared;
    const int threads = w->parts > 1 ? team_size() : 1;
    for (int part = threads > 1 ? thread_number() : 0; part < w->parts; part += threads) {
        const int64_t first = w->tiles * part / w->parts, end = w->tiles * (part + 1) / w->parts;
        Cursor cursor = w->cursor;
        skip(&cursor, first * TILE);
        w->kernel->add_tiles(&w->totals[part], &cursor, first, end, w->task);
    }
}

static int squares_fit(const Sums *s) {
    const double magnitude = fmax(s->max, -s->min);
    return !(magnitude > 1e140 || (magnitude > 0 && magnitude < 1e-140));
}

/* Leaves the result in the first totals. Returns false if squares left the range of float64. */
static int add_up(Work *w) {
    PyThreadState *unlocked = w->cursor.count >= UNLOCK_COUNT ? PyEval_SaveThread() : NULL;
    w->tiles = (w->cursor.count + TILE - 1) / TILE, w->parts = 1;
    if (w->tiles >= 2 * TILES_PER_THREAD && run_in_parallel && thread_limit && thread_number && team_size)
        w->parts = (int)fmin(fmin(thread_limit(), MAX_THREADS), (double)(w->tiles / TILES_PER_THREAD));
    if (w->parts > 1) run_in_parallel(do_parts, w, 0, 0); /* the whole team: another size would rebuild the pool */
    else do_parts(w);
    for (int part = 1; part < w->parts; part++) merge(&w->totals[0], &w->totals[part], w->task.light);
    if (unlocked) PyEval_RestoreThread(unlocked);
    return squares_fit(&w->totals->sums);
}

static void fill_statistics(Summary *out, const Sums *s, int64_t count) {
    const int64_t finite = count - s->nan_count - s->inf_count;
    out->max = finite ? s->max + 0.0 : NAN, out->min = finite ? s->min + 0.0 : NAN;
    out->mean = finite ? s->sum / (double)finite : NAN;
    out->norm = sqrt(s->squares + s->extreme_squares), out->sketched_norm = sqrt(s->squares);
    out->nan_count = s->nan_count, out->inf_count = s->inf_count, out->extreme_count = s->extreme_count;
    out->digest = s->digest;
}

static int add_axes(Cursor *cursor, PyObject *sizes, PyObject *steps) {
    if (!PyTuple_Check(sizes) || !PyTuple_Check(steps) || PyTuple_GET_SIZE(sizes) != PyTuple_GET_SIZE(steps) ||
        PyTuple_GET_SIZE(sizes) >= MAX_DIMS) {
        PyErr_SetString(PyExc_ValueError, "shape and stride must be tuples of one length, below 64");
        return 0;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(sizes); i++)
        add_axis(cursor, PyLong_AsLongLong(PyTuple_GET_ITEM(sizes, i)), PyLong_AsLongLong(PyTuple_GET_ITEM(steps, i)));
    return !PyErr_Occurred();
}

/* The arguments are an address, a dtype code, a shape, a stride, `extra` more, and perhaps "use the plain kernel". */
static int plan(Work *w, PyObject *const *args, Py_ssize_t count, int extra) {
    const long code = count == 4 + extra || count == 5 + extra ? PyLong_AsLong(args[1]) : -1;
    if (code < 0 || code >= DTYPE_COUNT) {
        PyErr_SetString(PyExc_ValueError, "expected an address, a dtype code, a shape and a stride");
        return 0;
    }
    w->kernel = count == 5 + extra && args[4 + extra] == Py_True ? &plain_kernel : best_kernel;
    w->task = (Task){(Dtype)code, 0, 0};
    start(&w->cursor, PyLong_AsVoidPtr(args[0]), ITEM_SIZE[code]);
    return add_axes(&w->cursor, args[2], args[3]);
}

static PyObject *summarise(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    /* Most tensors are read several times in a row. If the digest and all statistics recur, so does the sketch. */
    static PyObject *remembered[REMEMBERED];
    (void)module;
    Work w;
    Summary summary;
    if (!plan(&w, args, count, 0)) return NULL;
    if (!add_up(&w)) Py_RETURN_NONE;
    fill_statistics(&summary, &w.totals->sums, w.cursor.count);
    PyObject **row = &remembered[(summary.digest * GOLDEN_RATIO >> 32) % REMEMBERED];
    if (!*row || w.kernel != best_kernel || memcmp(PyBytes_AS_STRING(*row), &summary, offsetof(Summary, sketch))) {
        w.kernel->mix_columns(summary.sketch, w.totals, w.cursor.count);
        Py_XSETREF(*row, PyBytes_FromStringAndSize((const char *)&summary, sizeof summary));
    }
    return Py_XNewRef(*row);
}

static PyObject *measure(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    Work w;
    Summary s;
    if (!plan(&w, args, count, 1)) return NULL;
    w.task.light = 1, w.task.eps = PyFloat_AsDouble(args[4]);
    if (PyErr_Occurred()) return NULL;
    if (!add_up(&w)) Py_RETURN_NONE;
    fill_statistics(&s, &w.totals->sums, w.cursor.count);
    return Py_BuildValue("ddddLLL", s.min, s.max, s.mean, s.norm, (long long)s.nan_count, (long long)s.inf_count,
                         (long long)w.totals->sums.small_count);
}

/* ---- a monitor's figures, straight from torch tensors ---- */

static PyObject *measure_tensor(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 5) return PyErr_Format(PyExc_TypeError, "expected the exchanges, a fallback, and its three arguments");
    const double eps = PyFloat_AsDouble(args[3]);
    if (PyErr_Occurred()) return NULL;
    Elements e;
    Work w;
    if (find_elements(&e, args[2], args[0])) {
        w.kernel = best_kernel, w.task = (Task){e.dtype, 1, eps};
        start_at(&w.cursor, &e);
        const Sums *sums = &w.totals->sums;
        const double size = (double)w.cursor.count;
        if (size > 0 && size <= INT32_MAX && add_up(&w) && !sums->nan_count && !sums->inf_count) {
            Summary s;
            fill_statistics(&s, sums, w.cursor.count);
            const double figures[] = {s.min, s.max, s.mean, s.norm, 0, (double)sums->small_count / size, size};
            return PyBytes_FromStringAndSize((const char *)figures, sizeof figures);
        }
    }
    return forgive() ? PyObject_Vectorcall(args[1], args + 2, 3, NULL) : NULL;
}

static PyMethodDef methods[] = {
    {"summarise", (PyCFunction)(void (*)(void))summarise, METH_FASTCALL, NULL},
    {"measure", (PyCFunction)(void (*)(void))measure, METH_FASTCALL, NULL},
    {"measure_tensor", (PyCFunction)(void (*)(void))measure_tensor, METH_FASTCALL, NULL},
    {0},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    best_kernel = prepare_kernels();
    *(void **)&run_in_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    *(void **)&thread_number = dlsym(RTLD_DEFAULT, "omp_get_thread_num");
    *(void **)&team_size = dlsym(RTLD_DEFAULT, "omp_get_num_threads");
    *(void **)&thread_limit = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    return PyModule_Create(&definition);
}
