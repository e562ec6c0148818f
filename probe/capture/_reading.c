/* `TensorReader.read` and `read_gradient` for the ordinary tensors in the host's memory. reading.py sets it up.
 *
 * A function that returns NULL, with an error or without, leaves the tensor to Python. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../summary/exchange.h"
#include "../summary/owned.h"

#define ITEM PyTuple_GET_ITEM
enum { EXCHANGES, KINDS, DESCRIBE, SUMMARISE, NUMBER, KEEP, OTHERWISE, IS_FOR_GRADIENTS, SHORTCUT_SIZE }; /* Shortcut */
enum { TEXT, NAME, ORDER, SPAN, CODE, SHAPE, STRIDE, KIND_SIZE }; /* what its `describe` returns */
enum { REMEMBERED = 4096, NONE = -1 };

static PyObject *requires_grad, *untyped_storage;

static PyObject *kind_of(PyObject *shortcut, const Elements *e, PyObject *tensor) {
    OWNED flag = PyObject_GetAttr(tensor, requires_grad);
    int64_t words[1 + 2 * MAX_DIMS];
    words[0] = e->dtype * 2 + (flag == Py_True);
    for (int dim = 0; dim < e->dims; dim++) words[1 + 2 * dim] = e->shape[dim], words[2 + 2 * dim] = e->stride[dim];
    OWNED key = flag ? PyBytes_FromStringAndSize((const char *)words, (1 + 2 * e->dims) * sizeof *words) : NULL;
    if (!key) return NULL;
    PyObject *kinds = ITEM(shortcut, KINDS), *known = PyDict_GetItem(kinds, key);
    if (known) return Py_NewRef(known);
    OWNED kind = PyObject_CallOneArg(ITEM(shortcut, DESCRIBE), tensor);
    if (!kind || !PyTuple_Check(kind) || PyTuple_GET_SIZE(kind) != KIND_SIZE) return NULL;
    if (PyDict_Size(kinds) >= REMEMBERED) PyDict_Clear(kinds);
    return PyDict_SetItem(kinds, key, kind) ? NULL : Py_NewRef(kind);
}

/* The elements' bytes in logical order: a view of them, or a copy if they are not adjacent. */
static PyObject *data_of(const Elements *e) {
    Cursor cursor;
    start_at(&cursor, e);
    const Py_ssize_t size = cursor.count * cursor.item_size;
    if (is_contiguous(&cursor)) return PyMemoryView_FromMemory((char *)e->address, size, PyBUF_READ);
    PyObject *copy = cursor.count <= INT_MAX ? PyBytes_FromStringAndSize(NULL, size) : NULL;
    if (copy) take(&cursor, (int)cursor.count, PyBytes_AS_STRING(copy));
    return copy;
}

static PyObject *keep_values(PyObject *shortcut, const Elements *e) {
    OWNED data = data_of(e);
    return data ? PyObject_CallFunction(ITEM(shortcut, KEEP), "Oi", data, ITEM_SIZE[e->dtype]) : NULL;
}

/* The numbers of the summary and the blob. `key` holds the address, the order, and whether with values. */
static PyObject *read_once(PyObject *shortcut, const Elements *e, PyObject *kind, PyObject *key, PyObject *cache) {
    PyObject *known = PyDict_GetItem(cache, key);
    if (known) return Py_NewRef(known);
    PyObject *const where[] = {ITEM(key, 0), ITEM(kind, CODE), ITEM(kind, SHAPE), ITEM(kind, STRIDE)};
    OWNED row = PyObject_Vectorcall(ITEM(shortcut, SUMMARISE), where, 4, NULL);
    OWNED summary = row && row != Py_None ? PyObject_CallOneArg(ITEM(shortcut, NUMBER), row) : NULL;
    if (!summary) return NULL;
    OWNED blob = ITEM(key, 2) == Py_True ? keep_values(shortcut, e) : PyLong_FromLong(NONE);
    OWNED numbers = blob ? PyTuple_Pack(2, summary, blob) : NULL;
    return !numbers || PyDict_SetItem(cache, key, numbers) ? NULL : Py_NewRef(numbers);
}

static PyObject *read_ordinary(PyObject *shortcut, PyObject *tensor, PyObject *with_values, PyObject *cache) {
    const int is_gradient = ITEM(shortcut, IS_FOR_GRADIENTS) == Py_True;
    Elements e;
    OWNED kind = find_elements(&e, tensor, ITEM(shortcut, EXCHANGES)) ? kind_of(shortcut, &e, tensor) : NULL;
    if (!kind) return NULL;
    OWNED storage = is_gradient ? Py_NewRef(Py_None) : PyObject_CallMethodNoArgs(tensor, untyped_storage);
    OWNED address = storage ? PyLong_FromVoidPtr((void *)e.address) : NULL;
    OWNED key = address ? PyTuple_Pack(3, address, ITEM(kind, ORDER), with_values) : NULL;
    OWNED numbers = key ? read_once(shortcut, &e, kind, key, cache) : NULL;
    OWNED offset = numbers ? PyLong_FromLongLong(e.offset) : NULL;
    if (!offset) return NULL;
    OWNED place = is_gradient ? Py_NewRef(key) : PyTuple_Pack(2, offset, ITEM(kind, NAME));
    return place ? PyTuple_Pack(5, ITEM(kind, TEXT), ITEM(numbers, 0), ITEM(numbers, 1), storage, place) : NULL;
}

static PyObject *read_tensor(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 4 || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != SHORTCUT_SIZE || !PyDict_Check(args[3]))
        return PyErr_Format(PyExc_TypeError, "expected a shortcut, a tensor, whether with values, and a cache");
    PyObject *reading = read_ordinary(args[0], args[1], args[2], args[3]);
    return reading || !forgive() ? reading : PyObject_Vectorcall(ITEM(args[0], OTHERWISE), args + 1, 3, NULL);
}

static PyMethodDef methods[] = {{"read_tensor", (PyCFunction)(void (*)(void))read_tensor, METH_FASTCALL, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_reading", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__reading(void) {
    requires_grad = PyUnicode_InternFromString("requires_grad");
    untyped_storage = PyUnicode_InternFromString("untyped_storage");
    return requires_grad && untyped_storage && prepare_exchange() ? PyModule_Create(&definition) : NULL;
}
