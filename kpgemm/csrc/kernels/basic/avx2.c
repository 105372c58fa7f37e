#include "kernels/vec/avx2.h"

#include "kernels/basic/kernels.inc"
