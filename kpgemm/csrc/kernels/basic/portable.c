#include "kernels/vec/portable.h"

#include "kernels/basic/kernels.inc"
