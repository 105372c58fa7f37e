#include "base/flags.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static const char SPACES[] = " \t\r\n";

/* Each host library has its own copy of this file, so the note that a process has been warned
 * lives in its environment. */
static const char WARNED[] = "_KPGEMM_WARNED";

typedef enum { UNSET, OFF, ON } setting;

static bool equals(const char *word, size_t length, const char *text) {
  return length == strlen(text) && strncasecmp(word, text, length) == 0;
}

/* UNSET unless `word` is `name`, alone or with a value that we know. */
static setting read_flag(const char *word, size_t length, const char *name) {
  size_t name_length = strlen(name);
  if (length < name_length || memcmp(word, name, name_length) != 0) return UNSET;
  const char *value = word + name_length;
  size_t rest = length - name_length;
  if (rest == 0 || equals(value, rest, "=true") || equals(value, rest, "=1")) return ON;
  if (equals(value, rest, "=false") || equals(value, rest, "=0")) return OFF;
  return UNSET;
}

bool kp_parse_flags(const char *text, kp_flag_sink ignored, void *arg) {
  setting layout_matmul = UNSET, gemm_opt = UNSET;
  // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): strspn stops at the end of the text
  for (text += strspn(text, SPACES); *text; text += strspn(text, SPACES)) {
    size_t length = strcspn(text, SPACES);
    setting specific = read_flag(text, length, "--layout-matmul");
    setting general = read_flag(text, length, "--gemm-opt");
    if (specific != UNSET) {
      layout_matmul = specific;
    } else if (general != UNSET) {
      gemm_opt = general;
    } else if (ignored) {
      ignored(arg, text, length);
    }
    text += length;
  }
  /* The specific flag outranks the general one, in either order. */
  return (layout_matmul != UNSET ? layout_matmul : gemm_opt) == ON;
}

static void warn(void *arg, const char *word, size_t length) {
  char shown[81] = {0};
  for (size_t i = 0; i < length && i < sizeof shown - 1; i++) {
    shown[i] = isprint((unsigned char)word[i]) ? word[i] : '?';
  }
  (void)fprintf(stderr,
                "kpgemm: warning: ignoring '%s' in ANNC_FLAGS; the flags are --layout-matmul and "
                "--gemm-opt\n",
                shown);
  *(bool *)arg = true;
}

bool kp_routing_enabled(void) {
  const char *text = getenv("ANNC_FLAGS");
  if (!text) return false;
  char process[24];
  (void)snprintf(process, sizeof process, "%ld", (long)getpid());
  const char *warned_process = getenv(WARNED);
  bool warned_before = warned_process && strcmp(warned_process, process) == 0;
  bool warned_now = false;
  bool enabled = kp_parse_flags(text, warned_before ? NULL : warn, &warned_now);
  if (warned_now) (void)setenv(WARNED, process, 1);
  return enabled;
}
