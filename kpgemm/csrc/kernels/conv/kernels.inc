/* Builds one instruction set's convolution kernels from the macros and vector header of its file.
 */
// clang-format off
#include "kernels/conv/conv.h"
#include "kernels/finish.inc"
#include "kernels/conv/common.inc"
#include "kernels/conv/direct.inc"
#include "kernels/schemes.inc"
#include "kernels/conv/winograd_tiles.inc"
#include "kernels/conv/winograd_products.inc"
#include "kernels/conv/depthwise.inc"
#include "kernels/conv/unfold.inc"

#define FORM_KERNELS(name, form) \
  static void read_##name(const kp_winograd_inputs *x) { read_tiles(form, x); } \
  static void multiply_##name(const kp_winograd_step *step) { multiply_strip(form, step); } \
  static bool write_##name(const kp_winograd_outputs *y) { return write_tile(form, y); } \
  static void put_##name(const kp_winograd_outputs *y) { write_vectors(form, y, NULL); }
FORM_KERNELS(4x4, KP_WINOGRAD_4X4)
FORM_KERNELS(2x2, KP_WINOGRAD_2X2)
FORM_KERNELS(strided, KP_WINOGRAD_2X2_STRIDED)
FORM_KERNELS(1x4, KP_WINOGRAD_1X4)
// clang-format on

const kp_conv_kernels KP_DESCRIPTOR(kp_conv) = {
    .lanes = KP_LANES,
    .direct_strip = (size_t)KP_DIRECT_VECTORS * KP_LANES,
    .winograd_strip = STRIP,
    .direct = direct,
    .winograd = {[KP_WINOGRAD_4X4] = {read_4x4, multiply_4x4, write_4x4, put_4x4},
                 [KP_WINOGRAD_2X2] = {read_2x2, multiply_2x2, write_2x2, put_2x2},
                 [KP_WINOGRAD_2X2_STRIDED] = {read_strided, multiply_strided, write_strided,
                                              put_strided},
                 [KP_WINOGRAD_1X4] = {read_1x4, multiply_1x4, write_1x4, put_1x4}},
    .depthwise = depthwise,
    .unfold = unfold,
};
