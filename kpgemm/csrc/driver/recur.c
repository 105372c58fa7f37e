/* The inputs of many steps are multiplied at once. Each step then multiplies the state by the
 * recurrent weight, and applies the gates. The final states' outputs hold the state throughout.
 *
 * A strand is some of the batch's sequences in one direction. Strands are independent, so threads
 * can take whole ones, and need not meet after each step.
 *
 * A sequence that has ended stays in its strand's products, and its results are dropped. So the
 * products' shapes, which decide how floats are rounded, do not depend on the lengths. */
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
/* A few rows wait on a weight that L2 cannot hold. A lone thread then takes its columns in pieces,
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
  own.x =
      kp_carve(scratch, all->shares > 1 ? chunk_rows : 0, layer->input.format.k * sizeof(float));
  own.from_x = kp_carve(scratch, chunk_rows, all->width * sizeof(float));
  own.from_h = kp_carve(scratch, rows, all->width * sizeof(float));
  own.reset_h = kp_carve(scratch, layer->cell == KP_GRU ? rows : 0, all->units * sizeof(float));
  return own;
}

static size_t length_of(const kp_recurrence *work, size_t row) {
  return work->lengths ? (size_t)work->lengths[row] : work->steps;
}

/* Where a sequence's state starts, in the initial and the final states. */
static size_t state_at(const strand *own, size_t row) {
  return ((own->direction * own->job->work->batch) + row) * own->job->units;
}

static float *output_at(const strand *own, size_t step, size_t row) {
  const job *all = own->job;
  return all->work->y + (step * all->directions * all->work->batch * all->units) +
         state_at(own, row);
}

/* ONNX Runtime gives zeros for an empty sequence, whatever its initial state. */
static void start_state(const strand *own, const float *initial, float *state) {
  const size_t bytes = own->job->units * sizeof(float);
  for (size_t row = own->rows.begin; state && row < own->rows.end; row++) {
    const size_t at = state_at(own, row);
    if (initial && length_of(own->job->work, row)) {
      memcpy(state + at, initial + at, bytes);
    } else {
      memset(state + at, 0, bytes);
    }
  }
}

/* A direction's biases are the input's, and then the state's. */
static const float *bias_from(const strand *own, size_t column) {
  const float *bias = own->job->work->bias;
  return bias ? bias + (own->direction * 2 * own->job->width) + column : NULL;
}

static kp_status multiply_inputs(strand *own, kp_range steps) {
  const kp_recurrence *work = own->job->work;
  const kp_matrices *weight = &work->layer->input;
  const size_t features = weight->format.k, rows = kp_length(own->rows);
  const float *x = work->x + (((steps.begin * work->batch) + own->rows.begin) * features);
  for (size_t step = 0; own->x && step < kp_length(steps); step++) {
    memcpy(own->x + (step * rows * features), x + (step * work->batch * features),
           rows * features * sizeof(float));
  }
  const kp_product product = {.m = kp_length(steps) * rows,
                              .x = own->x ? own->x : x,
                              .y = own->from_x,
                              .bias = bias_from(own, 0),
                              .executor = own->job->executor};
  const char *matrix = work->input_weight + (own->direction * weight->matrix_bytes);
  return kp_multiply_dense(&weight->format, matrix, &product, &own->input_method);
}

static void run_in_turn(void *backwards, size_t count, kp_task task, void *arg) {
  for (size_t i = 0; i < count; i++) task(arg, *(const bool *)backwards ? count - 1 - i : i);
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
  const kp_executor in_turn = {run_in_turn, &own->sweeps_back, SWEPT_PIECES};
  return own->recurrent_method->run(own->recurrent_method, &problem,
                                    all->sweeps ? &in_turn : all->executor);
}

/* Runs a kernel on each sequence that has this step. The others get zeros in `y`. */
static void apply(const strand *own, kp_gate_kernel *kernel, size_t step, const float *from_x,
                  float *y) {
  const job *all = own->job;
  const kp_recurrence *work = all->work;
  for (size_t i = 0; i < kp_length(own->rows); i++, y += all->units) {
    const size_t row = own->rows.begin + i, state = state_at(own, row);
    if (step < length_of(work, row)) {
      kernel(&(kp_gates){all->units, from_x + (i * all->width), own->from_h + (i * all->width),
                         work->h + state, work->c ? work->c + state : NULL, y});
    } else {
      memset(y, 0, all->units * sizeof(float));
    }
  }
}

static kp_status run_step(strand *own, size_t step, const float *from_x) {
  const kp_gate_kernels *kernels = own->job->kernels;
  const kp_cell cell = own->job->work->layer->cell;
  const float *h = own->job->work->h + state_at(own, own->rows.begin);
  kp_status status = multiply_state(own, h, 0);
  if (cell == KP_GRU) {
    if (status == KP_OK) status = multiply_state(own, h, 1);
    if (status == KP_OK) apply(own, kernels->reset, step, from_x, own->reset_h);
    if (status == KP_OK) status = multiply_state(own, own->reset_h, 2);
  }
  kp_gate_kernel *const gates[KP_CELLS] = {kernels->lstm, kernels->gru, kernels->gru_linear};
  if (status == KP_OK) apply(own, gates[cell], step, from_x, output_at(own, step, own->rows.begin));
  return status;
}

static kp_status run_strand(strand *own) {
  const job *all = own->job;
  const kp_recurrence *work = all->work;
  const size_t rows = kp_length(own->rows);
  start_state(own, work->initial_h, work->h);
  start_state(own, work->initial_c, work->c);
  size_t longest = 0;
  for (size_t row = own->rows.begin; row < own->rows.end; row++)
    longest = kp_max(longest, length_of(work, row));
  for (size_t step = longest; step < work->steps; step++)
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
  if (own.recurrent_method) {
    all->input_method = own.input_method;
    all->recurrent_method = own.recurrent_method;
  }
  return status;
}

/* Whether a row's product has the same bits among any number of other rows. */
static bool sums_exactly(const kp_matrices *weight) {
  return kp_precisions[weight->format.precision].storage->scheme != NULL;
}

/* The threads may decide how the batch is shared only where that cannot change an answer. */
static size_t count_shares(const job *all, size_t tasks) {
  const kp_recurrent_layer *layer = all->work->layer;
  const size_t batch = all->work->batch, large_shares = kp_max(batch / KP_SHARE_ROWS, 1);
  if (sums_exactly(&layer->input) && sums_exactly(&layer->recurrent)) {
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
  if (!recurrent) return NULL;
  const bool names_input = input->arithmetic && !sums_exactly(&all->work->layer->recurrent);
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
  tasks = kp_min(tasks, executor ? kp_max(executor->threads, 1) : 1);
  all.shares = count_shares(&all, tasks);
  all.most_rows = kp_ceil_div(work->batch, all.shares);
  all.chunk_steps = kp_max(kp_min(CHUNK_ROWS / all.most_rows, work->steps), 1);

  /* A few strands of large steps keep more threads busy if each product is shared out. */
  const size_t strands = all.directions * all.shares;
  if (kp_min(tasks, strands) == 1 || count_tasks(&all, all.most_rows, executor) > 2 * strands) {
    all.executor = executor;
    tasks = 1;
  }
  all.sweeps = (!all.executor || all.executor->threads <= 1) && work->steps > 1 &&
               all.most_rows <= MOST_SWEPT_ROWS &&
               layer->recurrent.matrix_bytes > kp_this_machine()->l2 / 4 * 3;
  kp_arena needed = {0};
  lay_out(&all, &needed);
  const kp_status status = kp_share_out(executor, tasks, strands, needed.used, run_strands, &all);
  *arithmetic = arithmetic_of(&all);
  return status;
}
