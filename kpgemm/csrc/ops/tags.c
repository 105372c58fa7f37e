#include "ops/tags.h"

#include <stdint.h>
#include <string.h>

#include "formats/format.h"

static const char *const ACTIVATION_NAMES[] = {"none",       "relu",       "gelu", "gelu-tanh",
                                               "sigmoid",    "tanh",       "silu", "relu6",
                                               "hard-swish", "leaky-relu", "clip"};

bool kp_take(const char **text, const char *prefix) {
  const size_t length = strlen(prefix);
  if (strncmp(*text, prefix, length) != 0) return false;
  *text += length;
  return true;
}

bool kp_take_word(const char **text, const char *word) {
  const char *rest = *text;
  if (!kp_take(&rest, word) || (*rest && *rest != ',')) return false;
  *text = rest;
  return true;
}

bool kp_take_name(const char **text, const char *const *names, size_t count, size_t *position) {
  for (*position = 0; *position < count; (*position)++) {
    if (kp_take_word(text, names[*position])) return true;
  }
  return false;
}

bool kp_take_number(const char **text, const char *prefix, size_t *number) {
  const char *rest = *text;
  size_t digits = kp_take(&rest, prefix) ? strspn(rest, "0123456789") : 0;
  if (digits == 0 || digits > 10) return false;
  for (*number = 0; digits--; rest++) *number = (*number * 10) + (size_t)(*rest - '0');
  *text = rest;
  return true;
}

bool kp_take_float(const char **text, const char *prefix, float *value) {
  const char *rest = *text;
  if (!kp_take(&rest, prefix) || strspn(rest, "0123456789abcdef") != 8) return false;
  uint32_t bits = 0;
  for (*text = rest + 8; rest < *text; rest++) {
    bits = (bits << 4) | (uint32_t)(*rest <= '9' ? *rest - '0' : *rest - 'a' + 10);
  }
  memcpy(value, &bits, sizeof bits);
  return true;
}

bool kp_take_precision(const char **text, int version, kp_precision *precision) {
  if (!kp_take(text, ",precision=")) return false;
  for (size_t i = 0; i < kp_precision_count; i++) {
    if (kp_precisions[i].version <= version && kp_take_word(text, kp_precisions[i].name)) {
      *precision = (kp_precision)i;
      return true;
    }
  }
  return false;
}

bool kp_take_activation(const char **text, size_t kinds, kp_nonlinearity *activation) {
  if (!kp_take(text, ",activation=")) return true;
  size_t position = 0;
  if (!kp_take_name(text, ACTIVATION_NAMES, kinds, &position)) return false;
  activation->kind = (unsigned)position;
  return position != KP_NO_ACTIVATION;
}
