/* ANNC_FLAGS: every ignored word lies in the text, and a last flag decides whatever came before. */
#include <string.h>

#include "base/flags.h"
#include "support.h"

static void check_word(void *text, const char *word, size_t length) {
  CHECK(length && word >= (char *)text && length <= strlen(word), "a word outside the text");
}

static bool parse(const uint8_t *data, size_t size, const char *ending) {
  size_t room = size + strlen(ending) + 1;
  char *text = malloc(room);
  CHECK(text, "out of memory");
  (void)snprintf(text, room, "%.*s%s", (int)strnlen((const char *)data, size), data, ending);
  bool enabled = kp_parse_flags(text, check_word, text);
  free(text);
  return enabled;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size == 0) return 0;
  parse(data, size, "");
  CHECK(parse(data, size, " --layout-matmul") && !parse(data, size, " --layout-matmul=0"), "last");
  return 0;
}
