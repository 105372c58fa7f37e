/* Builds one instruction set's attention from the macros and the vector header of its file. */
#include <float.h>
#include <math.h>

// clang-format off
#include "kpgemm.h"
#include "base/sizes.h"
#include "kernels/attention/attention.h"
#include "kernels/vec/activations.inc"
#include "kernels/attention/moves.inc"
#include "kernels/attention/products.inc"
#include "kernels/attention/softmax.inc"
#include "kernels/attention/single.inc"
// clang-format on

const kp_attention_kernels KP_DESCRIPTOR(kp_attention) = {
    .lanes = KP_LANES,
    .tile_rows = KP_TILE_ROWS,
    .tile_vectors = KP_TILE_VECTORS,
    .to_tile = to_tile,
    .from_tile = from_tile,
    .score = score,
    .soften = soften,
    .mix = mix,
    .score_one = score_one,
    .soften_one = soften_one,
    .mix_one = mix_one,
    .apply = apply,
    .mark_hidden = mark_hidden,
    .extent = extent,
    .copy = copy,
};
