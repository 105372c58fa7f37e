/* Questions about this machine, for `inspect`, `doctor` and the benchmarks. */
#ifndef KPGEMM_BINDINGS_PYTHON_PROBES_H
#define KPGEMM_BINDINGS_PYTHON_PROBES_H

#include <Python.h>

extern PyMethodDef kp_probe_methods[];

/* A PyArg_ParseTuple converter, from the handle that `parse_op` gives to a kp_format. */
int kp_format_of(PyObject *capsule, void *format);

#endif
