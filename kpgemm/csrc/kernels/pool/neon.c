#include "kernels/vec/neon.h"

#include "kernels/pool/kernels.inc"
