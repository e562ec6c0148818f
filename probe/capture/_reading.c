/* The loops of sides.py over a call's tensors, and that of stacks.py over its frames. Those files say what they do.
 * An ordinary tensor in the host's memory is read here too; any other is handed to `TensorReader`. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>

#include "../summary/exchange.h"
#include "../summary/owned.h"

#define ITEM PyTuple_GET_ITEM
#define IS_TUPLE(object, size) (PyTuple_Check(object) && PyTuple_GET_SIZE(object) == (size))
enum { EXCHANGES, KINDS, DESCRIBE, SUMMARISE, NUMBER, KEEP, OTHERWISE, IS_FOR_GRADIENTS, SHORTCUT_SIZE }; /* Shortcut */
enum { TEXT, NAME, ORDER, SPAN, CODE, SHAPE, STRIDE, KIND_SIZE }; /* what its `describe` returns */
enum { LAYOUT, SUMMARY, BLOB, STORAGE, PLACE, READING_SIZE };    /* TensorRead */
enum { TENSOR, VERSION, WITH_VALUES, TO_LEAF, READING, KNOWN_SIZE }; /* an entry of KnownGradients */
enum { REMEMBERED = 4096, MAX_VIEWS = 256, NONE = -1 };

typedef struct __attribute__((packed)) { /* LOGGED_TENSOR */
    int32_t summary, blob;
    int64_t origin;
    uint8_t exact_origin;
} Row;

static PyObject *requires_grad, *untyped_storage, *pop, *version_name, *null_text, *true_text, *false_text;

/* ---- one tensor. A function that returns NULL, with an error or without, leaves it to Python. ---- */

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
    OWNED summary = row && row != Py_None ? PyObject_GetItem(ITEM(shortcut, NUMBER), row) : NULL;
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

static PyObject *read_any(PyObject *shortcut, PyObject *tensor, PyObject *with_values, PyObject *cache) {
    PyObject *const given[] = {tensor, with_values, cache};
    OWNED reading = read_ordinary(shortcut, tensor, with_values, cache);
    if (!reading && forgive()) reading = PyObject_Vectorcall(ITEM(shortcut, OTHERWISE), given, 3, NULL);
    if (reading && !IS_TUPLE(reading, READING_SIZE)) return PyErr_Format(PyExc_TypeError, "expected a reading");
    return Py_XNewRef(reading);
}

/* ---- arguments to slots. From here on, NULL or false means an error. ---- */

/* A tensor as it is, or the text of a number or a constant. Py_NotImplemented for any other value. */
static PyObject *slot_value(PyObject *value, PyObject *plain_types) {
    if (value == Py_None) return Py_NewRef(null_text);
    if (PyBool_Check(value)) return Py_NewRef(value == Py_True ? true_text : false_text);
    if (PyLong_CheckExact(value) || (PyFloat_CheckExact(value) && isfinite(PyFloat_AS_DOUBLE(value))))
        return PyObject_Repr(value);
    const int is_tensor = PySet_Contains(plain_types, (PyObject *)Py_TYPE(value));
    return is_tensor < 0 ? NULL : Py_NewRef(is_tensor ? value : Py_NotImplemented);
}

static PyObject *slots_of(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 4 || !PyTuple_Check(args[2]) || !PyTuple_Check(args[3]))
        return PyErr_Format(PyExc_TypeError, "expected the tensor types, `flatten`, the names and the values");
    PyObject *plain_types = args[0], *flatten = args[1], *names = args[2], *values = args[3];
    OWNED slots = PyList_New(0);
    for (Py_ssize_t i = 0; slots && i < PyTuple_GET_SIZE(names) && i < PyTuple_GET_SIZE(values); i++) {
        OWNED value = slot_value(ITEM(values, i), plain_types);
        const int is_done = value != Py_NotImplemented;
        OWNED slot = value ? PyTuple_Pack(2, ITEM(names, i), is_done ? value : ITEM(values, i)) : NULL;
        if (!slot || (is_done && PyList_Append(slots, slot))) return NULL;
        if (is_done) continue;
        OWNED named = PyTuple_Pack(1, slot);
        OWNED extended = named ? PyObject_CallFunctionObjArgs(flatten, named, slots, NULL) : NULL;
        if (!extended) return NULL;
    }
    return Py_XNewRef(slots);
}

/* ---- one side of a record ---- */

/* With `provenance.origin_of`. */
static int fill_row(Row *row, PyObject *reading, PyObject *memories) {
    *row = (Row){PyLong_AsLong(ITEM(reading, SUMMARY)), PyLong_AsLong(ITEM(reading, BLOB)), NONE, 0};
    if (PyErr_Occurred() || ITEM(reading, STORAGE) == Py_None) return !PyErr_Occurred();
    OWNED key = PyWeakref_NewRef(ITEM(reading, STORAGE), NULL);
    OWNED memory = key ? Py_XNewRef(PyDict_GetItemWithError(memories, key)) : NULL;
    if (memory) {
        PyObject *exact = PyDict_GetItem(ITEM(memory, 1), ITEM(reading, PLACE));
        row->origin = PyLong_AsLongLong(exact ? exact : ITEM(memory, 0)), row->exact_origin = exact != NULL;
    }
    return !PyErr_Occurred();
}

/* `provenance.note_output`. */
static int note_output(PyObject *memories, PyObject *reading, int64_t call, Py_ssize_t position, PyObject *written) {
    OWNED index = PyLong_FromSsize_t(position);
    const int is_written = index ? PySequence_Contains(written, index) : -1;
    OWNED output = is_written >= 0 ? PyLong_FromLongLong(call << 32 | position) : NULL;
    OWNED forget = output ? PyObject_GetAttr(memories, pop) : NULL;
    OWNED key = forget ? PyWeakref_NewRef(ITEM(reading, STORAGE), forget) : NULL;
    if (!key) return 0;
    OWNED memory = is_written ? NULL : Py_XNewRef(PyDict_GetItem(memories, key));
    if (!memory) {
        OWNED no_views = PyDict_New();
        memory = no_views ? PyTuple_Pack(2, output, no_views) : NULL;
        if (!memory || PyDict_SetItem(memories, key, memory)) return 0;
    }
    if (PyDict_Size(ITEM(memory, 1)) >= MAX_VIEWS) PyDict_Clear(ITEM(memory, 1));
    return PyDict_SetDefault(ITEM(memory, 1), ITEM(reading, PLACE), output) != NULL;
}

static PyObject *read_side(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 7 || !IS_TUPLE(args[0], SHORTCUT_SIZE) || !PyDict_Check(args[1]) || !PyDict_Check(args[4]))
        return PyErr_Format(PyExc_TypeError, "expected the arguments of `_read_side`, with a shortcut for `read`");
    PyObject *shortcut = args[0], *memories = args[1], *with_values = args[3], *cache = args[4], *written = args[6];
    const int64_t producer = PyLong_AsLongLong(args[5]);
    OWNED slots = PyErr_Occurred() ? NULL : PySequence_Tuple(args[2]);
    const Py_ssize_t size = slots ? PyTuple_GET_SIZE(slots) : 0;
    OWNED form = slots ? PyTuple_New(size) : NULL;
    OWNED readings = form ? PyList_New(0) : NULL;
    OWNED tensors = readings ? PyList_New(0) : NULL;
    OWNED rows = tensors ? PyBytes_FromStringAndSize(NULL, size * (Py_ssize_t)sizeof(Row)) : NULL;
    if (!rows) return NULL;
    if (size) PyObject_GC_UnTrack(form); /* it holds only text, and must not be seen half filled */
    Py_ssize_t filled = 0;
    for (Py_ssize_t i = 0; i < size; i++) {
        PyObject *slot = ITEM(slots, i);
        if (!IS_TUPLE(slot, 2)) return PyErr_Format(PyExc_TypeError, "expected a slot and its value");
        PyObject *value = ITEM(slot, 1), *text = value;
        if (value == Py_None) continue;
        if (!PyUnicode_Check(value)) {
            const int is_read = IS_TUPLE(value, READING_SIZE);
            OWNED reading = is_read ? Py_NewRef(value) : read_any(shortcut, value, with_values, cache);
            if (!reading || !fill_row((Row *)PyBytes_AS_STRING(rows) + PyList_GET_SIZE(readings), reading, memories))
                return NULL;
            if (PyList_Append(readings, reading) || PyList_Append(tensors, value)) return NULL;
            text = ITEM(reading, LAYOUT);
        }
        PyObject *entry = text == value ? Py_NewRef(slot) : PyTuple_Pack(2, ITEM(slot, 0), text);
        if (!entry) return NULL;
        PyTuple_SET_ITEM(form, filled++, entry);
    }
    for (Py_ssize_t i = 0; producer != NONE && i < PyList_GET_SIZE(readings); i++) {
        PyObject *reading = PyList_GET_ITEM(readings, i);
        if (ITEM(reading, STORAGE) != Py_None && !note_output(memories, reading, producer, i, written)) return NULL;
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
    OWNED entry = key ? Py_XNewRef(PyDict_GetItem(at->known, key)) : NULL;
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

/* `given` holds the ports, the gradients, and where their readings go. */
static int read_ports(const AtNode *at, PyObject *const *given, int is_spent) {
    OWNED ports = PySequence_Tuple(given[0]);
    for (Py_ssize_t i = 0; ports && i < PyTuple_GET_SIZE(ports); i++) {
        PyObject *port = ITEM(ports, i); /* a GradientPort */
        if (!IS_TUPLE(port, 4)) return PyErr_Format(PyExc_TypeError, "expected a port"), 0;
        OWNED gradient = PyObject_GetItem(given[1], ITEM(port, 0));
        if (gradient == Py_None) continue;
        OWNED reading = gradient ? read_gradient(at, gradient, ITEM(port, 3), is_spent) : NULL;
        if (!reading || PyObject_SetItem(given[2], ITEM(port, 1), reading)) return 0;
    }
    return ports != NULL;
}

static PyObject *read_gradients(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count != 10 || !IS_TUPLE(args[0], SHORTCUT_SIZE) || !PyDict_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "expected the arguments of `_read_gradients`, with a shortcut for `read`");
    OWNED cache = PyDict_New();
    const AtNode at = {args[0], args[1], cache, args[2]};
    if (!cache || !read_ports(&at, args + 4, args[3] == Py_True) || !read_ports(&at, args + 7, 0)) return NULL;
    Py_RETURN_NONE;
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

#define FAST(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {FAST(slots_of), FAST(read_side), FAST(read_gradients), FAST(path_of), {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_reading", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__reading(void) {
    PyObject **const strings[] = {&requires_grad, &untyped_storage, &pop, &version_name,
                                  &null_text,     &true_text,       &false_text};
    const char *const texts[] = {"requires_grad", "untyped_storage", "pop", "_version", "null", "true", "false"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++)
        if (!(*strings[i] = PyUnicode_InternFromString(texts[i]))) return NULL;
    return prepare_exchange() ? PyModule_Create(&definition) : NULL;
}
