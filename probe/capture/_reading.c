/* The shortcut of `TensorReader` for ordinary tensors in the host's memory, which are most of a dump's cost there. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../summary/exchange.h"

/* The items of a `Shortcut`, and of what its `describe` returns. */
enum { EXCHANGES, KINDS, DESCRIBE, SUMMARISE, NUMBER, KEEP, OTHERWISE, IS_FOR_GRADIENTS, SHORTCUT_SIZE };
enum { TEXT, GEOMETRY, ORDER, SPAN, CODE, SHAPE, STRIDE, KIND_SIZE };
enum { REMEMBERED = 4096 };
#define ITEM PyTuple_GET_ITEM

static PyObject *requires_grad, *untyped_storage, *nbytes, *no_blob;

static PyObject *key_of(const Elements *e, PyObject *tensor) {
    PyObject *flag = PyObject_GetAttr(tensor, requires_grad);
    if (!flag) return NULL;
    int64_t words[1 + 2 * MAX_DIMS];
    words[0] = e->dtype * 2 + (flag == Py_True);
    Py_DECREF(flag);
    for (int dim = 0; dim < e->dims; dim++) words[1 + 2 * dim] = e->shape[dim], words[2 + 2 * dim] = e->stride[dim];
    return PyBytes_FromStringAndSize((const char *)words, (1 + 2 * e->dims) * (Py_ssize_t)sizeof *words);
}

static PyObject *kind_of(PyObject *shortcut, const Elements *e, PyObject *tensor) {
    PyObject *kinds = ITEM(shortcut, KINDS), *key = key_of(e, tensor);
    PyObject *kind = key ? Py_XNewRef(PyDict_GetItem(kinds, key)) : NULL;
    if (key && !kind && (kind = PyObject_CallOneArg(ITEM(shortcut, DESCRIBE), tensor))) {
        if (PyDict_Size(kinds) >= REMEMBERED) PyDict_Clear(kinds);
        if (!PyTuple_Check(kind) || PyTuple_GET_SIZE(kind) != KIND_SIZE || PyDict_SetItem(kinds, key, kind)) Py_CLEAR(kind);
    }
    Py_XDECREF(key);
    return kind;
}

static PyObject *storage_if_whole(PyObject *tensor, const Elements *e, PyObject *kind) {
    PyObject *storage = PyObject_CallMethodNoArgs(tensor, untyped_storage);
    if (storage && ask(storage, nbytes) < e->offset * ITEM_SIZE[e->dtype] + PyLong_AsLongLong(ITEM(kind, SPAN)))
        Py_CLEAR(storage);
    return storage;
}

/* The numbers of the summary and the blob. */
static PyObject *read_elements(PyObject *shortcut, PyObject *kind, PyObject *address, PyObject *with_values) {
    PyObject *const where[] = {address, ITEM(kind, CODE), ITEM(kind, SHAPE), ITEM(kind, STRIDE)};
    PyObject *row = PyObject_Vectorcall(ITEM(shortcut, SUMMARISE), where, 4, NULL);
    PyObject *summary = row && row != Py_None ? PyObject_CallOneArg(ITEM(shortcut, NUMBER), row) : NULL;
    PyObject *const what[] = {address, ITEM(kind, GEOMETRY)};
    PyObject *blob = !summary                ? NULL
                     : with_values == Py_True ? PyObject_Vectorcall(ITEM(shortcut, KEEP), what, 2, NULL)
                                              : Py_NewRef(no_blob);
    PyObject *numbers = blob ? PyTuple_Pack(2, summary, blob) : NULL;
    Py_XDECREF(row);
    Py_XDECREF(summary);
    Py_XDECREF(blob);
    return numbers;
}

static PyObject *read_once(PyObject *shortcut, PyObject *kind, PyObject *key, PyObject *moment) {
    PyObject *numbers = Py_XNewRef(PyDict_GetItem(moment, key));
    if (numbers) return numbers;
    numbers = read_elements(shortcut, kind, ITEM(key, 0), ITEM(key, 2));
    if (numbers && PyDict_SetItem(moment, key, numbers)) Py_CLEAR(numbers);
    return numbers;
}

/* Returns NULL, perhaps with no error set, for a tensor that is left to Python. */
static PyObject *read_ordinary(PyObject *shortcut, PyObject *tensor, PyObject *with_values, PyObject *moment) {
    const int is_gradient = ITEM(shortcut, IS_FOR_GRADIENTS) == Py_True;
    Elements e;
    PyObject *kind = find_elements(&e, tensor, ITEM(shortcut, EXCHANGES)) ? kind_of(shortcut, &e, tensor) : NULL;
    PyObject *storage = !kind ? NULL : is_gradient ? Py_NewRef(Py_None) : storage_if_whole(tensor, &e, kind);
    PyObject *key = storage ? Py_BuildValue("NOO", PyLong_FromVoidPtr((void *)e.address), ITEM(kind, ORDER), with_values) : NULL;
    PyObject *numbers = key ? read_once(shortcut, kind, key, moment) : NULL;
    PyObject *place = !numbers ? NULL : is_gradient ? Py_NewRef(key) : Py_BuildValue("LO", (long long)e.offset, ITEM(kind, GEOMETRY));
    PyObject *reading = place ? PyTuple_Pack(5, ITEM(kind, TEXT), ITEM(numbers, 0), ITEM(numbers, 1), storage, place) : NULL;
    Py_XDECREF(kind);
    Py_XDECREF(storage);
    Py_XDECREF(key);
    Py_XDECREF(numbers);
    Py_XDECREF(place);
    return reading;
}

static PyObject *read_tensor(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 4 || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != SHORTCUT_SIZE || !PyDict_Check(args[3]))
        return PyErr_Format(PyExc_TypeError, "expected a shortcut, a tensor, whether with values, and a moment");
    PyObject *reading = read_ordinary(args[0], args[1], args[2], args[3]);
    return reading || !forgive() ? reading : PyObject_Vectorcall(ITEM(args[0], OTHERWISE), args + 1, 3, NULL);
}

static PyMethodDef methods[] = {{"read_tensor", (PyCFunction)(void (*)(void))read_tensor, METH_FASTCALL, NULL}, {0}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_reading", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__reading(void) {
    requires_grad = PyUnicode_InternFromString("requires_grad");
    untyped_storage = PyUnicode_InternFromString("untyped_storage");
    nbytes = PyUnicode_InternFromString("nbytes");
    no_blob = PyLong_FromLong(-1); /* schema.NONE */
    return prepare_exchange() && requires_grad && untyped_storage && nbytes && no_blob ? PyModule_Create(&definition) : NULL;
}
