#include "kernels/vec/avx2.h"

#include "kernels/pool/kernels.inc"
