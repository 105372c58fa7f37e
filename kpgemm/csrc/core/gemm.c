/* The scalar driver. */
#include "core/gemm.h"

#include <math.h>
#include <stdlib.h>

#include "core/format.h"
#include "core/half.h"
#include "core/machine.h"

const kp_machine *kp_this_machine(void) {
  static kp_machine machine = {32768, 524288, 33554432, false};
  const char *verbose = getenv("KPGEMM_VERBOSE");
  machine.verbose = verbose && *verbose == '1';
  return &machine;
}
const char *kp_isa(void) { return "portable"; }
kp_precision kp_precision_run(const kp_format *format, size_t m) {
  (void)m;
  return format->precision == KP_F32_FAST ? KP_F32 : format->precision == KP_BF16 ? KP_BF16_WEIGHTS : format->precision;
}
void kp_activate(kp_activation a, float *v, size_t count) {
  for (size_t i = 0; i < count && a; i++) {
    double x = v[i];
    v[i] = a == KP_RELU ? (x < 0 ? 0 : x) : a == KP_GELU ? 0.5 * x * erfc(-x * M_SQRT1_2)
         : a == KP_GELU_TANH ? 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
         : a == KP_TANH ? tanh(x) : (a == KP_SILU ? x : 1) / (1 + exp(-x));
  }
}
static void run_row(void *arg, size_t i) {
  const kp_problem *p = arg;
  size_t k = p->format.k, n = p->format.n;
  for (size_t c = 0, width; c < n; c += width) {
    width = kp_panel_width(p->format.layout, n - c);
    float sum[16] = {0};
    for (size_t d = 0; d < k; d++) {
      float x = p->x[i * p->x_row + d * p->x_depth];
      size_t at = c * k + d * width;
      if (kp_element_bytes(p->format.precision) == 4)
        for (size_t j = 0; j < width; j++) sum[j] += x * ((const float *)p->w)[at + j];
      else
        for (size_t j = 0; j < width; j++)
          sum[j] += x * (p->format.precision == KP_F16_WEIGHTS ? kp_widen_f16 : kp_widen_bf16)(((const uint16_t *)p->w)[at + j]);
    }
    for (size_t j = 0; j < width; j++) {
      size_t at = i * p->y_row + (c + j) * p->y_column;
      p->y[at] = sum[j] + (p->bias ? p->bias[c + j] : 0) + (p->residual ? p->residual[at] : 0);
      kp_activate(p->activation, p->y + at, 1);
    }
  }
}
kp_status kp_gemm(const kp_problem *p, const kp_executor *e) {
  if (e && e->threads > 1 && p->m > 1 && p->m * p->format.k * p->format.n > 200000) e->run(e->host, p->m, run_row, (void *)p);
  else for (size_t i = 0; i < p->m; i++) run_row((void *)p, i);
  return KP_OK;
}
