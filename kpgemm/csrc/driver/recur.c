/* The inputs of many steps are multiplied at once. Each step then multiplies the state by the
 * recurrent weight, and applies the gates. The final states' outputs hold the state throughout.
 *
 * A strand is some of the batch's sequences in one direction. Strands are independent, so threads
 * can take whole ones, and need not meet after each step.
 *
 * A sequence that has ended, or that skips a step, stays in its strand's products, and its results
 * are dropped. So the products' shapes, which decide how floats are rounded, depend neither on the
 * lengths nor on the mask. */
#include "driver/recur.h"

#include <string.h>

#include "driver/tasks.h"
#include "formats/format.h"
#include "kernels/basic/basic.h"
#include "kernels/recurrent/gates.h"

/* The rows of one product with the inputs: enough to repay reading its weight. */
enum { CHUNK_ROWS = 192 };
/* The fewest sequences that use the tiles well, if the recurrent weight is in L2. */
enum { CACHED_STRAND_ROWS = 8 };
/* A few rows wait on a weight that L2 cannot hold. Each thread then takes its columns in pieces,
 * and sweeps them back and forth, so that a step starts on those which the last one left there. */
enum { MOST_SWEPT_ROWS = 4, SWEPT_PIECES = 4 };

typedef struct {
  const kp_recurrence *work;
  size_t units, width, directions; /* `width` counts the units of all the gates */
  size_t shares;                   /* of the batch; each is a strand in each direction */
  size_t most_rows, chunk_steps;
  const kp_executor *executor; /* for the products; NULL if threads take whole strands */
  bool sweeps;
  const kp_gate_kernels *kernels;
  _Atomic(const kp_method *) input_method, recurrent_method; /* of any strand, for the trace */
} job;

typedef struct {
  const job *job;
  size_t direction;
  kp_range rows;
  bool sweeps_back;
  float *x, *from_x, *from_h, *reset_h; /* scratch */
  const kp_method *input_method, *recurrent_method;
} strand;

static strand lay_out(const job *all, kp_arena *scratch) {
  const kp_recurrent_layer *layer = all->work->layer;
  const size_t rows = all->most_rows, chunk_rows = rows * all->chunk_steps;
  strand own = {.job = all};
  const bool copies_x = all->shares > 1 || all->work->broadcasts.x;
  own.x = kp_carve(scratch, copies_x ? chunk_rows : 0, layer->input.format.k * sizeof(float));
  own.from_x = kp_carve(scratch, chunk_rows, all->width * sizeof(float));
  own.from_h = kp_carve(scratch, rows, all->width * sizeof(float));
  own.reset_h = kp_carve(scratch, layer->cell == KP_GRU ? rows : 0, all->units * sizeof(float));
  return own;
}

static size_t length_of(const kp_recurrence *work, size_t row) {
  return work->lengths ? (size_t)work->lengths[row] : work->steps;
}

/* Which row of an input belongs to a sequence, at one index of the input's first axis. */
static size_t row_in(const kp_recurrence *work, bool broadcasts, size_t first, size_t row) {
  return broadcasts ? first : (first * work->batch) + row;
}

static bool has_step(const kp_recurrence *work, size_t step, size_t row) {
  return work->mask ? work->mask[row_in(work, work->broadcasts.mask, step, row)] != 0
                    : step < length_of(work, row);
}

/* Where a sequence's state starts, in the initial and the final states. */
static size_t state_at(const strand *own, size_t row) {
  return ((own->direction * own->job->work->batch) + row) * own->job->units;
}

static float *output_at(const strand *own, size_t step, size_t row) {
  const job *all = own->job;
  const size_t place = all->work->layer->keeps_last ? 0 : step;
  return all->work->y + (place * all->directions * all->work->batch * all->units) +
         state_at(own, row);
}

/* ONNX Runtime gives zeros for an empty sequence, whatever its initial state. */
static void start_state(const strand *own, const float *initial, bool broadcasts, float *state) {
  const kp_recurrence *work = own->job->work;
  const size_t units = own->job->units, bytes = units * sizeof(float);
  for (size_t row = own->rows.begin; state && row < own->rows.end; row++) {
    const size_t at = state_at(own, row);
    if (initial && (work->layer->is_keras || length_of(work, row))) {
      memcpy(state + at, initial + (row_in(work, broadcasts, own->direction, row) * units), bytes);
    } else {
      memset(state + at, 0, bytes);
    }
  }
}

/* A direction's biases are the input's, and then the state's. */
static const float *bias_from(const strand *own, size_t column) {
  const float *bias = own->job->work->bias;
  const size_t columns = kp_bias_count(own->job->work->layer) * own->job->width;
  return bias && column < columns ? bias + (own->direction * columns) + column : NULL;
}

static kp_status multiply_inputs(strand *own, kp_range steps) {
  const kp_recurrence *work = own->job->work;
  const kp_matrices *weight = &work->layer->input;
  const size_t features = weight->format.k, rows = kp_length(own->rows);
  for (size_t i = 0; own->x && i < kp_length(steps) * rows; i++) {
    const size_t row =
        row_in(work, work->broadcasts.x, steps.begin + (i / rows), own->rows.begin + (i % rows));
    memcpy(own->x + (i * features), work->x + (row * features), features * sizeof(float));
  }
  const kp_product product = {
      .m = kp_length(steps) * rows,
      .x = own->x ? own->x : work->x + (steps.begin * work->batch * features),
      .y = own->from_x,
      .bias = bias_from(own, 0),
      .executor = own->job->executor};
  const char *matrix = work->input_weight + (own->direction * weight->matrix_bytes);
  return kp_multiply_dense(&weight->format, matrix, &product, &own->input_method);
}

static size_t threads_of(const kp_executor *executor) {
  return executor ? kp_max(executor->threads, 1) : 1;
}

typedef struct {
  kp_task task;
  void *arg;
  size_t pieces, threads;
  bool goes_back;
} sweep;

static void sweep_pieces(void *arg, size_t thread) {
  const sweep *all = arg;
  const kp_range own = kp_share_of(all->pieces, all->threads, thread);
  for (size_t i = 0; i < kp_length(own); i++)
    all->task(all->arg, all->goes_back ? own.end - 1 - i : own.begin + i);
}

static void run_in_turn(void *host, size_t count, kp_task task, void *arg) {
  const strand *own = host;
  const kp_executor *executor = own->job->executor;
  sweep all = {task, arg, count, kp_min(threads_of(executor), count), own->sweeps_back};
  if (executor && all.threads > 1) {
    executor->run(executor->host, all.threads, sweep_pieces, &all);
  } else {
    sweep_pieces(&all, 0);
  }
}

/* Fills the columns of `from_h` that one matrix of the recurrent weight gives. */
static kp_status multiply_state(strand *own, const float *h, size_t part) {
  const job *all = own->job;
  const kp_matrices *weight = &all->work->layer->recurrent;
  const size_t matrix = (own->direction * kp_recurrent_parts(all->work->layer->cell)) + part;
  const size_t column = part * weight->format.n;
  const kp_problem problem = {.format = weight->format,
                              .w = all->work->recurrent_weight + (matrix * weight->matrix_bytes),
                              .m = kp_length(own->rows),
                              .x = h,
                              .x_row = all->units,
                              .x_depth = 1,
                              .output = {.y = own->from_h + column,
                                         .stride = all->width,
                                         .bias = bias_from(own, all->width + column)},
                              .y_column = 1,
                              .has_weights_at_hand = all->most_rows <= MOST_SWEPT_ROWS &&
                                                     weight->matrix_bytes <= kp_this_machine()->l2};
  own->recurrent_method = kp_choose_method(&problem);
  own->sweeps_back = !own->sweeps_back;
  const kp_executor in_turn = {run_in_turn, own, SWEPT_PIECES * threads_of(all->executor)};
  return own->recurrent_method->run(own->recurrent_method, &problem,
                                    all->sweeps ? &in_turn : all->executor);
}

/* Runs a kernel on each sequence that has this step. The others get zeros in `y`, or if `repeats`
 * their outputs of the step before. */
static void apply(const strand *own, kp_gate_kernel *kernel, size_t step, const float *from_x,
                  float *y, bool repeats) {
  const job *all = own->job;
  const kp_recurrence *work = all->work;
  for (size_t i = 0; i < kp_length(own->rows); i++, y += all->units) {
    const size_t row = own->rows.begin + i, state = state_at(own, row);
    if (has_step(work, step, row)) {
      kernel(&(kp_gates){all->units, from_x + (i * all->width), own->from_h + (i * all->width),
                         work->h + state, work->c ? work->c + state : NULL, y,
                         work->layer->is_keras});
    } else if (repeats) {
      memmove(y, output_at(own, step - 1, row), all->units * sizeof(float));
    } else {
      memset(y, 0, all->units * sizeof(float));
    }
  }
}

/* Fills all of `from_h`. */
static kp_status multiply_states(strand *own, size_t step, const float *from_x) {
  const float *h = own->job->work->h + state_at(own, own->rows.begin);
  kp_status status = multiply_state(own, h, 0);
  if (own->job->work->layer->cell == KP_GRU) {
    if (status == KP_OK) status = multiply_state(own, h, 1);
    if (status == KP_OK) apply(own, own->job->kernels->reset, step, from_x, own->reset_h, false);
    if (status == KP_OK) status = multiply_state(own, own->reset_h, 2);
  }
  return status;
}

static kp_status run_step(strand *own, size_t step, const float *from_x) {
  const kp_recurrence *work = own->job->work;
  const kp_gate_kernels *kernels = own->job->kernels;
  const size_t first = own->rows.begin;
  bool is_taken = false;
  for (size_t row = first; row < own->rows.end && !is_taken; row++)
    is_taken = has_step(work, step, row);
  const kp_status status = is_taken ? multiply_states(own, step, from_x) : KP_OK;
  if (status != KP_OK) return status;
  kp_gate_kernel *const gates[KP_CELLS] = {kernels->lstm, kernels->gru, kernels->gru_linear};
  const bool repeats = work->layer->repeats_output && step > 0;
  apply(own, gates[work->layer->cell], step, from_x, output_at(own, step, first), repeats);
  return KP_OK;
}

static kp_status run_strand(strand *own) {
  const job *all = own->job;
  const kp_recurrence *work = all->work;
  const size_t rows = kp_length(own->rows);
  start_state(own, work->initial_h, work->broadcasts.initial_h, work->h);
  start_state(own, work->initial_c, work->broadcasts.initial_c, work->c);
  size_t longest = 0;
  for (size_t row = own->rows.begin; row < own->rows.end; row++)
    longest = kp_max(longest, length_of(work, row));
  for (size_t step = longest; step < (work->layer->keeps_last ? 1 : work->steps); step++)
    memset(output_at(own, step, own->rows.begin), 0, rows * all->units * sizeof(float));

  const bool goes_back = own->direction == 1 || work->layer->direction == KP_REVERSE;
  const size_t chunks = kp_ceil_div(longest, all->chunk_steps);
  kp_status status = KP_OK;
  for (size_t chunk = 0; chunk < chunks && status == KP_OK; chunk++) {
    const size_t first = (goes_back ? chunks - 1 - chunk : chunk) * all->chunk_steps;
    const size_t count = kp_min(all->chunk_steps, longest - first);
    status = multiply_inputs(own, (kp_range){first, kp_min(first + all->chunk_steps, work->steps)});
    for (size_t i = 0; i < count && status == KP_OK; i++) {
      const size_t at = goes_back ? count - 1 - i : i;
      status = run_step(own, first + at, own->from_x + (at * rows * all->width));
    }
  }
  return status;
}

static kp_status run_strands(void *arg, kp_range strands, void *scratch) {
  job *all = arg;
  strand own = lay_out(all, &(kp_arena){scratch, 0});
  kp_status status = KP_OK;
  for (size_t i = strands.begin; i < strands.end && status == KP_OK; i++) {
    own.direction = i / all->shares;
    own.rows = kp_share_of(all->work->batch, all->shares, i % all->shares);
    status = run_strand(&own);
  }
  if (own.input_method) all->input_method = own.input_method;
  if (own.recurrent_method) all->recurrent_method = own.recurrent_method;
  return status;
}

/* The threads may decide how the batch is shared only where that cannot change an answer. */
static size_t count_shares(const job *all, size_t tasks) {
  const kp_recurrent_layer *layer = all->work->layer;
  const size_t batch = all->work->batch, large_shares = kp_max(batch / KP_SHARE_ROWS, 1);
  if (kp_sums_exactly(layer->input.format.precision) &&
      kp_sums_exactly(layer->recurrent.format.precision)) {
    const size_t each = kp_max(kp_ceil_div(tasks, all->directions), 1);
    return kp_max(kp_min(kp_round_up(large_shares, each), batch), 1);
  }
  const size_t bytes = layer->recurrent.matrix_bytes * kp_recurrent_parts(layer->cell);
  return bytes <= kp_this_machine()->l2 / 2 ? kp_max(batch / CACHED_STRAND_ROWS, 1) : large_shares;
}

/* Into how many tasks the products with the state would be cut, if they had so many rows. */
static size_t count_tasks(const job *all, size_t rows, const kp_executor *executor) {
  const double work = (double)rows * (double)all->units * (double)all->width;
  return kp_task_count(executor, work / (double)kp_basic()->lanes);
}

/* The two products may differ in precision. An integer one is the one to name. */
static const char *arithmetic_of(const job *all) {
  const kp_method *input = all->input_method, *recurrent = all->recurrent_method;
  if (!recurrent) return input ? input->arithmetic : NULL;
  const bool names_input =
      input->arithmetic && !kp_sums_exactly(all->work->layer->recurrent.format.precision);
  return names_input ? input->arithmetic : recurrent->arithmetic;
}

kp_status kp_recur(const kp_recurrence *work, const kp_executor *executor,
                   const char **arithmetic) {
  const kp_recurrent_layer *layer = work->layer;
  job all = {.work = work,
             .units = layer->recurrent.format.k,
             .width = layer->input.format.n,
             .directions = kp_direction_count(layer->direction),
             .kernels = KP_BEST(kp_this_machine(), kp_recurrent)};
  size_t tasks = count_tasks(&all, work->steps * work->batch * all.directions, executor);
  tasks = kp_min(tasks, threads_of(executor));
  all.shares = count_shares(&all, tasks);
  all.most_rows = kp_ceil_div(work->batch, all.shares);
  all.chunk_steps = kp_max(kp_min(CHUNK_ROWS / all.most_rows, work->steps), 1);

  /* A few strands of large steps keep more threads busy if each product is shared out. */
  const size_t strands = all.directions * all.shares;
  if (kp_min(tasks, strands) == 1 || count_tasks(&all, all.most_rows, executor) > 2 * strands) {
    all.executor = executor;
    tasks = 1;
  }
  all.sweeps =
      work->steps > 1 && all.most_rows <= MOST_SWEPT_ROWS &&
      layer->recurrent.matrix_bytes / threads_of(all.executor) > kp_this_machine()->l2 / 4 * 3;
  kp_arena needed = {0};
  lay_out(&all, &needed);
  const kp_status status = kp_share_out(executor, tasks, strands, needed.used, run_strands, &all);
  *arithmetic = arithmetic_of(&all);
  return status;
}
