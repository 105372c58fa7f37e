#include "kernels/vec/avx512.h"

#include "kernels/recurrent/gates.inc"
