/* kpgemm._native: the core for NumPy, through the limited API and the buffer protocol. */
#include "module.h"

#include <string.h>

#include "base/flags.h"
#include "ops/op.h"
#include "pool.h"

static const char OP_CAPSULE[] = "kpgemm.op";

/* Below so many multiply-adds, giving up the GIL outweighs the op, and counting CPUs is in vain. */
static const double TINY_WORK = 0x1p15, LONE_WORK = 0x1p16;

static PyObject *numpy_empty, *numpy_float32;

static PyObject *raise_error(const kp_error *error) {
  PyErr_SetString(kp_isa() ? PyExc_ValueError : PyExc_RuntimeError, error->text);
  return NULL;
}

static void free_op(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, OP_CAPSULE)); }

static PyObject *parse_op(PyObject *Py_UNUSED(module), PyObject *args) {
  kp_tags tags;
  if (!PyArg_ParseTuple(args, "zzz", &tags.rhs_format, &tags.lhs_format, &tags.spec)) return NULL;
  kp_op *op = PyMem_Malloc(sizeof *op);
  if (!op) return PyErr_NoMemory();
  kp_error error;
  PyObject *capsule =
      kp_op_parse(&tags, op, &error) ? PyCapsule_New(op, OP_CAPSULE, free_op) : raise_error(&error);
  if (!capsule) PyMem_Free(op);
  return capsule;
}

/* The buffers of one call: the inputs, then the output. */
typedef struct {
  size_t count;
  Py_buffer views[KP_MAX_INPUTS + 1];
  kp_tensor tensors[KP_MAX_INPUTS + 1];
} operands;

/* NumPy has no bfloat16, so its bits come as uint16. */
static kp_dtype dtype_of(const Py_buffer *view) {
  static const char codes[KP_DTYPES] = {[KP_FLOAT32] = 'f', [KP_FLOAT16] = 'e', [KP_BFLOAT16] = 'H',
                                        [KP_SINT8] = 'b',   [KP_SINT16] = 'h',  [KP_BOOL] = '?'};
  const char *code = view->format + strspn(view->format, PY_LITTLE_ENDIAN ? "=<" : "=>");
  const char *found = *code && !code[1] ? memchr(codes, *code, sizeof codes) : NULL;
  if (!found || (view->len && (uintptr_t)view->buf % (uintptr_t)view->itemsize))
    return KP_OTHER_TYPE;
  return (kp_dtype)(found - codes);
}

static bool add_operand(operands *held, PyObject *array, int flags) {
  _Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes are passed as they are");
  Py_buffer *view = &held->views[held->count];
  if (PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) return false;
  held->tensors[held->count++] =
      (kp_tensor){dtype_of(view), (size_t)view->ndim, (const int64_t *)view->shape, view->buf};
  return true;
}

static PyObject *new_array(const kp_shape *shape) {
  PyObject *dims = PyTuple_New((Py_ssize_t)shape->rank);
  for (size_t i = 0; dims && i < shape->rank; i++) {
    PyObject *size = PyLong_FromLongLong(shape->dims[i]);
    if (!size || PyTuple_SetItem(dims, (Py_ssize_t)i, size) != 0) Py_CLEAR(dims);
  }
  if (!dims) return NULL;
  PyObject *array = PyObject_CallFunctionObjArgs(numpy_empty, dims, numpy_float32, NULL);
  Py_DECREF(dims);
  return array;
}

/* Whether the last operand is float32 of this shape, and shares no memory with the others. */
static bool output_is_usable(const operands *held, const kp_shape *shape) {
  const Py_buffer *y = &held->views[held->count - 1];
  if (held->tensors[held->count - 1].dtype != KP_FLOAT32 || (size_t)y->ndim != shape->rank) {
    return false;
  }
  for (size_t i = 0; i < shape->rank; i++) {
    if (y->shape[i] != shape->dims[i]) return false;
  }
  for (const Py_buffer *input = held->views; input < y; input++) {
    uintptr_t a = (uintptr_t)input->buf, b = (uintptr_t)y->buf;
    if (a < b + (size_t)y->len && b < a + (size_t)input->len) return false;
  }
  return true;
}

/* The square of an op's rough work: for a product, (m k)(k n)(m n). Sizes are counted as floats. */
static double squared_work(const operands *held) {
  const double first = (double)held->views[0].len / 4;
  const double second = held->count > 2 ? (double)held->views[1].len / 4 : first;
  return first * second * (double)held->views[held->count - 1].len / 4;
}

static bool fill(const kp_op *op, operands *held, PyObject *result, const kp_shape *shape,
                 size_t threads) {
  const size_t input_count = held->count;
  if (!add_operand(held, result, PyBUF_WRITABLE)) return false;
  if (!output_is_usable(held, shape)) {
    PyErr_SetString(PyExc_ValueError, "the output has another type or shape, or overlaps an input");
    return false;
  }
  const double work = squared_work(held);
  PyThreadState *state = work < TINY_WORK * TINY_WORK ? NULL : PyEval_SaveThread();
  const kp_executor pool = kp_pool_executor(work < LONE_WORK * LONE_WORK ? 1 : threads);
  const kp_call call = {held->tensors, input_count, held->views[input_count].buf, &pool, shape,
                        "numpy",       NULL};
  kp_error error;
  const bool ran = kp_op_run(op, &call, &error);
  if (state) PyEval_RestoreThread(state);
  return ran || raise_error(&error);
}

static PyObject *run_on(const kp_op *op, operands *held, PyObject *out, size_t threads) {
  kp_shape shape;
  kp_error error;
  if (!kp_op_output_shape(op, held->tensors, held->count, &shape, &error))
    return raise_error(&error);
  PyObject *result = out == Py_None ? new_array(&shape) : Py_NewRef(out);
  if (result && !fill(op, held, result, &shape, threads)) Py_CLEAR(result);
  return result;
}

/* Copies nothing: an array that is strided, unaligned or of another type is a ValueError. */
static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
  enum { OP, OUT, THREADS, INPUTS };
  if (count <= INPUTS || count > INPUTS + KP_MAX_INPUTS) {
    return PyErr_Format(PyExc_TypeError, "takes 1 to %d inputs", KP_MAX_INPUTS);
  }
  const kp_op *op = PyCapsule_GetPointer(args[OP], OP_CAPSULE);
  const size_t threads = op ? PyLong_AsSize_t(args[THREADS]) : 0;
  if (!op || PyErr_Occurred()) return NULL;

  operands held;
  held.count = 0;
  bool usable = true;
  for (Py_ssize_t i = INPUTS; usable && i < count; i++) usable = add_operand(&held, args[i], 0);
  PyObject *result = usable ? run_on(op, &held, args[OUT], threads) : NULL;
  while (held.count) PyBuffer_Release(&held.views[--held.count]);
  return result;
}

static void collect_word(void *words, const char *word, size_t length) {
  if (PyErr_Occurred()) return;
  PyObject *text = PyUnicode_DecodeFSDefaultAndSize(word, (Py_ssize_t)length);
  if (text) PyList_Append(words, text);
  Py_XDECREF(text);
}

static PyObject *parse_flags(PyObject *Py_UNUSED(module), PyObject *args) {
  const char *text = NULL;
  PyObject *words = PyArg_ParseTuple(args, "y", &text) ? PyList_New(0) : NULL;
  if (!words) return NULL;
  bool enabled = kp_parse_flags(text, collect_word, words);
  PyObject *result = PyErr_Occurred() ? NULL : PyTuple_Pack(2, enabled ? Py_True : Py_False, words);
  Py_DECREF(words);
  return result;
}

static PyObject *routing_enabled(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  return PyBool_FromLong(kp_routing_enabled());
}

static PyMethodDef methods[] = {
    {"parse_op", parse_op, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"parse_flags", parse_flags, METH_VARARGS, NULL},
    {"routing_enabled", routing_enabled, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT,
                                 .m_name = "kpgemm._native",
                                 .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
  PyObject *numpy = PyImport_ImportModule("numpy");
  if (!numpy) return NULL;
  numpy_empty = PyObject_GetAttrString(numpy, "empty");
  if (numpy_empty) numpy_float32 = PyObject_CallMethod(numpy, "dtype", "s", "float32");
  Py_DECREF(numpy);
  PyObject *module = numpy_float32 ? PyModule_Create(&definition) : NULL;
  if (module && PyModule_AddFunctions(module, kp_format_methods) != 0) Py_CLEAR(module);
  if (module && PyModule_AddFunctions(module, kp_probe_methods) != 0) Py_CLEAR(module);
  return module;
}
