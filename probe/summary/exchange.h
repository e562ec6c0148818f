/* Finds a torch tensor's elements through DLPack's exchange API, in one call instead of one for each attribute. */
#include <Python.h>

#include "cursor.h"

typedef struct { /* DLTensor */
    char *data;
    int32_t device_type, device_index, dims;
    uint8_t kind, bits;
    uint16_t lanes;
    const int64_t *shape, *stride;
    uint64_t byte_offset;
} Described;

typedef struct { /* the start of DLPackExchangeAPI */
    uint32_t major_version, minor_version;
    void *previous, *allocate, *to_managed, *from_managed;
    int (*describe)(void *tensor, Described *);
} Api;

typedef struct {
    const char *address;
    Dtype dtype;
    int dims;
    int64_t offset, shape[MAX_DIMS], stride[MAX_DIMS];
    PyObject *exchange; /* of the tensor's class; borrowed */
} Elements;

/* The items of `tensors.Exchange`. */
enum { API, STORAGE_SIZE, DATA_PTR, STORAGE_OFFSET, IS_NEG, UNTYPED_STORAGE, CDATA, REQUIRES_GRAD, EXCHANGE_SIZE };

static inline PyObject *call_method(PyObject *exchange, int method, PyObject *tensor) {
    return PyObject_Vectorcall(PyTuple_GET_ITEM(exchange, method), &tensor, 1, NULL);
}

static inline PyObject *get_property(PyObject *exchange, int property, PyObject *tensor) {
    PyObject *descriptor = PyTuple_GET_ITEM(exchange, property);
    const descrgetfunc get = Py_TYPE(descriptor)->tp_descr_get;
    return get ? get(descriptor, tensor, NULL) : NULL;
}

/* -1 stands for an error. */
static int64_t ask(PyObject *exchange, int method, PyObject *tensor) {
    PyObject *answer = call_method(exchange, method, tensor);
    const int64_t number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

/* One-byte integers are left out: DLPack gives torch's narrower ones the same description. */
static Dtype dtype_of(const Described *d) {
    enum { INT = 0, FLOAT = 2, BFLOAT = 4, BOOL = 6 };
    switch (d->lanes == 1 ? d->kind << 8 | d->bits : -1) {
        case FLOAT << 8 | 32: return FLOAT32;
        case BFLOAT << 8 | 16: return BFLOAT16;
        case FLOAT << 8 | 16: return FLOAT16;
        case FLOAT << 8 | 64: return FLOAT64;
        case INT << 8 | 64: return INT64;
        case INT << 8 | 32: return INT32;
        case BOOL << 8 | 8: return UINT8;
        default: return DTYPE_COUNT;
    }
}

/* A storage can be shrunk beneath its tensors. */
static int lies_in_storage(const Elements *e, PyObject *tensor) {
    PyObject *function = PyTuple_GET_ITEM(e->exchange, STORAGE_SIZE);
    int32_t (*storage_size)(void **, int64_t *) = NULL;
    if (PyLong_Check(function)) *(void **)&storage_size = PyLong_AsVoidPtr(function);
    PyObject *number = storage_size ? get_property(e->exchange, CDATA, tensor) : NULL;
    void *handle = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    int64_t bytes, last = e->offset, reach;
    if (!handle || storage_size(&handle, &bytes)) return 0;
    for (int dim = 0; dim < e->dims; dim++) {
        if (!e->shape[dim]) return 1;
        if (__builtin_mul_overflow(e->shape[dim] - 1, e->stride[dim], &reach) || reach < 0) return 0;
        if (__builtin_add_overflow(last, reach, &last)) return 0;
    }
    return last < bytes / ITEM_SIZE[e->dtype];
}

/* Returns false, perhaps with an error set, for all but an ordinary tensor that lies whole in the host's memory.
 * `exchanges` maps each plain tensor class to its `Exchange`. */
static int find_elements(Elements *out, PyObject *tensor, PyObject *exchanges) {
    enum { CPU = 1, WIDEST_ITEM = 16 };
    PyObject *exchange = out->exchange = PyDict_GetItemWithError(exchanges, (PyObject *)Py_TYPE(tensor));
    if (!exchange || !PyTuple_Check(exchange) || PyTuple_GET_SIZE(exchange) != EXCHANGE_SIZE) return 0;
    const Api *api = PyCapsule_GetPointer(PyTuple_GET_ITEM(exchange, API), "dlpack_exchange_api");
    if (!api || api->major_version != 1 || !api->describe) return 0;
    /* Asked first, since an error from DLPack takes milliseconds. A tensor with no memory, on the meta device or freed
     * by FSDP, has only its offset in its address. */
    const int64_t address = ask(exchange, DATA_PTR, tensor);
    out->offset = address > 0 ? ask(exchange, STORAGE_OFFSET, tensor) : -1;
    if (out->offset < 0 || address <= out->offset * WIDEST_ITEM) return 0;
    Described d;
    if (api->describe(tensor, &d) || d.device_type != CPU || d.dims >= MAX_DIMS) return 0;
    out->address = (const char *)(intptr_t)address, out->dtype = dtype_of(&d), out->dims = d.dims;
    for (int dim = 0; dim < d.dims; dim++) out->shape[dim] = d.shape[dim], out->stride[dim] = d.stride[dim];
    if (out->dtype == DTYPE_COUNT || ask(exchange, IS_NEG, tensor)) return 0;
    return lies_in_storage(out, tensor);
}

static void start_at(Cursor *cursor, const Elements *e) {
    start(cursor, e->address, ITEM_SIZE[e->dtype]);
    for (int dim = 0; dim < e->dims; dim++) add_axis(cursor, e->shape[dim], e->stride[dim]);
}

/* Sparse, nested and transformed tensors refuse some of the questions, and are left to Python. Ctrl-C is not. */
static int forgive(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return 0;
    PyErr_Clear();
    return 1;
}
