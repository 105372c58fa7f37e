/* Vector loops that several ops share. */
#ifndef KPGEMM_KERNELS_BASIC_H
#define KPGEMM_KERNELS_BASIC_H

#include "base/sizes.h"
#include "base/types.h"
#include "kernels/family.h"
#include "kernels/output.h"

/* A matrix in a sum, and a factor for each of its columns or NULL. */
typedef struct {
  const float *values, *factors;
} kp_term;

typedef struct {
  const kp_term *terms;
  size_t count; /* which may be 0 */
  size_t rows, columns;
  size_t stride; /* between the rows of each term */
  kp_output output;
} kp_sum;

/* A formula's functions: the activations, the sine, and then those of two values. */
enum { KP_SINE = KP_CLIP + 1, KP_ADD, KP_SUBTRACT, KP_MULTIPLY, KP_DIVIDE, KP_PRELU, KP_FUNCTIONS };

/* The values that go through all of a formula's steps together. */
enum { KP_FORMULA_BLOCK = 512 };

/* A matrix that repeats along each axis whose step is 0. The other column step is 1. */
typedef struct {
  const float *x;
  size_t row_step, column_step;
} kp_stretched;

typedef struct {
  size_t lanes;
  kp_activator *activate;
  /* to (columns, rows) = the transpose of from (rows, columns), plus `addend` unless NULL. */
  void (*transpose)(const float *from, size_t from_stride, size_t rows, size_t columns, float *to,
                    size_t to_stride, const float *addend);
  void (*sum)(const kp_sum *sum);
  /* Turns `count` half-size values into floats, in whole steps of 16. */
  void (*widen)(kp_dtype type, const void *from, size_t count, float *to);
  /* The roofline's probes: a run of multiply-adds that returns its FLOPs, and a read. */
  double (*spin)(size_t rounds);
  void (*read)(const float *values, size_t count);
  /* y = function(a, b), which y does not overlap. A function of one value is given it twice. */
  void (*calculate)(kp_nonlinearity function, const float *a, const float *b, size_t count,
                    float *y);
  void (*stretch)(kp_stretched from, size_t rows, size_t columns, float *y);
} kp_basic_kernels;

KP_DECLARE_FAMILY(kp_basic_kernels, kp_basic);

static inline const kp_basic_kernels *kp_basic(void) {
  const kp_machine *machine = kp_this_machine();
  return KP_BEST(machine, kp_basic);
}

#endif
