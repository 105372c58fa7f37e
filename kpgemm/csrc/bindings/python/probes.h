/* Questions about this machine, for `inspect`, `doctor` and the benchmarks. */
#ifndef KPGEMM_BINDINGS_PYTHON_PROBES_H
#define KPGEMM_BINDINGS_PYTHON_PROBES_H

#include <Python.h>

extern PyMethodDef kp_probe_methods[];

#endif
