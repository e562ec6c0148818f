/* `InputEdges._walk` and `_share_out` for the calls that hold no special case. A module's walk covers all the nodes of
 * those inside it, so this is where the time would go. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../summary/owned.h"

static PyObject *next_functions, *variable;
static const unsigned long long LEAF = ULLONG_MAX; /* also the result after an error */

typedef struct {
    PyObject *number_method, *slots_at, *bases, *pending, *leaving, *term_counts;
    PyObject *seen; /* nodes, and slots that have a port */
    unsigned long long first, end;
    int has_leaves;
} Walk;

typedef enum { FAILED = -1, DONE, DECLINED } Outcome;

static unsigned long long number_of(Walk *w, PyObject *node) {
    OWNED answer = PyObject_CallMethodNoArgs(node, w->number_method);
    return answer ? PyLong_AsUnsignedLongLong(answer) : LEAF;
}

static Outcome visit_later(Walk *w, PyObject *node) {
    return PySet_Add(w->seen, node) || PyList_Append(w->pending, node) ? FAILED : DONE;
}

static Outcome count_term(Walk *w, PyObject *slot) {
    if (PySet_Contains(w->seen, slot) != 1) return PySet_Add(w->seen, slot) ? FAILED : DONE;
    PyObject *before = PyDict_GetItem(w->term_counts, slot);
    OWNED count = PyLong_FromLong(before ? PyLong_AsLong(before) + 1 : 2);
    return !count || PyDict_SetItem(w->term_counts, slot, count) ? FAILED : DONE;
}

static Outcome add_port(Walk *w, PyObject *slots, PyObject *node, Py_ssize_t position, PyObject *to_leaf) {
    PyObject *slot = PyList_GetItem(slots, 0);
    OWNED port = slot ? Py_BuildValue("nOOO", position, slot, Py_None, to_leaf) : NULL;
    OWNED none_yet = port ? PyList_New(0) : NULL;
    PyObject *ports = none_yet ? PyDict_SetDefault(w->leaving, node, none_yet) : NULL;
    return !ports || PyList_Append(ports, port) ? FAILED : count_term(w, slot);
}

static Outcome reach_leaf(Walk *w, PyObject *accumulator, PyObject *node, Py_ssize_t position) {
    OWNED leaf = PyObject_GetAttr(accumulator, variable);
    if (!leaf) return PyErr_Clear(), DECLINED;
    OWNED key = PyLong_FromVoidPtr(leaf);
    if (!key) return FAILED;
    PyObject *slots = PyDict_GetItem(w->slots_at, key);
    return slots ? add_port(w, slots, node, position, Py_True) : DONE;
}

static Outcome follow(Walk *w, PyObject *node, Py_ssize_t position, PyObject *edge) {
    if (!PyTuple_Check(edge) || PyTuple_GET_SIZE(edge) != 2) return DECLINED;
    PyObject *following = PyTuple_GET_ITEM(edge, 0);
    if (following == Py_None) return DONE;
    PyObject *slots = PyDict_GetItem(w->slots_at, edge);
    if (slots) return add_port(w, slots, node, position, Py_False);
    const int is_seen = PySet_Contains(w->seen, following);
    if (is_seen) return is_seen < 0 ? FAILED : DONE;
    const unsigned long long number = number_of(w, following);
    if (number == LEAF && PyErr_Occurred()) return FAILED;
    if (number == LEAF) return w->has_leaves ? reach_leaf(w, following, node, position) : DONE;
    if (number >= w->first && number < w->end) return visit_later(w, following);
    const int is_base = PyDict_Contains(w->bases, edge);
    return is_base < 0 ? FAILED : is_base ? DECLINED : DONE;
}

static Outcome visit(Walk *w, PyObject *node) {
    OWNED edges = PyObject_GetAttr(node, next_functions);
    Outcome outcome = !edges ? FAILED : PyTuple_Check(edges) ? DONE : DECLINED;
    for (Py_ssize_t i = 0; outcome == DONE && i < PyTuple_GET_SIZE(edges); i++)
        outcome = follow(w, node, i, PyTuple_GET_ITEM(edges, i));
    return outcome;
}

static PyObject *find_ports(PyObject *module, PyObject *args) {
    (void)module;
    Walk w;
    PyObject *roots, *root;
    if (!PyArg_ParseTuple(args, "UO!KKO!O!p", &w.number_method, &PyDict_Type, &roots, &w.first, &w.end, &PyDict_Type,
                          &w.slots_at, &PyDict_Type, &w.bases, &w.has_leaves))
        return NULL;
    OWNED pending = w.pending = PyList_New(0);
    OWNED seen = w.seen = PySet_New(NULL);
    OWNED leaving = w.leaving = PyDict_New();
    OWNED term_counts = w.term_counts = PyDict_New();
    Outcome outcome = pending && seen && leaving && term_counts ? DONE : FAILED;
    for (Py_ssize_t at = 0; outcome == DONE && PyDict_Next(roots, &at, &root, NULL);) {
        const unsigned long long number = number_of(&w, root);
        outcome = PyErr_Occurred() ? FAILED : number >= w.first && number < w.end ? visit_later(&w, root) : DONE;
    }
    for (Py_ssize_t i = 0; outcome == DONE && i < PyList_GET_SIZE(pending); i++) /* which grows */
        outcome = visit(&w, PyList_GET_ITEM(pending, i));
    return outcome == FAILED ? NULL : outcome == DONE ? PyTuple_Pack(2, leaving, term_counts) : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"find_ports", find_ports, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_walk", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__walk(void) {
    next_functions = PyUnicode_InternFromString("next_functions");
    variable = PyUnicode_InternFromString("variable");
    return next_functions && variable ? PyModule_Create(&definition) : NULL;
}
