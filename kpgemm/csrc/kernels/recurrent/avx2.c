#include "kernels/vec/avx2.h"

#include "kernels/recurrent/gates.inc"
