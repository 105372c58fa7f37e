#include "kernels/vec/neon.h"

#include "kernels/basic/kernels.inc"
