/* KPGEMM_VERBOSE: one line for each product run. */
#ifndef KPGEMM_CORE_TRACE_H
#define KPGEMM_CORE_TRACE_H

#include "kpgemm.h"

double kp_seconds(void);

/* The time now, or 0 when tracing is off. */
double kp_trace_begin(void);

void kp_trace_end(double began, const char *host, const kp_format *format, size_t m,
                  kp_precision ran);

#endif
