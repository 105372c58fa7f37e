#include "kernels/vec/portable.h"

#include "kernels/rowwise/rowwise.inc"
