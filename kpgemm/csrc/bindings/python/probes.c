#include "probes.h"

#include "core/machine.h"

static PyObject *isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  if (kp_isa()) return PyUnicode_FromString(kp_isa());
  PyErr_SetString(PyExc_RuntimeError, kp_status_message(KP_BAD_ISA));
  return NULL;
}

static PyObject *cache_sizes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
  const kp_machine *machine = kp_this_machine();
  return Py_BuildValue("nnn", machine->l1, machine->l2, machine->l3);
}

PyMethodDef kp_probe_methods[] = {
    {"isa", isa, METH_NOARGS, NULL},
    {"cache_sizes", cache_sizes, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
