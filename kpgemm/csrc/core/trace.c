#include "core/trace.h"

#include <stdio.h>
#include <time.h>

#include "core/format.h"
#include "core/machine.h"

double kp_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (1e-9 * (double)now.tv_nsec);
}

double kp_trace_begin(void) { return kp_this_machine()->verbose ? kp_seconds() : 0; }

void kp_trace_end(double began, const char *host, const kp_format *format, size_t m,
                  kp_precision ran) {
  if (began == 0) return;
  /* Printed as integers, since the host's locale may write a decimal comma. */
  unsigned long tenths = (unsigned long)((kp_seconds() - began) * 1e7);
  bool left = format->layout == KP_K4M4;
  (void)fprintf(stderr, "kpgemm,%s,%s%s%s,%s,%zu,%zu,%zu,%lu.%lu\n", host, kp_isa(),
                ran == KP_F32 ? "" : "+", ran == KP_F32 ? "" : kp_precision_names[ran],
                kp_layout_names[format->layout], left ? format->n : m, format->k,
                left ? m : format->n, tenths / 10, tenths % 10);
}
