/* Builds one instruction set's convolution kernels from the macros and vector header of its file.
 */
// clang-format off
#include "kernels/conv/conv.h"
#include "kernels/finish.inc"
#include "kernels/conv/common.inc"
#include "kernels/conv/direct.inc"
#include "kernels/conv/schemes.inc"
#include "kernels/conv/winograd_tiles.inc"
#include "kernels/conv/winograd_products.inc"
#include "kernels/conv/depthwise.inc"

static void read_4x4(const kp_winograd_inputs *x) { read_tiles(KP_WINOGRAD_4X4, x); }
static void read_2x2(const kp_winograd_inputs *x) { read_tiles(KP_WINOGRAD_2X2, x); }
static void read_strided(const kp_winograd_inputs *x) { read_tiles(KP_WINOGRAD_2X2_STRIDED, x); }
static void read_1x4(const kp_winograd_inputs *x) { read_tiles(KP_WINOGRAD_1X4, x); }
static void multiply_4x4(const kp_winograd_step *s) { multiply_strip(KP_WINOGRAD_4X4, s); }
static void multiply_2x2(const kp_winograd_step *s) { multiply_strip(KP_WINOGRAD_2X2, s); }
static void multiply_strided(const kp_winograd_step *s) { multiply_strip(KP_WINOGRAD_2X2_STRIDED, s); }
static void multiply_1x4(const kp_winograd_step *s) { multiply_strip(KP_WINOGRAD_1X4, s); }
static bool write_4x4(const kp_winograd_outputs *y) { return write_tile(KP_WINOGRAD_4X4, y); }
static bool write_2x2(const kp_winograd_outputs *y) { return write_tile(KP_WINOGRAD_2X2, y); }
static bool write_strided(const kp_winograd_outputs *y) { return write_tile(KP_WINOGRAD_2X2_STRIDED, y); }
static bool write_1x4(const kp_winograd_outputs *y) { return write_tile(KP_WINOGRAD_1X4, y); }
// clang-format on

const kp_conv_kernels KP_DESCRIPTOR(kp_conv) = {
    .lanes = KP_LANES,
    .direct_strip = (size_t)KP_DIRECT_VECTORS * KP_LANES,
    .winograd_strip = STRIP,
    .direct = direct,
    .winograd = {[KP_WINOGRAD_4X4] = {read_4x4, multiply_4x4, write_4x4},
                 [KP_WINOGRAD_2X2] = {read_2x2, multiply_2x2, write_2x2},
                 [KP_WINOGRAD_2X2_STRIDED] = {read_strided, multiply_strided, write_strided},
                 [KP_WINOGRAD_1X4] = {read_1x4, multiply_1x4, write_1x4}},
    .depthwise = depthwise,
};
