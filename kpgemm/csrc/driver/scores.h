/* Applies an attention's masks, biases and other steps to a block of scores, and bounds the result
 * without computing it. */
#ifndef KPGEMM_DRIVER_SCORES_H
#define KPGEMM_DRIVER_SCORES_H

#include "base/sizes.h"
#include "driver/attend.h"

/* The extent of one block of a step's input, kept for the other heads that share the input. */
typedef struct {
  const void *source;
  kp_extent extent;
} kp_known_extent;

typedef struct {
  const kp_attention *problem;
  const kp_attention_kernels *kernels;
  size_t batch, head;
  kp_range queries, keys;
  size_t width;           /* of a tile's rows, or 0 for a single query's scores */
  float *rows, *operand;  /* scratch, each as large as the scores */
  kp_known_extent *known; /* one for each step, or NULL */
  /* Of each step's bias, or of a number that is 1 where it hides a score and 0 elsewhere. */
  kp_extent extents[KP_MAX_STEPS];
} kp_score_block;

/* The positions that a causal step lets a query see. They may run past the last key. */
kp_range kp_seen_keys(const kp_attention *problem, const kp_score_step *step, size_t query);

/* Fills in the extents, which the functions below need. */
void kp_survey_block(kp_score_block *block);

/* A number that no score exceeds after the steps, if none exceeded `bound` before them. It is NaN
 * if a score may be. */
float kp_score_ceiling(const kp_score_block *block, float bound);

void kp_apply_steps(const kp_score_block *block, float *scores);

/* Sets to 0 the probabilities that steps with `zeroes` hide. */
void kp_zero_hidden(const kp_score_block *block, float *weights);

#endif
