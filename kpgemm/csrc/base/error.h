#ifndef KPGEMM_BASE_ERROR_H
#define KPGEMM_BASE_ERROR_H

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>

#include "base/types.h"

/* Messages quote tags from the model, so anything but printable ASCII is masked. */
__attribute__((format(printf, 2, 3))) static inline void kp_describe(kp_error *error,
                                                                     const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(error->text, sizeof error->text, format, arguments);
  va_end(arguments);
  for (char *letter = error->text; *letter; letter++) {
    if (*letter < ' ' || *letter > '~') *letter = '?';
  }
}

#define kp_fail(...) (kp_describe(__VA_ARGS__), false)

#endif
