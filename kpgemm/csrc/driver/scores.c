#include "driver/scores.h"

#include <math.h>
#include <string.h>

static bool has_operand(kp_step_kind kind) { return kind <= KP_STEP_CAUSAL_END; }

kp_range kp_seen_keys(const kp_attention *problem, const kp_score_step *step, size_t query) {
  const int64_t cached = (int64_t)problem->keys - (int64_t)problem->queries;
  const int64_t reach =
      (int64_t)query + 1 + step->shift + (step->kind == KP_STEP_CAUSAL_END ? cached : 0);
  size_t end = reach > 0 ? (size_t)reach : 0;
  if (step->opposite) return (kp_range){end, SIZE_MAX};
  if (problem->window_stops) end = kp_min(end, problem->keys);
  return (kp_range){problem->window && end > problem->window ? end - problem->window : 0, end};
}

/* The same among the block's keys, counted from its first. */
static kp_range visible_keys(const kp_score_block *block, size_t index, size_t query) {
  const kp_score_step *step = &block->problem->form->steps[index];
  const kp_range seen = kp_seen_keys(block->problem, step, query), own = block->keys;
  return (kp_range){kp_min(kp_max(seen.begin, own.begin), own.end) - own.begin,
                    kp_min(kp_max(seen.end, own.begin), own.end) - own.begin};
}

static const void *source_of(const kp_score_block *block, size_t index) {
  const kp_head_tensor *input = &block->problem->step_inputs[index];
  const size_t offset =
      kp_head_offset(input->strides, block->batch, block->head, block->queries.begin) +
      (block->keys.begin * input->strides.column);
  const bool is_bias = block->problem->form->steps[index].kind == KP_STEP_BIAS;
  return (const char *)input->data + (offset * (is_bias ? sizeof(float) : 1));
}

static void fill(float *to, size_t count, float value) {
  for (size_t i = 0; i < count; i++) to[i] = value;
}

/* A step's operand as floats, with a row for each query, or one row for all with a stride of 0. */
static kp_rows operand_rows(const kp_score_block *block, size_t index) {
  const kp_step_kind kind = block->problem->form->steps[index].kind;
  const size_t keys = kp_length(block->keys);
  kp_rows rows = {block->rows, kp_length(block->queries), keys, keys};
  if (kp_is_causal(kind)) {
    for (size_t row = 0; row < rows.rows; row++) {
      const kp_range visible = visible_keys(block, index, block->queries.begin + row);
      float *to = block->rows + (row * keys);
      memset(to, 0x3f, keys * sizeof(float)); /* any float but 0 marks a hidden score */
      memset(to + visible.begin, 0, kp_length(visible) * sizeof(float));
    }
    return rows;
  }
  const kp_head_strides strides = block->problem->step_inputs[index].strides;
  const float *bias = source_of(block, index);
  const uint8_t *mask = source_of(block, index);
  if (!strides.row) rows = (kp_rows){block->rows, 1, keys, 0};
  if (kind == KP_STEP_BIAS && strides.column) return (kp_rows){bias, rows.rows, keys, strides.row};
  for (size_t row = 0; row < rows.rows; row++) {
    float *to = block->rows + (row * keys);
    if (kind == KP_STEP_BIAS) {
      fill(to, keys, bias[row * strides.row]);
    } else if (strides.column) {
      block->kernels->mark_hidden(mask + (row * strides.row), keys, kind == KP_STEP_DROP, to);
    } else {
      fill(to, keys, (mask[row * strides.row] != 0) == (kind == KP_STEP_DROP) ? 1 : 0);
    }
  }
  return rows;
}

static kp_extent extent_of(const kp_score_block *block, size_t index) {
  const kp_step_kind kind = block->problem->form->steps[index].kind;
  if (kp_is_causal(kind)) {
    const size_t keys = kp_length(block->keys);
    const kp_range first = visible_keys(block, index, block->queries.begin);
    const kp_range last = visible_keys(block, index, block->queries.end - 1);
    return (kp_extent){last.end == 0 || first.begin == keys ? 1 : 0,
                       first.end < keys || last.begin > 0 ? 1 : 0};
  }
  if (!block->known) return block->kernels->extent(operand_rows(block, index));
  kp_known_extent *known = &block->known[index];
  const void *source = source_of(block, index);
  if (known->source != source) {
    *known = (kp_known_extent){source, block->kernels->extent(operand_rows(block, index))};
  }
  return known->extent;
}

void kp_survey_block(kp_score_block *block) {
  const kp_attention_form *form = block->problem->form;
  for (size_t i = 0; i < form->step_count; i++) {
    if (has_operand(form->steps[i].kind)) block->extents[i] = extent_of(block, i);
  }
}

/* Rounding never reverses an order, so the step's own arithmetic carries a bound through it. */
static float ceiling_after(const kp_score_step *step, kp_extent operand, float bound) {
  switch (step->kind) {
    case KP_STEP_BIAS:
      return bound + operand.most;
    case KP_STEP_TIMES:
      return step->value > 0 ? bound * step->value : NAN;
    case KP_STEP_FLOOR:
      return bound < step->value ? step->value : bound;
    case KP_STEP_CEILING:
      return bound > step->value ? step->value : bound;
    case KP_STEP_CAP:
      return isnan(bound) ? bound : fabsf(step->value);
    default: {
      const float hidden = step->adds ? bound + step->value : step->value;
      if (operand.least != 0) return hidden;
      return operand.most != 0 && hidden > bound ? hidden : bound;
    }
  }
}

float kp_score_ceiling(const kp_score_block *block, float bound) {
  const kp_attention_form *form = block->problem->form;
  for (size_t i = 0; i < form->step_count; i++) {
    bound = ceiling_after(&form->steps[i], block->extents[i], bound == INFINITY ? NAN : bound);
  }
  return bound;
}

/* Applies `step` with the operand of step number `index`. */
static void apply(const kp_score_block *block, size_t index, const kp_score_step *step,
                  float *scores) {
  const size_t keys = kp_length(block->keys);
  if (has_operand(step->kind)) {
    if (block->extents[index].least == 0 && block->extents[index].most == 0) return;
    kp_rows rows = operand_rows(block, index);
    rows.rows = kp_length(block->queries);
    if (block->width) {
      block->kernels->to_tile(rows, 1, block->operand, block->width);
    } else {
      block->kernels->copy(rows, block->operand);
    }
  }
  block->kernels->apply(step, block->operand, scores, keys * kp_max(block->width, 1));
}

void kp_apply_steps(const kp_score_block *block, float *scores) {
  const kp_attention_form *form = block->problem->form;
  for (size_t i = 0; i < form->step_count; i++) apply(block, i, &form->steps[i], scores);
}

void kp_zero_hidden(const kp_score_block *block, float *weights) {
  static const kp_score_step zeroing = {.kind = KP_STEP_DROP, .value = 0};
  const kp_attention_form *form = block->problem->form;
  for (size_t i = 0; i < form->step_count; i++) {
    if (form->steps[i].zeroes) apply(block, i, &zeroing, weights);
  }
}
