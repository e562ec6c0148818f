/* `arguments.flatten`, for the values that most calls are given. Any other is handed to that. NULL means an error. */
#include <Python.h>
#include <stdint.h>

#include "../summary/owned.h"

enum { PLAIN_TYPES, SIZE_TYPE, DTYPE_TYPE, FLATTEN, TEXTS, SPELLING_SIZE }; /* sides._Spelling */
enum { MAX_ITEMS = 8, REMEMBERED_TEXTS = 4096 };

typedef struct { /* equal only for values that are spelt alike */
    int count;
    int64_t words[1 + MAX_ITEMS * (1 + 3 * 2)];
} ValueKey;

/* An object that lives for ever stands for itself, and a type for what follows it. */
static int add_word(ValueKey *key, const void *object) { return key->words[key->count++] = (intptr_t)object, 1; }

static int add_atom(ValueKey *key, PyObject *value, PyObject *spelling) {
    const int is_dtype = (PyObject *)Py_TYPE(value) == PyTuple_GET_ITEM(spelling, DTYPE_TYPE);
    if (value == Py_None || value == Py_Ellipsis || PyBool_Check(value) || is_dtype) return add_word(key, value);
    int overflow = 0;
    if (PyLong_CheckExact(value)) key->words[key->count + 1] = PyLong_AsLongLongAndOverflow(value, &overflow);
    else if (PyFloat_CheckExact(value)) memcpy(&key->words[key->count + 1], &((PyFloatObject *)value)->ob_fval, 8);
    else return 0;
    add_word(key, Py_TYPE(value)), key->count++;
    return !overflow;
}

static int add_item(ValueKey *key, PyObject *value, PyObject *spelling) {
    if (!PySlice_Check(value)) return add_atom(key, value, spelling);
    const PySliceObject *slice = (PySliceObject *)value;
    return add_word(key, &PySlice_Type) && add_atom(key, slice->start, spelling) &&
           add_atom(key, slice->stop, spelling) && add_atom(key, slice->step, spelling);
}

static int is_short_sequence(PyObject *value, PyObject *spelling) {
    const int is_size = (PyObject *)Py_TYPE(value) == PyTuple_GET_ITEM(spelling, SIZE_TYPE);
    return (PyTuple_CheckExact(value) || PyList_CheckExact(value) || is_size) && Py_SIZE(value) <= MAX_ITEMS;
}

/* False for all but a number, a constant, a dtype, a slice, and a short sequence of those. */
static int make_key(ValueKey *key, PyObject *value, PyObject *spelling) {
    key->count = 0;
    if (!is_short_sequence(value, spelling)) return add_item(key, value, spelling);
    add_word(key, Py_TYPE(value));
    for (Py_ssize_t i = 0; i < Py_SIZE(value); i++)
        if (!add_item(key, PySequence_Fast_GET_ITEM(value, i), spelling)) return 0;
    return 1;
}

static int is_tensor(PyObject *value, PyObject *spelling) {
    PyObject *types = PyTuple_GET_ITEM(spelling, PLAIN_TYPES);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(types); i++)
        if (PyTuple_GET_ITEM(types, i) == (PyObject *)Py_TYPE(value)) return 1;
    return 0;
}

static int holds_only_tensors(PyObject *value, PyObject *spelling) {
    if (!PyTuple_CheckExact(value) && !PyList_CheckExact(value)) return 0;
    for (Py_ssize_t i = 0; i < Py_SIZE(value); i++)
        if (!is_tensor(PySequence_Fast_GET_ITEM(value, i), spelling)) return 0;
    return Py_SIZE(value) > 0;
}

static int add_slot(PyObject *slots, PyObject *name, PyObject *value) {
    OWNED slot = name ? PyTuple_Pack(2, name, value) : NULL;
    return slot && !PyList_Append(slots, slot);
}

static int add_flattened(PyObject *slots, PyObject *name, PyObject *value, PyObject *spelling) {
    OWNED done = PyObject_CallFunction(PyTuple_GET_ITEM(spelling, FLATTEN), "((OO))O", name, value, slots);
    return done != NULL;
}

static int add_slots(PyObject *slots, PyObject *name, PyObject *value, PyObject *spelling) {
    if (is_tensor(value, spelling)) return add_slot(slots, name, value);
    if (holds_only_tensors(value, spelling)) {
        OWNED tensors = PySequence_Tuple(value);
        for (Py_ssize_t i = 0; tensors && i < PyTuple_GET_SIZE(tensors); i++) {
            OWNED part = PyUnicode_FromFormat("%S.%zd", name, i);
            if (!add_slot(slots, part, PyTuple_GET_ITEM(tensors, i))) return 0;
        }
        return tensors != NULL;
    }
    ValueKey words;
    if (!make_key(&words, value, spelling)) return add_flattened(slots, name, value, spelling);
    PyObject *texts = PyTuple_GET_ITEM(spelling, TEXTS);
    OWNED key = PyBytes_FromStringAndSize((const char *)words.words, words.count * sizeof *words.words);
    OWNED text = key ? Py_XNewRef(PyDict_GetItemWithError(texts, key)) : NULL;
    if (text) return add_slot(slots, name, text);
    if (PyErr_Occurred() || !add_flattened(slots, name, value, spelling)) return 0;
    OWNED slot = PySequence_GetItem(slots, -1);
    text = slot ? PySequence_GetItem(slot, 1) : NULL;
    if (PyDict_Size(texts) >= REMEMBERED_TEXTS) PyDict_Clear(texts);
    return text && !PyDict_SetItem(texts, key, text);
}

static PyObject *slots_of(PyObject *spelling, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0]) || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected the names and the values");
    PyObject *names = args[0], *values = args[1];
    OWNED slots = PyList_New(0);
    for (Py_ssize_t i = 0; slots && i < PyTuple_GET_SIZE(names) && i < PyTuple_GET_SIZE(values); i++)
        if (!add_slots(slots, PyTuple_GET_ITEM(names, i), PyTuple_GET_ITEM(values, i), spelling)) return NULL;
    return Py_XNewRef(slots);
}
