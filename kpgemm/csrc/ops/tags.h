/* The pieces of a spec tag. Each function moves `text` past what it takes, or returns false. */
#ifndef KPGEMM_OPS_TAGS_H
#define KPGEMM_OPS_TAGS_H

#include "kernels/output.h"

bool kp_take(const char **text, const char *prefix);

/* The same, but only if a comma or the end follows. */
bool kp_take_word(const char **text, const char *word);

/* A word among names[0..count), whose position it gives. */
bool kp_take_name(const char **text, const char *const *names, size_t count, size_t *position);

/* `prefix`, then up to ten digits. */
bool kp_take_number(const char **text, const char *prefix, size_t *number);

/* `prefix`, then the eight hexadecimal digits of a float's bits. */
bool kp_take_float(const char **text, const char *prefix, float *value);

/* ",precision=NAME", for a precision that this format version has. */
bool kp_take_precision(const char **text, int version, kp_precision *precision);

/* ",activation=NAME", among the first `kinds`. Its absence is no fault. */
bool kp_take_activation(const char **text, size_t kinds, kp_nonlinearity *activation);

#endif
