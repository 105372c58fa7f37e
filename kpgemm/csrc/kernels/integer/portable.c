/* 2 rows x 4 vectors = 8 accumulators, which is half of SSE2's registers. */
#define KP_SUFFIX portable
#define KP_ROWS 2
#define KP_VECTORS 4
#include "kernels/vec/portable.h"

#include "kernels/integer/plain.h"

/* Results have the same bits as on the other instruction sets only if FMAs round once. */
KP_INLINE vec exact_fma(vec a, vec b, vec c) {
  for (int i = 0; i < KP_LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#define vec_fma exact_fma
#define vec_fused_fma exact_fma
#define KP_ACTIVATE activate
#include "kernels/basic/activate.inc"

#include "kernels/integer/kernels.inc"

#include "kernels/integer/broadcast.inc"
