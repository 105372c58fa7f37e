#include "kernels/vec/portable.h"

#include "kernels/recurrent/gates.inc"
