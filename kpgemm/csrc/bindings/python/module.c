/* kpgemm._native: the core for NumPy, through the limited API and the buffer protocol. */
#include "module.h"

#include <string.h>

#include "base/flags.h"
#include "base/scratch.h"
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

static void free_op(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, OP_CAPSULE)); }

static PyObject *parse_op(PyObject *Py_UNUSED(module), PyObject *args) {
  kp_tags tags;
  if (!PyArg_ParseTuple(args, "zzz", &tags.rhs_format, &tags.lhs_format, &tags.spec)) return NULL;
  kp_error error;
  kp_op *op = kp_op_parse(&tags, &error);
  PyObject *capsule = op ? PyCapsule_New(op, OP_CAPSULE, free_op) : raise_error(&error);
  if (!capsule) free(op);
  return capsule;
}

/* The buffers that one call holds: the inputs, then the outputs. */
typedef struct {
  size_t count;
  Py_buffer *views;
} operands;

static kp_dtype dtype_of(const Py_buffer *view) {
  const char *code = view->format + strspn(view->format, PY_LITTLE_ENDIAN ? "=<" : "=>");
  if (!*code || code[1]) return KP_OTHER_TYPE;
  const kp_dtype dtype = kp_dtype_in(KP_IN_PYTHON, *code == 'q' ? 'l' : *code); /* both are int64 */
  const size_t bytes = kp_dtype_bytes(dtype);
  const bool is_aligned = !view->len || ((uintptr_t)view->buf & (bytes - 1)) == 0;
  return is_aligned && (size_t)view->itemsize == bytes ? dtype : KP_OTHER_TYPE;
}

static bool hold(operands *held, PyObject *array, int flags, kp_tensor *tensor) {
  _Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes are passed as they are");
  Py_buffer *view = &held->views[held->count];
  if (PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) return false;
  held->count++;
  *tensor =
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

/* The array must be float32 of the output's shape, and share no memory with the other operands. */
static bool hold_output(operands *held, PyObject *array, kp_result *output) {
  kp_tensor tensor;
  if (!hold(held, array, PyBUF_WRITABLE, &tensor)) return false;
  const Py_buffer *y = &held->views[held->count - 1];
  bool usable = tensor.dtype == KP_FLOAT32 && tensor.rank == output->shape.rank;
  for (size_t i = 0; usable && i < tensor.rank; i++)
    usable = tensor.dims[i] == output->shape.dims[i];
  for (const Py_buffer *other = held->views; usable && other < y; other++) {
    const uintptr_t a = (uintptr_t)other->buf, b = (uintptr_t)y->buf;
    usable = a >= b + (size_t)y->len || b >= a + (size_t)other->len;
  }
  output->data = y->buf;
  if (!usable)
    PyErr_SetString(PyExc_ValueError, "the output has another type or shape, or overlaps an input");
  return usable;
}

/* One array, or a tuple of several. `out`, unless it is None, serves as the first. */
static PyObject *hold_outputs(operands *held, PyObject *out, const kp_call *call) {
  PyObject *all = call->output_count > 1 ? PyTuple_New((Py_ssize_t)call->output_count) : NULL;
  for (size_t i = 0; i < call->output_count && (all || call->output_count == 1); i++) {
    PyObject *array = i || out == Py_None ? new_array(&call->outputs[i].shape) : Py_NewRef(out);
    if (array && !hold_output(held, array, &call->outputs[i])) Py_CLEAR(array);
    if (!all) return array;
    if (!array || PyTuple_SetItem(all, (Py_ssize_t)i, array) != 0) Py_CLEAR(all);
  }
  return all;
}

/* The square of an op's rough work: for a product, (m k)(k n)(m n). Sizes are counted as floats. */
static double squared_work(const Py_buffer *views, size_t inputs) {
  const double first = (double)views[0].len / 4,
               second = inputs > 1 ? (double)views[1].len / 4 : first;
  return first * second * (double)views[inputs].len / 4;
}

static PyObject *run_on(const kp_op *op, kp_call call, operands *held, PyObject *out,
                        size_t threads) {
  kp_error error;
  if (!kp_op_plan(op, &call, &error)) return raise_error(&error);
  PyObject *result = hold_outputs(held, out, &call);
  if (!result) return NULL;
  const double work = squared_work(held->views, call.input_count);
  PyThreadState *state = work < TINY_WORK * TINY_WORK ? NULL : PyEval_SaveThread();
  const kp_executor pool = kp_pool_executor(work < LONE_WORK * LONE_WORK ? 1 : threads);
  kp_scratch scratch;
  call.executor = &pool;
  call.scratch = kp_take_scratch(&scratch, call.scratch_bytes);
  const bool ran = kp_op_run(op, &call, &error);
  kp_free_scratch(&scratch);
  if (state) PyEval_RestoreThread(state);
  if (ran) return result;
  Py_DECREF(result);
  return raise_error(&error);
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

  kp_tensor inputs[KP_MAX_INPUTS];
  kp_result outputs[op->output_count];
  Py_buffer views[KP_MAX_INPUTS + op->output_count];
  const kp_call call = {inputs, (size_t)(count - INPUTS), outputs, op->output_count,
                        .host = "numpy"};
  operands held = {0, views};
  bool usable = true;
  for (size_t i = 0; usable && i < call.input_count; i++)
    usable = hold(&held, args[INPUTS + i], 0, &inputs[i]);
  PyObject *result = usable ? run_on(op, call, &held, args[OUT], threads) : NULL;
  while (held.count) PyBuffer_Release(&views[--held.count]);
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

static PyObject *set_cpu_quota(PyObject *Py_UNUSED(module), PyObject *cpus) {
  const size_t count = PyLong_AsSize_t(cpus);
  if (PyErr_Occurred()) return NULL;
  kp_pool_set_quota(count);
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"set_cpu_quota", set_cpu_quota, METH_O, NULL},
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
