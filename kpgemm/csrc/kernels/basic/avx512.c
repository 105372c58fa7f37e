#include "kernels/vec/avx512.h"

#include "kernels/basic/kernels.inc"
