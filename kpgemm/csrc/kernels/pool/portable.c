#include "kernels/vec/portable.h"

#include "kernels/pool/kernels.inc"
