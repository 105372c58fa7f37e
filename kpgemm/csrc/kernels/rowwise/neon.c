#include "kernels/vec/neon.h"

#include "kernels/rowwise/rowwise.inc"
