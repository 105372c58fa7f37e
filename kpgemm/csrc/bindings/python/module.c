/* kpgemm._native: the core for NumPy, through the limited API and the buffer protocol. */
#include <Python.h>
#include <string.h>

#include "core/flags.h"
#include "core/format.h"
#include "core/gemm.h"
#include "core/op.h"
#include "pool.h"
#include "probes.h"

static const char OP_CAPSULE[] = "kpgemm.op";

/* Below this many multiply-adds, giving up the GIL outweighs the product. */
enum { TINY_PRODUCT = 1 << 15 };

static PyObject *numpy_empty, *numpy_float32;

static PyObject *raise_status(kp_status status) {
  if (status == KP_NO_MEMORY) return PyErr_NoMemory();
  PyErr_SetString(status == KP_OUT_OF_RANGE ? PyExc_OverflowError : PyExc_ValueError,
                  kp_status_message(status));
  return NULL;
}

static PyObject *raise_error(const kp_error *error) {
  PyErr_SetString(kp_isa() ? PyExc_ValueError : PyExc_RuntimeError, error->text);
  return NULL;
}

static void free_op(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, OP_CAPSULE)); }

static PyObject *parse_op(PyObject *Py_UNUSED(module), PyObject *args) {
  const char *layout = NULL, *spec = NULL;
  if (!PyArg_ParseTuple(args, "ss", &layout, &spec)) return NULL;
  bool left = strcmp(layout, kp_layout_names[KP_K4M4]) == 0;
  kp_op *op = PyMem_Malloc(sizeof *op);
  if (!op) return PyErr_NoMemory();
  kp_error error;
  PyObject *capsule = kp_op_parse(left ? NULL : layout, left ? layout : NULL, spec, op, &error)
                          ? PyCapsule_New(op, OP_CAPSULE, free_op)
                          : raise_error(&error);
  if (!capsule) PyMem_Free(op);
  return capsule;
}

int kp_format_of(PyObject *capsule, void *format) {
  const kp_op *op = PyCapsule_GetPointer(capsule, OP_CAPSULE);
  if (op) *(kp_format *)format = op->format;
  return op != NULL;
}

static PyObject *pack(PyObject *Py_UNUSED(module), PyObject *args) {
  kp_format format;
  PyObject *matrix = NULL;
  Py_buffer w, packed;
  if (!PyArg_ParseTuple(args, "O&Ow*", kp_format_of, &format, &matrix, &packed)) return NULL;
  if (PyObject_GetBuffer(matrix, &w, PyBUF_STRIDED_RO) != 0) {
    PyBuffer_Release(&packed);
    return NULL;
  }
  kp_status status = KP_BAD_SIZE;
  int k_axis = format.layout == KP_K4M4;
  if (w.ndim == 2 && w.itemsize == sizeof(float) && (size_t)w.shape[k_axis] == format.k &&
      (size_t)w.shape[1 - k_axis] == format.n) {
    PyThreadState *state = PyEval_SaveThread();
    status = kp_pack(&format, w.buf, w.strides[0] / w.itemsize, w.strides[1] / w.itemsize,
                     packed.buf, (size_t)packed.len);
    PyEval_RestoreThread(state);
  }
  PyBuffer_Release(&w);
  PyBuffer_Release(&packed);
  return status == KP_OK ? Py_NewRef(Py_None) : raise_status(status);
}

static PyObject *unpack(PyObject *Py_UNUSED(module), PyObject *args) {
  kp_format format;
  Py_buffer packed, w;
  if (!PyArg_ParseTuple(args, "O&y*w*", kp_format_of, &format, &packed, &w)) return NULL;
  kp_status status = KP_BAD_SIZE;
  if ((size_t)w.len == format.k * format.n * sizeof(float)) {
    PyThreadState *state = PyEval_SaveThread();
    status = kp_unpack(&(kp_packed){format, packed.buf, (size_t)packed.len}, w.buf);
    PyEval_RestoreThread(state);
  }
  PyBuffer_Release(&w);
  PyBuffer_Release(&packed);
  return status == KP_OK ? Py_NewRef(Py_None) : raise_status(status);
}

/* The buffers of one call: x, the weight, perhaps a bias, then the output. */
typedef struct {
  size_t count;
  Py_buffer views[4];
  kp_tensor tensors[4];
} operands;

static kp_dtype dtype_of(const Py_buffer *view) {
  if (view->len && (uintptr_t)view->buf % (uintptr_t)view->itemsize) return KP_OTHER_TYPE;
  const char *code = view->format + strspn(view->format, PY_LITTLE_ENDIAN ? "=<" : "=>");
  if (strcmp(code, "f") == 0) return KP_FLOAT32;
  if (strcmp(code, "e") == 0) return KP_FLOAT16;
  return strcmp(code, "H") == 0 ? KP_BFLOAT16 : KP_OTHER_TYPE;
}

/* Adds `array` if the core can use it as it is. Sets no exception. */
static bool add_operand(operands *held, PyObject *array, int flags, bool any_type) {
  _Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes are passed as they are");
  Py_buffer *view = &held->views[held->count];
  if (PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return false;
  }
  kp_dtype dtype = view->itemsize ? dtype_of(view) : KP_OTHER_TYPE;
  held->tensors[held->count++] =
      (kp_tensor){dtype, (size_t)view->ndim, (const int64_t *)view->shape, view->buf};
  return any_type || dtype == KP_FLOAT32;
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

/* Whether the last operand has this shape and shares no memory with the others. */
static bool output_is_usable(const operands *held, const kp_shape *shape) {
  const Py_buffer *y = &held->views[held->count - 1];
  if ((size_t)y->ndim != shape->rank) return false;
  for (size_t i = 0; i < shape->rank; i++) {
    if (y->shape[i] != shape->dims[i]) return false;
  }
  for (const Py_buffer *input = held->views; input < y; input++) {
    uintptr_t a = (uintptr_t)input->buf, b = (uintptr_t)y->buf;
    if (a < b + (size_t)y->len && b < a + (size_t)input->len) return false;
  }
  return true;
}

static PyObject *run_op(const kp_op *op, operands *held, PyObject *out, size_t threads) {
  size_t input_count = held->count;
  kp_shape shape;
  kp_error error;
  if (!kp_op_output_shape(op, held->tensors, input_count, &shape, &error)) {
    return raise_error(&error);
  }
  PyObject *result = out == Py_None ? new_array(&shape) : Py_NewRef(out);
  if (!result) return NULL;
  if (!add_operand(held, result, PyBUF_WRITABLE, false) || !output_is_usable(held, &shape)) {
    Py_DECREF(result);
    Py_RETURN_NOTIMPLEMENTED;
  }
  const Py_buffer *y = &held->views[input_count];
  bool tiny = (double)y->len / sizeof(float) * (double)op->format.k < TINY_PRODUCT;
  PyThreadState *state = tiny ? NULL : PyEval_SaveThread();
  bool shared = !tiny && kp_worth_threads(&op->format, y->len / sizeof(float) / op->format.n);
  kp_executor pool = kp_pool_executor(shared ? threads : 1);
  bool ran = kp_op_run(op, held->tensors, input_count, y->buf, &pool, "numpy", &error);
  if (state) PyEval_RestoreThread(state);
  if (ran) return result;
  Py_DECREF(result);
  return raise_error(&error);
}

/* Returns NotImplemented where an array must be converted or copied first. */
static PyObject *matmul(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
  enum { OP, X, WEIGHT, BIAS, ACTIVATION, OUT, THREADS, ARGUMENTS };
  if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "takes %d arguments", ARGUMENTS);
  const kp_op *plain = PyCapsule_GetPointer(args[OP], OP_CAPSULE);
  if (!plain) return NULL;
  kp_op op = *plain;
  op.has_bias = args[BIAS] != Py_None;
  op.activation = (kp_activation)PyLong_AsLong(args[ACTIVATION]);
  size_t threads = PyLong_AsSize_t(args[THREADS]);
  if (PyErr_Occurred()) return NULL;

  operands held;
  held.count = 0;
  bool usable =
      add_operand(&held, args[X], 0, false) && add_operand(&held, args[WEIGHT], 0, true) &&
      (!op.has_bias || (add_operand(&held, args[BIAS], 0, false) && held.tensors[2].rank == 1));
  PyObject *result = usable ? run_op(&op, &held, args[OUT], threads) : Py_NewRef(Py_NotImplemented);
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
    {"pack", pack, METH_VARARGS, NULL},
    {"unpack", unpack, METH_VARARGS, NULL},
    {"matmul", (PyCFunction)(void (*)(void))matmul, METH_FASTCALL, NULL},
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
  if (module && PyModule_AddFunctions(module, kp_probe_methods) != 0) Py_CLEAR(module);
  return module;
}
