/* Runs kernel.h for Python, on torch's own threads. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <stddef.h>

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
    int parts, next_part;
    Totals totals[MAX_THREADS];
} Work;

static const Kernel *best_kernel;

/* Torch's threads spin between ops anyway, and obey torch.set_num_threads. Their runtime is looked up, not linked:
 * a second copy of it would bring a second pool. */
static void (*run_in_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*thread_limit)(void);

static void do_parts(void *shared) {
    Work *w = shared;
    for (int part; (part = __atomic_fetch_add(&w->next_part, 1, __ATOMIC_RELAXED)) < w->parts;) {
        const int64_t first = w->tiles * part / w->parts, end = w->tiles * (part + 1) / w->parts;
        Cursor cursor = w->cursor;
        skip(&cursor, first * TILE);
        w->kernel->add_tiles(&w->totals[part], &cursor, first, end, w->task);
    }
}

/* Leaves the result in the first totals. Returns false if squares left the range of float64. */
static int add_up(Work *w) {
    PyThreadState *unlocked = w->cursor.count >= UNLOCK_COUNT ? PyEval_SaveThread() : NULL;
    w->tiles = (w->cursor.count + TILE - 1) / TILE, w->parts = 1, w->next_part = 0;
    if (w->tiles >= 2 * TILES_PER_THREAD && run_in_parallel && thread_limit)
        w->parts = (int)fmin(fmin(thread_limit(), MAX_THREADS), (double)(w->tiles / TILES_PER_THREAD));
    if (w->parts > 1) run_in_parallel(do_parts, w, 0, 0); /* the whole team: another size would rebuild the pool */
    else do_parts(w);
    for (int part = 1; part < w->parts; part++) merge(&w->totals[0], &w->totals[part], w->task.light);
    if (unlocked) PyEval_RestoreThread(unlocked);
    const double magnitude = fmax(w->totals->sums.max, -w->totals->sums.min);
    return !(magnitude > 1e140 || (magnitude > 0 && magnitude < 1e-140));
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

/* ---- the same for a torch tensor, which is asked for its layout from here ---- */

static PyObject *is_cpu, *dtype, *is_neg, *is_contiguous, *numel, *shape, *stride, *storage_offset, *data_ptr;

/* Takes over the answer. -1 stands for an error, after which torch is asked nothing more. */
static int64_t as_integer(PyObject *answer) {
    const int64_t number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

static int64_t ask(PyObject *tensor, PyObject *method) {
    return PyErr_Occurred() ? -1 : as_integer(PyObject_CallMethodNoArgs(tensor, method));
}

static int add_axes_of(Cursor *cursor, PyObject *tensor) {
    PyObject *sizes = PyObject_GetAttr(tensor, shape), *steps = sizes ? PyObject_CallMethodNoArgs(tensor, stride) : NULL;
    const int is_read = steps && add_axes(cursor, sizes, steps);
    Py_XDECREF(sizes);
    Py_XDECREF(steps);
    return is_read;
}

/* Returns false, perhaps with an error set, for all but an ordinary tensor in the host's memory. */
static int plan_tensor(Work *w, PyObject *tensor, PyObject *codes) {
    if (as_integer(PyObject_GetAttr(tensor, is_cpu)) != 1) return 0;
    PyObject *own_dtype = PyObject_GetAttr(tensor, dtype);
    const int64_t code = as_integer(own_dtype ? PyObject_GetItem(codes, own_dtype) : NULL);
    Py_XDECREF(own_dtype);
    const int64_t address = ask(tensor, data_ptr), offset = ask(tensor, storage_offset);
    if (code < 0 || code >= DTYPE_COUNT || ask(tensor, is_neg)) return 0;
    /* FSDP frees a tensor's memory and keeps its shape, which leaves only the offset in its address. */
    if (address == offset * ITEM_SIZE[code]) return 0;
    w->kernel = best_kernel, w->task.dtype = (Dtype)code;
    start(&w->cursor, (const void *)(intptr_t)address, ITEM_SIZE[code]);
    if (ask(tensor, is_contiguous) == 1) add_axis(&w->cursor, ask(tensor, numel), 1);
    else if (PyErr_Occurred() || !add_axes_of(&w->cursor, tensor)) return 0;
    return w->cursor.count > 0 && w->cursor.count <= INT32_MAX;
}

static PyObject *as_tuple(const double *numbers, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyFloat_FromDouble(numbers[i]);
        if (number) PyTuple_SET_ITEM(tuple, i, number);
        else Py_CLEAR(tuple);
    }
    if (tuple) PyObject_GC_UnTrack(tuple); /* floats make no cycle, and a step keeps thousands of these */
    return tuple;
}

static PyObject *measure_tensor(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    Work w;
    Summary s;
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected a tensor, the codes of dtypes, and eps");
    w.task.light = 1, w.task.eps = PyFloat_AsDouble(args[2]);
    if (PyErr_Occurred()) return NULL;
    if (!plan_tensor(&w, args[0], args[1])) {
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
        PyErr_Clear(); /* sparse, nested and transformed tensors refuse some of the questions */
        Py_RETURN_NONE;
    }
    if (!add_up(&w) || w.totals->sums.nan_count || w.totals->sums.inf_count) Py_RETURN_NONE;
    fill_statistics(&s, &w.totals->sums, w.cursor.count);
    const double size = (double)w.cursor.count;
    const double figures[] = {s.min, s.max, s.mean, s.norm, 0, (double)w.totals->sums.small_count / size, size};
    return as_tuple(figures, sizeof figures / sizeof *figures);
}

static PyMethodDef methods[] = {
    {"summarise", (PyCFunction)(void (*)(void))summarise, METH_FASTCALL, NULL},
    {"measure", (PyCFunction)(void (*)(void))measure, METH_FASTCALL, NULL},
    {"measure_tensor", (PyCFunction)(void (*)(void))measure_tensor, METH_FASTCALL, NULL},
    {0},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
#define NAME(name) (name = PyUnicode_InternFromString(#name))
    if (!(NAME(is_cpu) && NAME(dtype) && NAME(is_neg) && NAME(is_contiguous) && NAME(numel) && NAME(shape) &&
          NAME(stride) && NAME(storage_offset) && NAME(data_ptr)))
        return NULL;
    best_kernel = prepare_kernels();
    *(void **)&run_in_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    *(void **)&thread_limit = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    return PyModule_Create(&definition);
}
