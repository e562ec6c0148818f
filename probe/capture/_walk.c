/* `InputEdges._walk` for the graphs that hold no special case. A module's walk covers all the nodes of those inside. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

static PyObject *next_functions, *sequence_nr, *variable;
static const unsigned long long LEAF = ULLONG_MAX; /* also the result after an error */

typedef struct {
    PyObject *slots_at, *bases, *pending, *seen, *exits;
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

static Outcome add_exit(Walk *w, PyObject *key, PyObject *node, Py_ssize_t position) {
    PyObject *exit = Py_BuildValue("OOnO", key, node, position, Py_None);
    const int failed = !exit || PyList_Append(w->exits, exit);
    Py_XDECREF(exit);
    return failed ? FAILED : DONE;
}

static Outcome reach_leaf(Walk *w, PyObject *accumulator, PyObject *node, Py_ssize_t position) {
    PyObject *leaf = PyObject_GetAttr(accumulator, variable);
    if (!leaf) return PyErr_Clear(), DECLINED;
    PyObject *key = PyLong_FromVoidPtr(leaf);
    const int is_input = key ? PyDict_Contains(w->slots_at, key) : -1;
    const Outcome outcome = is_input < 0 ? FAILED : is_input ? add_exit(w, key, node, position) : DONE;
    Py_XDECREF(key);
    Py_DECREF(leaf);
    return outcome;
}

static Outcome follow(Walk *w, PyObject *node, Py_ssize_t position, PyObject *edge) {
    if (!PyTuple_Check(edge) || PyTuple_GET_SIZE(edge) != 2) return DECLINED;
    PyObject *following = PyTuple_GET_ITEM(edge, 0);
    if (following == Py_None) return DONE;
    const int is_input = PyDict_Contains(w->slots_at, edge);
    if (is_input) return is_input < 0 ? FAILED : add_exit(w, edge, node, position);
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

static PyObject *find_exits(PyObject *module, PyObject *args) {
    (void)module;
    Walk w;
    PyObject *roots, *root;
    if (!PyArg_ParseTuple(args, "O!KKO!O!p", &PyDict_Type, &roots, &w.first, &w.end, &PyDict_Type, &w.slots_at,
                          &PyDict_Type, &w.bases, &w.has_leaves))
        return NULL;
    w.pending = PyList_New(0), w.seen = PySet_New(NULL), w.exits = PyList_New(0);
    Outcome outcome = w.pending && w.seen && w.exits ? DONE : FAILED;
    for (Py_ssize_t at = 0; outcome == DONE && PyDict_Next(roots, &at, &root, NULL);) {
        const unsigned long long number = number_of(root);
        outcome = PyErr_Occurred() ? FAILED : number >= w.first && number < w.end ? visit_later(&w, root) : DONE;
    }
    for (Py_ssize_t i = 0; outcome == DONE && i < PyList_GET_SIZE(w.pending); i++) /* which grows */
        outcome = visit(&w, PyList_GET_ITEM(w.pending, i));
    PyObject *result = outcome == FAILED ? NULL : Py_NewRef(outcome == DONE ? w.exits : Py_None);
    Py_XDECREF(w.seen);
    Py_XDECREF(w.pending);
    Py_XDECREF(w.exits);
    return result;
}

static PyMethodDef methods[] = {{"find_exits", find_exits, METH_VARARGS, NULL}, {0}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_walk", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__walk(void) {
    next_functions = PyUnicode_InternFromString("next_functions");
    sequence_nr = PyUnicode_InternFromString("_sequence_nr");
    variable = PyUnicode_InternFromString("variable");
    return next_functions && sequence_nr && variable ? PyModule_Create(&definition) : NULL;
}
