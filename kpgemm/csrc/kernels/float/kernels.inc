/* Builds one instruction set's tiles from the macros and the vector header of its file. */
// clang-format off
#include "kernels/float/float.h"
#include "kernels/finish.inc"
#include "kernels/float/prefetch.inc"
#include "kernels/float/variant.inc"
#include "kernels/float/plain.inc"
#include "kernels/float/sweep.inc"
#ifdef KP_TWIN_ROWS
#include "kernels/float/twins.inc"
#include "kernels/float/pairs.inc"
#include "kernels/float/widening.inc"
#endif
#ifdef KP_WINOGRAD_ROWS
#include "kernels/float/winograd.inc"
#endif
#ifdef KP_BF16_DOT_FEATURE
#include "kernels/float/bf16_dot.inc"
#endif
// clang-format on

const kp_float_kernels KP_DESCRIPTOR(kp_float) = {
    .families[KP_PLAIN_F32] = &PLAIN_F32,
    .families[KP_PLAIN_F16] = &PLAIN_F16,
    .families[KP_PLAIN_BF16] = &PLAIN_BF16,
#ifdef KP_TWIN_ROWS
    .families[KP_TWINS] = &TWINS,
    .families[KP_PAIRS_F32] = &PAIRS_F32,
    .families[KP_PAIRS_F16] = &PAIRS_F16,
    .families[KP_PAIRS_BF16] = &PAIRS_BF16,
    .families[KP_WIDENING_F16] = &WIDENING_F16,
    .families[KP_WIDENING_BF16] = &WIDENING_BF16,
#endif
#ifdef KP_WINOGRAD_ROWS
    .families[KP_WINOGRAD] = &WINOGRAD,
#endif
#ifdef KP_BF16_DOT_FEATURE
    .families[KP_BF16_DOT] = &BF16_DOT,
#endif
    .sweep = sweep_panel,
};
