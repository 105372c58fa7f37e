/* What the convolution's kernels share: finding weights in a strip, and prefetching. */

enum { VECTORS_IN_PANEL = KP_FILTER_PANEL / KP_LANES, LINE_FLOATS = 16 };

/* Where vector j of a strip's filters starts. */
KP_INLINE size_t strip_offset(size_t panel_step, size_t j) {
  return (j / VECTORS_IN_PANEL * panel_step) + (j % VECTORS_IN_PANEL * KP_LANES);
}

KP_INLINE uintptr_t address_of(const float *base, size_t offset) {
  return (uintptr_t)base + (offset * sizeof *base);
}

/* Works through a list of prefetches, `pace` pieces at a time. */
typedef struct {
  const uintptr_t *next, *end;
  size_t pace;
} prefetcher;

/* For work that calls prefetch_some `rounds` times. */
KP_INLINE prefetcher start_prefetcher(kp_prefetch_list list, size_t rounds) {
  return (prefetcher){list.pieces, list.pieces + list.count, (list.count / (rounds + 1)) + 1};
}

KP_INLINE void prefetch_some(prefetcher *soon) {
  if (soon->next == soon->end) return;
  size_t count = soon->pace;
  do {
    prefetch_to_l2(*soon->next);
    prefetch_to_l2(*soon->next + (LINE_FLOATS * sizeof(float)));
  } while (++soon->next != soon->end && --count);
}
