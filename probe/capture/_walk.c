/* `InputEdges._walk` and `_share_out` for the calls that hold no special case. A module's walk covers all the nodes of
 * those inside it, so this is where the time would go. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

static PyObject *next_functions, *sequence_nr, *variable;
static const unsigned long long LEAF = ULLONG_MAX; /* also the result after an error */

typedef struct {
    PyObject *slots_at, *bases, *pending, *leaving, *term_counts;
    PyObject *seen; /* nodes, and slots that have a tap */
    unsigned long long first, end;
    int has_leaves;
} Walk;

typedef enum { FAILED = -1, DONE, DECLINED } Outcome;

static unsigned long long number_of(PyObject *node) {
    PyObject *answer = PyObject_CallMethodNoArgs(node, sequence_nr);
    const unsigned long long number = answer ? PyLong_AsUnsignedLongLong(answer) : LEAF;
    Py_XDECREF(answer);
    return number;
}

static Outcome visit_later(Walk *w, PyObject *node) {
    return PySet_Add(w->seen, node) || PyList_Append(w->pending, node) ? FAILED : DONE;
}

static Outcome count_term(Walk *w, PyObject *slot) {
    if (PySet_Contains(w->seen, slot) != 1) return PySet_Add(w->seen, slot) ? FAILED : DONE;
    PyObject *before = PyDict_GetItem(w->term_counts, slot);
    PyObject *count = PyLong_FromLong(before ? PyLong_AsLong(before) + 1 : 2);
    const int failed = !count || PyDict_SetItem(w->term_counts, slot, count);
    Py_XDECREF(count);
    return failed ? FAILED : DONE;
}

static Outcome add_tap(Walk *w, PyObject *slots, PyObject *node, Py_ssize_t position, PyObject *to_leaf) {
    PyObject *slot = PyList_GetItem(slots, 0), *none_yet = PyList_New(0);
    PyObject *tap = slot && none_yet ? Py_BuildValue("nOOO", position, slot, Py_None, to_leaf) : NULL;
    PyObject *taps = tap ? PyDict_SetDefault(w->leaving, node, none_yet) : NULL;
    const int failed = !taps || PyList_Append(taps, tap);
    Py_XDECREF(tap);
    Py_XDECREF(none_yet);
    return failed ? FAILED : count_term(w, slot);
}

static Outcome reach_leaf(Walk *w, PyObject *accumulator, PyObject *node, Py_ssize_t position) {
    PyObject *leaf = PyObject_GetAttr(accumulator, variable);
    if (!leaf) return PyErr_Clear(), DECLINED;
    PyObject *key = PyLong_FromVoidPtr(leaf), *slots = key ? PyDict_GetItem(w->slots_at, key) : NULL;
    const Outcome outcome = !key ? FAILED : slots ? add_tap(w, slots, node, position, Py_True) : DONE;
    Py_XDECREF(key);
    Py_DECREF(leaf);
    return outcome;
}

static Outcome follow(Walk *w, PyObject *node, Py_ssize_t position, PyObject *edge) {
    if (!PyTuple_Check(edge) || PyTuple_GET_SIZE(edge) != 2) return DECLINED;
    PyObject *following = PyTuple_GET_ITEM(edge, 0);
    if (following == Py_None) return DONE;
    PyObject *slots = PyDict_GetItem(w->slots_at, edge);
    if (slots) return add_tap(w, slots, node, position, Py_False);
    const int is_seen = PySet_Contains(w->seen, following);
    if (is_seen) return is_seen < 0 ? FAILED : DONE;
    const unsigned long long number = number_of(following);
    if (number == LEAF) return PyErr_Occurred() ? FAILED : w->has_leaves ? reach_leaf(w, following, node, position) : DONE;
    if (number >= w->first && number < w->end) return visit_later(w, following);
    const int is_base = PyDict_Contains(w->bases, edge);
    return is_base < 0 ? FAILED : is_base ? DECLINED : DONE;
}

static Outcome visit(Walk *w, PyObject *node) {
    PyObject *edges = PyObject_GetAttr(node, next_functions);
    Outcome outcome = !edges ? FAILED : PyTuple_Check(edges) ? DONE : DECLINED;
    for (Py_ssize_t i = 0; outcome == DONE && i < PyTuple_GET_SIZE(edges); i++)
        outcome = follow(w, node, i, PyTuple_GET_ITEM(edges, i));
    Py_XDECREF(edges);
    return outcome;
}

static PyObject *find_taps(PyObject *module, PyObject *args) {
    (void)module;
    Walk w;
    PyObject *roots, *root;
    if (!PyArg_ParseTuple(args, "O!KKO!O!p", &PyDict_Type, &roots, &w.first, &w.end, &PyDict_Type, &w.slots_at,
                          &PyDict_Type, &w.bases, &w.has_leaves))
        return NULL;
    w.pending = PyList_New(0), w.seen = PySet_New(NULL), w.leaving = PyDict_New(), w.term_counts = PyDict_New();
    Outcome outcome = w.pending && w.seen && w.leaving && w.term_counts ? DONE : FAILED;
    for (Py_ssize_t at = 0; outcome == DONE && PyDict_Next(roots, &at, &root, NULL);) {
        const unsigned long long number = number_of(root);
        outcome = PyErr_Occurred() ? FAILED : number >= w.first && number < w.end ? visit_later(&w, root) : DONE;
    }
    for (Py_ssize_t i = 0; outcome == DONE && i < PyList_GET_SIZE(w.pending); i++) /* which grows */
        outcome = visit(&w, PyList_GET_ITEM(w.pending, i));
    PyObject *result = outcome == DECLINED ? Py_NewRef(Py_None) : NULL;
    if (outcome == DONE) result = PyTuple_Pack(2, w.leaving, w.term_counts);
    Py_XDECREF(w.seen);
    Py_XDECREF(w.pending);
    Py_XDECREF(w.leaving);
    Py_XDECREF(w.term_counts);
    return result;
}

static PyMethodDef methods[] = {{"find_taps", find_taps, METH_VARARGS, NULL}, {0}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_walk", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__walk(void) {
    next_functions = PyUnicode_InternFromString("next_functions");
    sequence_nr = PyUnicode_InternFromString("_sequence_nr");
    variable = PyUnicode_InternFromString("variable");
    return next_functions && sequence_nr && variable ? PyModule_Create(&definition) : NULL;
}
