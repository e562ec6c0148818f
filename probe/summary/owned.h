/* Declares a reference that is given back at the end of its scope. It may be NULL. */
#include <Python.h>

static inline void release(PyObject **reference) { Py_XDECREF(*reference); }

#define OWNED __attribute__((cleanup(release))) PyObject *
