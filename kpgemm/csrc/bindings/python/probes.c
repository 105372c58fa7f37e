/* Questions about this machine, for `inspect`, `doctor` and the benchmarks. */
#include "module.h"

#include <stdlib.h>

#include "driver/narrow.h"
#include "driver/product.h"
#include "kernels/basic/basic.h"
#include "ops/conv.h"

static const kp_basic_kernels *chosen_kernels(void) {
  if (kp_isa()) return kp_basic();
  PyErr_SetString(PyExc_RuntimeError, kp_status_message(KP_BAD_ISA));
  return NULL;
}

static PyObject *isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  return chosen_kernels() ? PyUnicode_FromString(kp_isa()) : NULL;
}

static PyObject *blocking(PyObject *Py_UNUSED(module), PyObject *args) {
  kp_problem problem = {.x_depth = 1, .y_column = 1};
  Py_ssize_t rows = 0;
  if (!chosen_kernels() || !PyArg_ParseTuple(args, "O&n", kp_format_of, &problem.format, &rows)) {
    return NULL;
  }
  problem.m = rows > 0 ? (size_t)rows : 1;
  const kp_method *method = kp_choose_method(&problem);
  const kp_block_sizes sizes = method->blocks(method, &problem);
  return Py_BuildValue("nnnnnszd", sizes.rows, sizes.depth, sizes.columns, sizes.tile_rows,
                       sizes.tile_columns, method->name, method->arithmetic, (double)method->gain);
}

static PyObject *attention_gain(PyObject *Py_UNUSED(module), PyObject *args) {
  kp_format format;
  if (!chosen_kernels() || !PyArg_ParseTuple(args, "O&", kp_format_of, &format)) return NULL;
  const kp_narrow_method *method = kp_choose_narrow(format.precision, SIZE_MAX);
  return PyFloat_FromDouble(method ? method->gain : 1);
}

static PyObject *conv_tiling(PyObject *Py_UNUSED(module), PyObject *args) {
  kp_tags tags = {0};
  PyObject *dims = NULL;
  Py_ssize_t buffer_bytes = 0;
  unsigned char lanes = 0;
  kp_shape x = {0};
  if (!PyArg_ParseTuple(args, "sO!nb", &tags.spec, &PyTuple_Type, &dims, &buffer_bytes, &lanes) ||
      !PyArg_ParseTuple(dims, "nnn|n", &x.dims[0], &x.dims[1], &x.dims[2], &x.dims[3])) {
    return NULL;
  }
  x.rank = (size_t)PyTuple_Size(dims);
  kp_conv_plan plan;
  kp_error error;
  kp_op *op = kp_op_parse(&tags, &error);
  const bool planned =
      op && kp_plan_conv(op, &x, buffer_bytes > 0 ? (size_t)buffer_bytes : 0, lanes, &plan, &error);
  free(op);
  if (!planned) {
    PyErr_SetString(PyExc_ValueError, error.text);
    return NULL;
  }
  return Py_BuildValue("snnnnnndddd", plan.form, plan.images, plan.rows, plan.columns,
                       plan.channels, plan.filters, plan.held_filters, plan.buffer_bytes,
                       plan.bytes_moved, plan.multiplications, plan.work);
}

static PyObject *time_fmas(PyObject *Py_UNUSED(module), PyObject *args) {
  const kp_basic_kernels *kernels = chosen_kernels();
  Py_ssize_t rounds = 0;
  if (!kernels || !PyArg_ParseTuple(args, "n", &rounds)) return NULL;
  double began = kp_seconds(), flops = kernels->spin((size_t)rounds);
  return Py_BuildValue("dd", flops, kp_seconds() - began);
}

static PyObject *time_reads(PyObject *Py_UNUSED(module), PyObject *args) {
  const kp_basic_kernels *kernels = chosen_kernels();
  Py_buffer values;
  Py_ssize_t rounds = 0;
  if (!kernels || !PyArg_ParseTuple(args, "y*n", &values, &rounds)) return NULL;
  double began = kp_seconds();
  while (rounds-- > 0) kernels->read(values.buf, (size_t)values.len / 4096 * 1024);
  double seconds = kp_seconds() - began;
  PyBuffer_Release(&values);
  return PyFloat_FromDouble(seconds);
}

static PyObject *cache_sizes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  const kp_machine *machine = kp_this_machine();
  return Py_BuildValue("nnn", machine->l1, machine->l2, machine->l3);
}

PyMethodDef kp_probe_methods[] = {
    {"isa", isa, METH_NOARGS, NULL},
    {"cache_sizes", cache_sizes, METH_NOARGS, NULL},
    {"blocking", blocking, METH_VARARGS, NULL},
    {"attention_gain", attention_gain, METH_VARARGS, NULL},
    {"conv_tiling", conv_tiling, METH_VARARGS, NULL},
    {"time_fmas", time_fmas, METH_VARARGS, NULL},
    {"time_reads", time_reads, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
