/* The loops of sides.py over a call's arguments, and that of stacks.py over its frames. Those files say what they do.
 * An ordinary tensor in the host's memory is read here too; any other is handed to `TensorReader`. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>

#include "../summary/exchange.h"
#include "slots.h"

#define ITEM PyTuple_GET_ITEM
#define IS_TUPLE(object, size) (PyTuple_Check(object) && PyTuple_GET_SIZE(object) == (size))
/* The items of `reading.Shortcut`. */
enum { EXCHANGES, KINDS, DESCRIBE, SUMMARISE, NUMBER, KEEP, OTHERWISE, IS_FOR_GRADIENTS, MEMORIES, FORGET };
enum { SHORTCUT_SIZE = FORGET + 1 };
enum { TEXT, NAME, ORDER, SPAN, CODE, SHAPE, STRIDE, KIND_SIZE }; /* what its `describe` returns */
enum { LAYOUT, SUMMARY, BLOB, STORAGE, PLACE, READING_SIZE };    /* TensorRead */
enum { TENSOR, VERSION, WITH_VALUES, TO_LEAF, READING, KNOWN_SIZE }; /* an entry of KnownGradients */
enum { REMEMBERED = 4096, MAX_VIEWS = 256, NONE = -1 };

typedef struct __attribute__((packed)) { /* LOGGED_TENSOR */
    int32_t summary, blob;
    int64_t origin;
    uint8_t exact_origin;
} Row;

static PyObject *version_name;

/* ---- one tensor. A function that returns NULL, with an error or without, leaves it to Python. ---- */

static PyObject *kind_of(PyObject *shortcut, const Elements *e, PyObject *tensor) {
    OWNED flag = get_property(e->exchange, REQUIRES_GRAD, tensor);
    int64_t words[1 + 2 * MAX_DIMS];
    words[0] = e->dtype * 2 + (flag == Py_True);
    for (int dim = 0; dim < e->dims; dim++) words[1 + 2 * dim] = e->shape[dim], words[2 + 2 * dim] = e->stride[dim];
    OWNED key = flag ? PyBytes_FromStringAndSize((const char *)words, (1 + 2 * e->dims) * sizeof *words) : NULL;
    if (!key) return NULL;
    PyObject *kinds = ITEM(shortcut, KINDS), *known = PyDict_GetItemWithError(kinds, key);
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
    PyObject *known = PyDict_GetItemWithError(cache, key);
    if (known) return Py_NewRef(known);
    PyObject *const where[] = {ITEM(key, 0), ITEM(kind, CODE), ITEM(kind, SHAPE), ITEM(kind, STRIDE)};
    OWNED row = PyObject_Vectorcall(ITEM(shortcut, SUMMARISE), where, 4, NULL);
    if (!row || row == Py_None) return NULL;
    OWNED summary = Py_XNewRef(PyDict_GetItemWithError(ITEM(shortcut, NUMBER), row));
    if (!summary && !(summary = PyObject_GetItem(ITEM(shortcut, NUMBER), row))) return NULL; /* which stores it */
    OWNED blob = ITEM(key, 2) == Py_True ? keep_values(shortcut, e) : PyLong_FromLong(NONE);
    OWNED numbers = blob ? PyTuple_Pack(2, summary, blob) : NULL;
    return !numbers || PyDict_SetItem(cache, key, numbers) ? NULL : Py_NewRef(numbers);
}

static PyObject *read_ordinary(PyObject *shortcut, PyObject *tensor, PyObject *with_values, PyObject *cache) {
    const int is_gradient = ITEM(shortcut, IS_FOR_GRADIENTS) == Py_True;
    Elements e;
    OWNED kind = find_elements(&e, tensor, ITEM(shortcut, EXCHANGES)) ? kind_of(shortcut, &e, tensor) : NULL;
    if (!kind) return NULL;
    OWNED storage = is_gradient ? Py_NewRef(Py_None) : call_method(e.exchange, UNTYPED_STORAGE, tensor);
    OWNED address = storage ? PyLong_FromVoidPtr((void *)e.address) : NULL;
    OWNED key = address ? PyTuple_Pack(3, address, ITEM(kind, ORDER), with_values) : NULL;
    OWNED numbers = key ? read_once(shortcut, &e, kind, key, cache) : NULL;
    OWNED offset = numbers ? PyLong_FromLongLong(e.offset) : NULL;
    if (!offset) return NULL;
    OWNED place = is_gradient ? Py_NewRef(key) : PyTuple_Pack(2, offset, ITEM(kind, NAME));
    return place ? PyTuple_Pack(5, ITEM(kind, TEXT), ITEM(numbers, 0), ITEM(numbers, 1), storage, place) : NULL;
}

static PyObject *read_any(PyObject *shortcut, PyObject *tensor, PyObject *with_values, PyObject *cache) {
    PyObject *const given[] = {tensor, with_values, cache};
    OWNED reading = read_ordinary(shortcut, tensor, with_values, cache);
    if (!reading && forgive()) reading = PyObject_Vectorcall(ITEM(shortcut, OTHERWISE), given, 3, NULL);
    if (reading && !IS_TUPLE(reading, READING_SIZE)) return PyErr_Format(PyExc_TypeError, "expected a reading");
    return Py_XNewRef(reading);
}

/* ---- one side of a record. From here on, NULL or false means an error. ---- */

/* With `provenance.origin_of`. */
static int fill_row(Row *row, PyObject *reading, PyObject *shortcut) {
    *row = (Row){PyLong_AsLong(ITEM(reading, SUMMARY)), PyLong_AsLong(ITEM(reading, BLOB)), NONE, 0};
    if (PyErr_Occurred() || ITEM(reading, STORAGE) == Py_None) return !PyErr_Occurred();
    OWNED key = PyWeakref_NewRef(ITEM(reading, STORAGE), NULL);
    OWNED memory = key ? Py_XNewRef(PyDict_GetItemWithError(ITEM(shortcut, MEMORIES), key)) : NULL;
    if (memory) {
        PyObject *exact = PyDict_GetItemWithError(ITEM(memory, 1), ITEM(reading, PLACE));
        row->origin = PyLong_AsLongLong(exact ? exact : ITEM(memory, 0)), row->exact_origin = exact != NULL;
    }
    return !PyErr_Occurred();
}

/* `provenance.note_output`. */
static int note_output(PyObject *shortcut, PyObject *reading, int64_t call, Py_ssize_t position, PyObject *written) {
    PyObject *memories = ITEM(shortcut, MEMORIES);
    OWNED index = PyLong_FromSsize_t(position);
    const int is_written = index ? PySequence_Contains(written, index) : -1;
    OWNED output = is_written >= 0 ? PyLong_FromLongLong(call << 32 | position) : NULL;
    OWNED key = output ? PyWeakref_NewRef(ITEM(reading, STORAGE), ITEM(shortcut, FORGET)) : NULL;
    if (!key) return 0;
    OWNED memory = is_written ? NULL : Py_XNewRef(PyDict_GetItemWithError(memories, key));
    if (!memory) {
        OWNED no_views = PyDict_New();
        memory = no_views ? PyTuple_Pack(2, output, no_views) : NULL;
        if (!memory || PyDict_SetItem(memories, key, memory)) return 0;
    }
    if (PyDict_Size(ITEM(memory, 1)) >= MAX_VIEWS) PyDict_Clear(ITEM(memory, 1));
    return PyDict_SetDefault(ITEM(memory, 1), ITEM(reading, PLACE), output) != NULL;
}

static PyObject *read_side(PyObject *shortcut, PyObject *const *args, Py_ssize_t count) {
    if (count != 5 || !PyDict_Check(args[2])) return PyErr_Format(PyExc_TypeError, "expected what `_read_side` does");
    PyObject *with_values = args[1], *cache = args[2], *written = args[4];
    const int64_t producer = PyLong_AsLongLong(args[3]);
    OWNED slots = PyErr_Occurred() ? NULL : PySequence_Tuple(args[0]);
    const Py_ssize_t size = slots ? PyTuple_GET_SIZE(slots) : 0;
    OWNED form = slots ? PyTuple_New(2 * size) : NULL;
    if (form && size) PyObject_GC_UnTrack(form); /* it holds only text, and must not be seen half filled */
    OWNED readings = form ? PyList_New(0) : NULL;
    OWNED tensors = readings ? PyList_New(0) : NULL;
    OWNED rows = tensors ? PyBytes_FromStringAndSize(NULL, size * (Py_ssize_t)sizeof(Row)) : NULL;
    if (!rows) return NULL;
    Py_ssize_t filled = 0;
    for (Py_ssize_t i = 0; i < size; i++) {
        PyObject *slot = ITEM(slots, i);
        if (!IS_TUPLE(slot, 2)) return PyErr_Format(PyExc_TypeError, "expected a slot and its value");
        PyObject *value = ITEM(slot, 1), *text = value;
        if (value == Py_None) continue;
        if (!PyUnicode_Check(value)) {
            const int is_read = IS_TUPLE(value, READING_SIZE);
            OWNED reading = is_read ? Py_NewRef(value) : read_any(shortcut, value, with_values, cache);
            if (!reading || !fill_row((Row *)PyBytes_AS_STRING(rows) + PyList_GET_SIZE(readings), reading, shortcut))
                return NULL;
            if (PyList_Append(readings, reading) || PyList_Append(tensors, value)) return NULL;
            text = ITEM(reading, LAYOUT);
        }
        PyTuple_SET_ITEM(form, filled++, Py_NewRef(ITEM(slot, 0)));
        PyTuple_SET_ITEM(form, filled++, Py_NewRef(text));
    }
    for (Py_ssize_t i = 0; producer != NONE && i < PyList_GET_SIZE(readings); i++) {
        PyObject *reading = PyList_GET_ITEM(readings, i);
        if (ITEM(reading, STORAGE) != Py_None && !note_output(shortcut, reading, producer, i, written)) return NULL;
    }
    if (_PyBytes_Resize(&rows, PyList_GET_SIZE(readings) * (Py_ssize_t)sizeof(Row))) return NULL;
    OWNED whole_form = PyTuple_GetSlice(form, 0, filled);
    return whole_form ? PyTuple_Pack(4, whole_form, rows, readings, tensors) : NULL;
}

/* ---- the gradients at a node ---- */

/* `torch_internals.version`. */
static PyObject *version_of(PyObject *tensor) {
    PyObject *version = PyObject_GetAttr(tensor, version_name);
    return version || !forgive() ? version : PyLong_FromLong(-1); /* an inference tensor has none */
}

static int still_holds(PyObject *entry, PyObject *gradient, PyObject *version, PyObject *with_values) {
    if (!entry || !IS_TUPLE(entry, KNOWN_SIZE) || ITEM(entry, WITH_VALUES) != with_values) return 0;
    OWNED tensor = PyObject_CallNoArgs(ITEM(entry, TENSOR));
    return tensor == gradient && PyObject_RichCompareBool(ITEM(entry, VERSION), version, Py_EQ) == 1;
}

typedef struct {
    PyObject *shortcut, *with_values, *cache, *known;
} AtNode;

static PyObject *read_gradient(const AtNode *at, PyObject *gradient, PyObject *to_leaf, int is_spent) {
    OWNED version = version_of(gradient);
    OWNED key = version ? PyLong_FromVoidPtr(gradient) : NULL;
    OWNED entry = key ? Py_XNewRef(PyDict_GetItemWithError(at->known, key)) : NULL;
    if (!key || (entry && is_spent && PyDict_DelItem(at->known, key))) return NULL;
    if (still_holds(entry, gradient, version, at->with_values)) {
        PyObject *reading = ITEM(entry, READING), *place = ITEM(reading, PLACE);
        OWNED numbers = PyTuple_GetSlice(reading, SUMMARY, BLOB + 1);
        return !numbers || (place != Py_None && PyDict_SetItem(at->cache, place, numbers)) ? NULL : Py_NewRef(reading);
    }
    OWNED reading = PyErr_Occurred() ? NULL : read_any(at->shortcut, gradient, at->with_values, at->cache);
    if (!reading || is_spent) return Py_XNewRef(reading);
    OWNED tensor = PyWeakref_NewRef(gradient, NULL);
    OWNED new_entry = tensor ? PyTuple_Pack(KNOWN_SIZE, tensor, version, at->with_values, to_leaf, reading) : NULL;
    return !new_entry || PyDict_SetItem(at->known, key, new_entry) ? NULL : Py_NewRef(reading);
}

static PyObject *read_ports(const AtNode *at, PyObject *ports, PyObject *gradients, int is_spent) {
    if (!PyTuple_Check(ports)) return PyErr_Format(PyExc_TypeError, "expected a tuple of ports");
    OWNED found = PyList_New(0);
    for (Py_ssize_t i = 0; found && i < PyTuple_GET_SIZE(ports); i++) {
        PyObject *port = ITEM(ports, i); /* a GradientPort */
        if (!IS_TUPLE(port, 4)) return PyErr_Format(PyExc_TypeError, "expected a port");
        OWNED gradient = PyObject_GetItem(gradients, ITEM(port, 0));
        if (gradient == Py_None) continue;
        OWNED reading = gradient ? read_gradient(at, gradient, ITEM(port, 3), is_spent) : NULL;
        if (!reading || !add_slot(found, ITEM(port, 1), reading)) return NULL;
    }
    return Py_XNewRef(found);
}

static PyObject *read_gradients(PyObject *shortcut, PyObject *const *args, Py_ssize_t count) {
    if (count != 7 || !PyDict_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected what `_read_gradients` does");
    OWNED cache = PyDict_New();
    const AtNode at = {shortcut, args[0], cache, args[1]};
    OWNED arrived = cache ? read_ports(&at, args[3], args[4], args[2] == Py_True) : NULL;
    OWNED left = arrived ? read_ports(&at, args[5], args[6], 0) : NULL;
    return left ? PyTuple_Pack(2, arrived, left) : NULL;
}

/* ---- the frames of a call ---- */

#if PY_VERSION_HEX < 0x030B0000
static int PyFrame_GetLasti(PyFrameObject *frame) { return frame->f_lasti; }
#endif

static PyObject *path_of(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 2 || !PyFrame_Check(args[0])) return PyErr_Format(PyExc_TypeError, "expected two frames");
    Py_ssize_t used = 0, room = 32;
    OWNED path = PyBytes_FromStringAndSize(NULL, room * (Py_ssize_t)sizeof(int64_t));
    OWNED frame = Py_NewRef(args[0]);
    while (path && frame && frame != args[1]) {
        if (used == room && _PyBytes_Resize(&path, (room *= 2) * (Py_ssize_t)sizeof(int64_t))) return NULL;
        OWNED code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        const int64_t place[] = {(intptr_t)code, PyFrame_GetLasti((PyFrameObject *)frame)};
        memcpy(PyBytes_AS_STRING(path) + used * sizeof(int64_t), place, sizeof place);
        used += 2;
        Py_SETREF(frame, (PyObject *)PyFrame_GetBack((PyFrameObject *)frame));
    }
    if (!path || PyErr_Occurred() || _PyBytes_Resize(&path, used * (Py_ssize_t)sizeof(int64_t))) return NULL;
    return PyTuple_Pack(2, path, frame ? Py_True : Py_False);
}

/* ---- the module. Most functions are first bound to what all their calls share, as by `functools.partial`. ---- */

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

static PyObject *bind_slots_of(PyObject *module, PyObject *spelling) {
    (void)module;
    static PyMethodDef function = FAST(slots_of);
    const int fits = IS_TUPLE(spelling, SPELLING_SIZE) && PyTuple_Check(ITEM(spelling, PLAIN_TYPES));
    if (!fits || !PyDict_Check(ITEM(spelling, TEXTS))) return PyErr_Format(PyExc_TypeError, "expected a spelling");
    return PyCFunction_New(&function, spelling);
}

static PyObject *bind_reader(PyObject *module, PyObject *shortcut) {
    (void)module;
    static PyMethodDef functions[] = {FAST(read_side), FAST(read_gradients)};
    const int fits = IS_TUPLE(shortcut, SHORTCUT_SIZE) && PyDict_Check(ITEM(shortcut, MEMORIES));
    if (!fits) return PyErr_Format(PyExc_TypeError, "expected a shortcut");
    return PyCFunction_New(&functions[ITEM(shortcut, IS_FOR_GRADIENTS) == Py_True], shortcut);
}

static PyMethodDef methods[] = {
    {"bind_slots_of", bind_slots_of, METH_O, NULL}, {"bind_reader", bind_reader, METH_O, NULL}, FAST(path_of), {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_reading", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__reading(void) {
    return (version_name = PyUnicode_InternFromString("_version")) ? PyModule_Create(&definition) : NULL;
}
