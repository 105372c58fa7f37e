/* KPGEMM_VERBOSE: one line for each op that runs. */
#ifndef KPGEMM_BASE_TRACE_H
#define KPGEMM_BASE_TRACE_H

#include <stddef.h>

/* What an op says of itself. The strings are constants. */
typedef struct {
  const char *layout;
  const char *arithmetic; /* follows the instruction set, as "+bf16" does; NULL for float32 */
  size_t m, k, n;
} kp_trace;

double kp_seconds(void);

/* The time now, or 0 when tracing is off. */
double kp_trace_begin(void);

/* `name` is the op's name in its model, or NULL. */
void kp_trace_end(double began, const char *host, const char *name, const kp_trace *trace);

#endif
