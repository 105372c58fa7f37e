/* What the convolution's kernels share: finding weights in a strip, and storing an output. */

enum { VECTORS_IN_PANEL = KP_FILTER_PANEL / KP_LANES, LINE_FLOATS = 16 };

/* Where vector j of a strip's filters starts. */
KP_INLINE size_t strip_offset(size_t panel_step, size_t j) {
  return (j / VECTORS_IN_PANEL * panel_step) + (j % VECTORS_IN_PANEL * KP_LANES);
}

/* Addresses to prefetch are integers, since they may lie outside any array. */
KP_INLINE uintptr_t address_of(const float *base, size_t offset) {
  return (uintptr_t)base + (offset * sizeof *base);
}

KP_INLINE void prefetch_to_l1(uintptr_t address) {
  __builtin_prefetch((const void *)address, 0, 3);  // NOLINT(*-int-to-ptr)
}

KP_INLINE void prefetch_to_l2(uintptr_t address) {
  __builtin_prefetch((const void *)address, 0, 2);  // NOLINT(*-int-to-ptr)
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

KP_INLINE vec bias_at(const kp_conv_output *output, size_t filter, size_t count) {
  return output->bias ? vec_load_some(output->bias + filter, count) : vec_all(0);
}

/* The output's fields for one vector of filters, of which `count` lanes exist. */
typedef struct {
  vec bias, low, high;
  float *y;
  const float *addend;
  size_t count;
} vector_output;

KP_INLINE vector_output output_from(const kp_conv_output *output, size_t filter, size_t count) {
  return (vector_output){.y = output->y + filter,
                         .addend = output->addend ? output->addend + filter : NULL,
                         .bias = bias_at(output, filter, count),
                         .low = vec_all(output->low),
                         .high = vec_all(output->high),
                         .count = count};
}

KP_INLINE void store_output(vector_output to, size_t offset, vec sum) {
  sum += to.bias;
  if (to.addend) sum += vec_load_some(to.addend + offset, to.count);
  vec_store_some(to.y + offset, vec_at_most(vec_at_least(sum, to.low), to.high), to.count);
}
