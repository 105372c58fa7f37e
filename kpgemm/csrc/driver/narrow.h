/* Attention in a lossy precision: the choice of kernels, and the rounded keys and values. */
#ifndef KPGEMM_DRIVER_NARROW_H
#define KPGEMM_DRIVER_NARROW_H

#include "driver/attend.h"
#include "driver/tasks.h"
#include "kernels/attention/narrow.h"

typedef struct {
  kp_precision precision;
  unsigned needs;         /* the CPU's features */
  const char *arithmetic; /* as in kp_trace */
  float gain;             /* its rough speed over float32, on long sequences */
  const kp_narrow_kernels *kernels;
} kp_narrow_method;

/* NULL where the float32 kernels run: for one query, or if the CPU has nothing faster. */
const kp_narrow_method *kp_choose_narrow(kp_precision precision, size_t queries);

/* What one task keeps of a tile and of a head. */
typedef struct {
  const kp_narrow_kernels *kernels;
  kp_narrow_tile tile;
  size_t block_count;
  kp_narrow_block *blocks; /* one whose count is 0 has not been rounded yet */
  size_t key_words, block_words;
  uint32_t *words;
  float *transposed_keys;
} kp_narrow_work;

/* For tiles of at most `width` queries. `work` has its kernels already. */
void kp_lay_out_narrow(kp_narrow_work *work, const kp_attention *problem, size_t width,
                       kp_arena *scratch);

void kp_forget_blocks(const kp_narrow_work *work);

/* Block `index` of the head, which has these keys and values. It is rounded on first use. */
const kp_narrow_block *kp_rounded_block(const kp_narrow_work *work,
                                        const kp_attention_kernels *floats, size_t index,
                                        kp_rows keys, kp_rows values);

#endif
