/* The parts of kpgemm._native. */
#ifndef KPGEMM_BINDINGS_PYTHON_MODULE_H
#define KPGEMM_BINDINGS_PYTHON_MODULE_H

#include <Python.h>

extern PyMethodDef kp_format_methods[], kp_probe_methods[];

/* A PyArg_ParseTuple converter, from (layout, precision, k, n) as numbers to a valid kp_format. */
int kp_format_of(PyObject *tuple, void *format);

#endif
