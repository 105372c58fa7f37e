/* Builds one instruction set's gate kernels from the vector header of its file. */
#include "kernels/recurrent/gates.h"

#include "kpgemm.h"

#include "kernels/vec/activations.inc"

enum { LSTM_INPUT, LSTM_OUTPUT, LSTM_FORGET, LSTM_CANDIDATE, LSTM_LAST = LSTM_CANDIDATE };
enum { GRU_UPDATE, GRU_RESET, GRU_CANDIDATE };

/* Up to one vector of units. */
typedef struct {
  size_t first, count;
} lanes;

KP_INLINE vec load(const float *from, lanes at) { return vec_load_some(from + at.first, at.count); }

KP_INLINE void store(float *to, lanes at, vec value) {
  vec_store_some(to + at.first, value, at.count);
}

KP_INLINE vec sum_for(kp_gates g, size_t gate, lanes at) {
  return load(g.from_x + (gate * g.units), at) + load(g.from_h + (gate * g.units), at);
}

KP_INLINE void lstm_cell_at(kp_gates g, lanes at) {
  const size_t earlier = g.has_output_gate_last;
  const vec kept = sigmoid(sum_for(g, LSTM_FORGET - earlier, at)) * load(g.c, at);
  const vec candidate = hyperbolic_tangent(sum_for(g, LSTM_CANDIDATE - earlier, at));
  store(g.c, at, vec_fma(sigmoid(sum_for(g, LSTM_INPUT, at)), candidate, kept));
}

KP_INLINE void lstm_output_at(kp_gates g, lanes at) {
  const size_t gate = g.has_output_gate_last ? LSTM_LAST : LSTM_OUTPUT;
  const vec h = sigmoid(sum_for(g, gate, at)) * hyperbolic_tangent(load(g.c, at));
  store(g.h, at, h);
  store(g.y, at, h);
}

/* `candidate` is not yet activated. */
KP_INLINE void update_at(kp_gates g, lanes at, vec candidate) {
  const vec update = sigmoid(sum_for(g, GRU_UPDATE, at));
  const vec h = vec_fma(1 - update, hyperbolic_tangent(candidate), update * load(g.h, at));
  store(g.h, at, h);
  store(g.y, at, h);
}

KP_INLINE void gru_at(kp_gates g, lanes at) { update_at(g, at, sum_for(g, GRU_CANDIDATE, at)); }

/* y holds the candidate until `gru_linear_at` reads it. */
KP_INLINE void candidate_at(kp_gates g, lanes at) {
  const size_t part = GRU_CANDIDATE * g.units;
  const vec reset = sigmoid(sum_for(g, GRU_RESET, at));
  store(g.y, at, vec_fma(reset, load(g.from_h + part, at), load(g.from_x + part, at)));
}

KP_INLINE void gru_linear_at(kp_gates g, lanes at) { update_at(g, at, load(g.y, at)); }

KP_INLINE void reset_at(kp_gates g, lanes at) {
  store(g.y, at, sigmoid(sum_for(g, GRU_RESET, at)) * load(g.h, at));
}

/* An activation that waits for another gets a loop of its own, so that rounds can overlap. */
KP_INLINE void each_vector(kp_gates g, void (*step)(kp_gates, lanes)) {
  size_t first = 0;
  for (; first + KP_LANES <= g.units; first += KP_LANES) step(g, (lanes){first, KP_LANES});
  if (first < g.units) step(g, (lanes){first, g.units - first});
}

static void lstm(const kp_gates *gates) {
  each_vector(*gates, lstm_cell_at);
  each_vector(*gates, lstm_output_at);
}

static void gru_linear(const kp_gates *gates) {
  each_vector(*gates, candidate_at);
  each_vector(*gates, gru_linear_at);
}

static void gru(const kp_gates *gates) { each_vector(*gates, gru_at); }

static void reset(const kp_gates *gates) { each_vector(*gates, reset_at); }

const kp_gate_kernels KP_DESCRIPTOR(kp_recurrent) = {lstm, gru_linear, gru, reset};
