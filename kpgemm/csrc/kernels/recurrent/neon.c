#include "kernels/vec/neon.h"

#include "kernels/recurrent/gates.inc"
