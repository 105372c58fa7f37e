/* The gates of a recurrent cell, for one sequence and one step. ONNX's LSTM and GRU define them. */
#ifndef KPGEMM_KERNELS_RECURRENT_GATES_H
#define KPGEMM_KERNELS_RECURRENT_GATES_H

#include "kernels/family.h"

typedef struct {
  size_t units;
  /* The products with the input and with the state, biases included. Each has `units` values for
   * each gate, in ONNX's order. */
  const float *from_x, *from_h;
  float *h, *c; /* the state; only an LSTM has c */
  float *y;
  bool has_output_gate_last; /* in an LSTM, as Keras has it; ONNX has it second */
} kp_gates;

typedef void kp_gate_kernel(const kp_gates *gates);

typedef struct {
  /* These update the state, and copy the new h to y. */
  kp_gate_kernel *lstm;
  kp_gate_kernel *gru_linear; /* the reset gate scales the candidate's part of `from_h` */
  kp_gate_kernel *gru;        /* that part was made of what `reset` gave */
  /* y = the reset gate * h. It reads no candidate. */
  kp_gate_kernel *reset;
} kp_gate_kernels;

KP_DECLARE_FAMILY(kp_gate_kernels, kp_recurrent);

#endif
