/* `template % tuple(numbers)` for "%.9g", "%d" and "%%", several times faster. A step's CSV has thousands of numbers,
 * and Python's exact conversion of them would be a monitor's largest single cost. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>

enum { DIGITS = 9, MAX_WIDTH = 24, MAX_EXPONENT = 60 };
static double scales[2 * MAX_EXPONENT + 1]; /* bring a number of each exponent to nine digits before the point */

/* Returns false for what float64 cannot round with certainty. */
static int nine_digits(double magnitude, char *digits, int *exponent) {
    if (!(magnitude > 1e-59 && magnitude < 1e59)) return 0;
    *exponent = (int)floor(ilogb(magnitude) * 0.30102999566398120);
    if (magnitude * scales[MAX_EXPONENT + *exponent] >= 1e9) ++*exponent;
    const double scaled = magnitude * scales[MAX_EXPONENT + *exponent];
    uint32_t whole = (uint32_t)(scaled + 0.5);
    if (scaled < 1e8 + 1e-3 || whole >= 1000000000 || fabs(scaled - whole) > 0.499) return 0;
    for (int i = DIGITS - 1; i >= 0; i--, whole /= 10) digits[i] = (char)('0' + whole % 10);
    return 1;
}

static char *put(char *out, const char *text, int count) { return (char *)memcpy(out, text, (size_t)count) + count; }

static char *put_float(char *out, double number) {
    char digits[DIGITS];
    int exponent, count = DIGITS;
    if (!nine_digits(fabs(number), digits, &exponent)) {
        char *exact = PyOS_double_to_string(number, 'g', DIGITS, 0, NULL);
        out = exact ? put(out, exact, (int)strlen(exact)) : NULL;
        PyMem_Free(exact);
        return out;
    }
    while (digits[count - 1] == '0') count--;
    if (number < 0) *out++ = '-';
    const int is_scientific = exponent < -4 || exponent >= DIGITS, before_point = is_scientific ? 1 : exponent + 1;
    if (before_point <= 0) return put(put(out, "0.000", 2 - before_point), digits, count);
    out = put(out, digits, before_point);
    if (count > before_point) out = put(put(out, ".", 1), digits + before_point, count - before_point);
    const char suffix[] = {'e', exponent < 0 ? '-' : '+', (char)('0' + abs(exponent) / 10), (char)('0' + abs(exponent) % 10)};
    return put(out, suffix, is_scientific ? 4 : 0);
}

/* Returns the end of the output, or NULL if the template and the numbers do not fit each other. */
static char *expand(char *out, const char *at, const char *end, const double *number, const double *last) {
    while (out && at < end) {
        if (*at != '%') *out++ = *at++;
        else if (at[1] == '%') *out++ = '%', at += 2;
        else if (number == last) return NULL;
        else if (!strncmp(at, "%.9g", 4)) out = put_float(out, *number++), at += 4;
        else if (at[1] == 'd' && *number == 0) *out++ = '0', number++, at += 2;
        else if (at[1] == 'd' && fabs(*number) < 1e18) out += sprintf(out, "%lld", (long long)*number++), at += 2;
        else return NULL;
    }
    return number == last ? out : NULL;
}

static PyObject *fill(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *template, *result = NULL;
    Py_buffer numbers;
    if (!PyArg_ParseTuple(args, "Sy*", &template, &numbers)) return NULL;
    const char *text = PyBytes_AS_STRING(template);
    const Py_ssize_t size = PyBytes_GET_SIZE(template), count = numbers.len / (Py_ssize_t)sizeof(double);
    char *start = PyMem_Malloc((size_t)(size + count * MAX_WIDTH + 1));
    char *end = start ? expand(start, text, text + size, numbers.buf, (const double *)numbers.buf + count) : NULL;
    if (end) result = PyBytes_FromStringAndSize(start, end - start);
    else if (!start) PyErr_NoMemory();
    else if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the numbers do not fit the template");
    PyMem_Free(start);
    PyBuffer_Release(&numbers);
    return result;
}

static PyMethodDef methods[] = {{"fill", fill, METH_VARARGS, NULL}, {0}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_digits", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__digits(void) {
    for (int exponent = -MAX_EXPONENT; exponent <= MAX_EXPONENT; exponent++)
        scales[MAX_EXPONENT + exponent] = pow(10, DIGITS - 1 - exponent);
    return PyModule_Create(&definition);
}
