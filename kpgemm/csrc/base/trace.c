#include "base/trace.h"

#include <stdio.h>
#include <time.h>

#include "base/machine.h"

enum { LONGEST_NAME = 2000 };

double kp_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (1e-9 * (double)now.tv_nsec);
}

double kp_trace_begin(void) { return kp_this_machine()->verbosity ? kp_seconds() : 0; }

void kp_trace_end(double began, const char *host, const char *name, const kp_trace *trace) {
  if (began == 0) return;
  /* Printed as integers, since the host's locale may write a decimal comma. */
  const unsigned long tenths = (unsigned long)((kp_seconds() - began) * 1e7);
  const kp_machine *machine = kp_this_machine();
  char name_field[LONGEST_NAME + 2] = "";
  if (machine->verbosity > 1)
    (void)snprintf(name_field, sizeof name_field, ",%s", name ? name : "");
  /* The name comes from the model, and must not start a line of its own. */
  for (char *letter = name_field; *letter; letter++) {
    if ((unsigned char)*letter < ' ' || *letter == 0x7f) *letter = '?';
  }
  (void)fprintf(stderr, "kpgemm,%s,%s%s,%s,%zu,%zu,%zu,%lu.%lu%s\n", host, machine->isa,
                trace->arithmetic ? trace->arithmetic : "", trace->layout, trace->m, trace->k,
                trace->n, tenths / 10, tenths % 10, name_field);
}
