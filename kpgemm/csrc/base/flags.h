/* ANNC_FLAGS, parsed the same way for every host. */
#ifndef KPGEMM_BASE_FLAGS_H
#define KPGEMM_BASE_FLAGS_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef void (*kp_flag_sink)(void *arg, const char *word, size_t length);

/* Whether `text` routes tagged ops to KPGEMM. Each word that it ignores goes to `ignored`. */
bool kp_parse_flags(const char *text, kp_flag_sink ignored, void *arg);

/* The same for ANNC_FLAGS as it is now. An ignored word draws one warning for each process. */
bool kp_routing_enabled(void);

#ifdef __cplusplus
}
#endif

#endif
