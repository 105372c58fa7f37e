#include "kernels/vec/avx512.h"

#include "kernels/pool/kernels.inc"
