/* Builds one instruction set's kernels from the macros and the vector header of its file. */
// clang-format off
#include "kernels/kernels.h"
#include "kernels/output.inc"
#include "kernels/step.inc"
#include "kernels/tile.inc"
#ifdef KP_HAS_PAIRS
#include "kernels/pairs.inc"
#endif
#include "kernels/sweep.inc"
#include "kernels/stage.inc"
#include "kernels/transpose.inc"
#include "kernels/activations.inc"
#include "kernels/probes.inc"
// clang-format on

KP_INLINE kp_tile_shape shape_at(kp_method method, size_t width, size_t rows) {
#ifdef KP_HAS_PAIRS
  if (method == KP_PAIRS)
    return (kp_tile_shape){PAIR_ROWS, PAIR_PADDING, (size_t)MAX_ROW_GROUPS * PAIR_ROWS, KP_LANES};
#endif
  return (kp_tile_shape){1, 0, max_rows(method, (int)width),
                         width * panels_at_once(method, (int)width, (int)rows)};
}

/* A constant width turns divisions into shifts, which a small product notices. */
static kp_tile_shape shape(kp_method method, size_t width, size_t rows) {
  if (width == 1) return shape_at(method, 1, rows);
  if (width == 4) return shape_at(method, 4, rows);
  return width == 16 ? shape_at(method, 16, rows) : shape_at(method, width, rows);
}

#define KP_JOIN(a, b) a##b
#define KP_TABLE(isa) KP_JOIN(kp_kernels_, isa)
#define KP_QUOTE(text) #text
#define KP_NAME(isa) KP_QUOTE(isa)

const kp_kernels KP_TABLE(KP_ISA) = {
    .name = KP_NAME(KP_ISA),
    .lanes = KP_LANES,
    .methods[KP_PLAIN_F32].tile = {f32_1, f32_2, f32_4, f32_8, f32_16},
    .methods[KP_PLAIN_F16].tile = {f16_1, f16_2, f16_4, f16_8, f16_16},
    .methods[KP_PLAIN_BF16].tile = {bf16_1, bf16_2, bf16_4, bf16_8, bf16_16},
#ifdef KP_HAS_PAIRS
    .methods[KP_TWINS] = {.tile[2] = twins_4, .stage = stage_twins},
    .methods[KP_PAIRS] = {.tile[2] = pairs_4, .stage = stage_pairs},
#endif
#ifdef KP_WINOGRAD_ROWS
    .methods[KP_WINOGRAD] = {.tile[4] = winograd_16, .stage = stage_winograd},
#endif
#ifdef KP_HAS_BF16_DOT
    .methods[KP_BF16_DOT] = {.tile[4] = bf16_dot_16, .stage = stage_bf16},
#endif
    .shape = shape,
    .sweep = sweep_panel,
    .activate = activate,
    .transpose = transpose,
    .sum_squares = sum_squares,
    .spin = spin,
    .read = read_all,
};
