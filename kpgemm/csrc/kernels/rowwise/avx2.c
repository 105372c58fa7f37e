#include "kernels/vec/avx2.h"

#include "kernels/rowwise/rowwise.inc"
