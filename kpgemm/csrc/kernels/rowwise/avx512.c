#include "kernels/vec/avx512.h"

#include "kernels/rowwise/rowwise.inc"
