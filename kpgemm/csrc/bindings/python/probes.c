#include "probes.h"

#include "core/blocking.h"
#include "core/trace.h"

static const kp_kernels *chosen_kernels(void) {
  const kp_kernels *kernels = kp_this_machine()->kernels;
  if (!kernels) PyErr_SetString(PyExc_RuntimeError, kp_status_message(KP_BAD_ISA));
  return kernels;
}

static PyObject *isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  const kp_kernels *kernels = chosen_kernels();
  return kernels ? PyUnicode_FromString(kernels->name) : NULL;
}

static PyObject *blocking(PyObject *Py_UNUSED(module), PyObject *args) {
  kp_format format;
  Py_ssize_t rows = 0;
  if (!chosen_kernels() || !PyArg_ParseTuple(args, "O&n", kp_format_of, &format, &rows))
    return NULL;
  size_t m = rows > 0 ? (size_t)rows : 1;
  kp_blocking plan;
  kp_plan_blocks(kp_this_machine(), &format, m, false, &plan);
  return Py_BuildValue(
      "nnnnni", kp_tile_start(&plan, kp_next_block(plan.tiles, plan.block_tiles, 1)),
      kp_next_block(format.k, plan.depth, KP_DEPTH_STEP), format.n, kp_min(plan.tile_rows, m),
      kp_min(plan.strip, format.n), (int)kp_blocking_precision(&plan));
}

static PyObject *time_fmas(PyObject *Py_UNUSED(module), PyObject *args) {
  const kp_kernels *kernels = chosen_kernels();
  Py_ssize_t rounds = 0;
  if (!kernels || !PyArg_ParseTuple(args, "n", &rounds)) return NULL;
  double began = kp_seconds(), flops = kernels->spin((size_t)rounds);
  return Py_BuildValue("dd", flops, kp_seconds() - began);
}

static PyObject *time_reads(PyObject *Py_UNUSED(module), PyObject *args) {
  const kp_kernels *kernels = chosen_kernels();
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
    {"time_fmas", time_fmas, METH_VARARGS, NULL},
    {"time_reads", time_reads, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
