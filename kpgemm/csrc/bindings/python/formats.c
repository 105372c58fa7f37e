/* The table of precisions, and packing, for Python. */
#include "module.h"

#include "formats/format.h"

static PyObject *raise_status(kp_status status) {
  if (status == KP_NO_MEMORY) return PyErr_NoMemory();
  PyErr_SetString(status == KP_OUT_OF_RANGE ? PyExc_OverflowError : PyExc_ValueError,
                  kp_status_message(status));
  return NULL;
}

int kp_format_of(PyObject *tuple, void *address) {
  kp_format *format = address;
  size_t bytes = 0;
  if (!PyArg_ParseTuple(tuple, "iinn", &format->layout, &format->precision, &format->k,
                        &format->n)) {
    return 0;
  }
  const kp_status status = kp_packed_bytes(format, &bytes);
  return status == KP_OK || raise_status(status);
}

static PyObject *precisions(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  PyObject *rows = PyTuple_New((Py_ssize_t)kp_precision_count);
  for (size_t i = 0; rows && i < kp_precision_count; i++) {
    const kp_precision_row *each = &kp_precisions[i];
    PyObject *row = Py_BuildValue("s(siO)", each->name, KP_TYPES[each->storage->dtype].name,
                                  each->version, each->any_layout ? Py_True : Py_False);
    if (!row || PyTuple_SetItem(rows, (Py_ssize_t)i, row) != 0) Py_CLEAR(rows);
  }
  return rows;
}

static PyObject *packed_values(PyObject *Py_UNUSED(module), PyObject *tuple) {
  kp_format format;
  if (!kp_format_of(tuple, &format)) return NULL;
  return PyLong_FromSize_t(kp_precisions[format.precision].storage->values(&format));
}

static PyObject *integer_segments(PyObject *Py_UNUSED(module), PyObject *tuple) {
  kp_format format;
  if (!kp_format_of(tuple, &format)) return NULL;
  kp_segments shape;
  kp_find_segments(&format, &shape);
  return Py_BuildValue("nnn", shape.count, shape.depth, shape.columns);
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

PyMethodDef kp_format_methods[] = {
    {"precisions", precisions, METH_NOARGS, NULL},
    {"packed_values", packed_values, METH_O, NULL},
    {"integer_segments", integer_segments, METH_O, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"unpack", unpack, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
