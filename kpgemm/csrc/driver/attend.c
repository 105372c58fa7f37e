#include "driver/attend.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "driver/narrow.h"
#include "driver/scores.h"
#include "driver/tasks.h"

/* The softmax gives exactly 0 to a score that is this far below its row's peak. */
static const float NEGLIGIBLE = -105;
/* A score this far below it has less weight than any lossy precision would notice. */
static const float SLIGHT = -16;
/* The softmax of one score takes about as long as this many multiply-adds. */
enum { SOFTMAX_WORK = 16 };

typedef struct {
  const kp_attention *problem;
  const kp_attention_kernels *kernels;
  const kp_narrow_kernels *narrow; /* or NULL in float32 */
  bool singly, prefetches;
  size_t tiles, blocks, tasks; /* a head's tiles of queries, and its blocks of keys */
} plan;

/* One head's keys and values, which the tiles of a group of query heads share. */
typedef struct {
  const float *source_k, *source_v;
  kp_rows k, v;
  bool surveyed;
  float largest_key; /* in size; set by the survey, like the next */
  bool finite_values;
} head_memory;

/* What one task works with. The pointers are its scratch. */
typedef struct {
  const plan *plan;
  kp_score_block block;
  head_memory head;
  float *copied_k, *copied_v; /* or NULL, where the originals serve */
  float *queries, *scores, *sums;
  kp_running_softmax softmax;
  bool has_sums;
  kp_upcoming upcoming;
  bool *put_off;          /* for each block */
  kp_known_extent *known; /* for each tile, block and step; or NULL */
  kp_narrow_work narrow;
  float *kept; /* the narrow kernels' sums and then totals, while float32 repeats a tile */
} worker;

static const kp_attention_kernels *kernels_here(void) {
  return KP_BEST(kp_this_machine(), kp_attention);
}

bool kp_attends_singly(kp_precision precision, size_t queries) {
  return queries <= (precision == KP_F32 ? kernels_here()->lanes / 4 : 1);
}

static kp_rows part_of(kp_rows rows, kp_range range) {
  return (kp_rows){rows.data + (range.begin * rows.stride), kp_length(range), rows.columns,
                   rows.stride};
}

static kp_rows made_dense(const worker *w, kp_rows rows, float *scratch) {
  if (!scratch) return rows;
  w->plan->kernels->copy(rows, scratch);
  return (kp_rows){scratch, rows.rows, rows.columns, rows.columns};
}

static void enter_head(worker *w) {
  const kp_attention *problem = w->plan->problem;
  const kp_attention_form *form = problem->form;
  const size_t head = w->block.head / (form->heads / form->kv_heads);
  const float *k = kp_head_row(&problem->k, w->block.batch, head, 0);
  const float *v = kp_head_row(&problem->v, w->block.batch, head, 0);
  if (k == w->head.source_k && v == w->head.source_v) return;
  const kp_rows keys = {k, problem->keys, form->size, problem->k.strides.row};
  const kp_rows values = {v, problem->keys, form->value_size, problem->v.strides.row};
  w->head = (head_memory){.source_k = k,
                          .source_v = v,
                          .k = made_dense(w, keys, w->copied_k),
                          .v = made_dense(w, values, w->copied_v)};
  kp_forget_blocks(&w->narrow);
}

/* The largest size of any value, or NaN. */
static float largest_of(const worker *w, kp_rows rows) {
  if (rows.stride == rows.columns) rows = (kp_rows){rows.data, 1, rows.rows * rows.columns, 0};
  const kp_extent extent = w->plan->kernels->extent(rows);
  return -extent.least > extent.most ? -extent.least : extent.most;
}

static bool is_finite(const worker *w, kp_rows rows) { return isfinite(largest_of(w, rows)); }

static void survey_head(worker *w) {
  if (w->head.surveyed) return;
  w->head.largest_key = largest_of(w, w->head.k);
  w->head.finite_values = is_finite(w, w->head.v);
  w->head.surveyed = true;
}

/* A number that no score of the tile exceeds in size. A factor of 2 covers any rounding. */
static float score_bound(worker *w) {
  const size_t size = w->plan->problem->form->size, width = w->block.width;
  survey_head(w);
  const float largest_query = largest_of(w, (kp_rows){w->queries, size, width, width});
  return largest_query * w->head.largest_key * 2 * (float)size;
}

/* Whether leaving the block out changes nothing: every weight in it would be 0, and none of them
 * would meet a value that is not finite. */
static bool is_negligible(const worker *w, float bound) {
  float least_peak = INFINITY;
  for (size_t i = 0; i < kp_length(w->block.queries); i++) {
    if (w->softmax.peak[i] < least_peak) least_peak = w->softmax.peak[i];
  }
  return w->head.finite_values && kp_score_ceiling(&w->block, bound) - least_peak < NEGLIGIBLE;
}

static void enter_block(worker *w, size_t tile, size_t index) {
  const kp_attention *problem = w->plan->problem;
  w->block.keys =
      (kp_range){index * KP_BLOCK_KEYS, kp_min((index + 1) * KP_BLOCK_KEYS, problem->keys)};
  if (w->known) {
    w->block.known = w->known + (((tile * w->plan->blocks) + index) * problem->form->step_count);
  }
  kp_survey_block(&w->block);
}

static void add_float_block(worker *w) {
  const kp_attention_kernels *kernels = w->plan->kernels;
  const kp_range keys = w->block.keys;
  const size_t width = w->block.width;
  kernels->score(part_of(w->head.k, keys), w->queries, w->scores, width, &w->upcoming);
  kp_apply_steps(&w->block, w->scores);
  kernels->soften(w->scores, kp_length(keys), width, w->softmax);
  kp_zero_hidden(&w->block, w->scores);
  kernels->mix(part_of(w->head.v, keys), w->scores, w->has_sums ? w->softmax.decay : NULL, w->sums,
               width, &w->upcoming);
  w->has_sums = true;
}

static void add_narrow_block(worker *w) {
  const kp_narrow_kernels *kernels = w->narrow.kernels;
  const kp_narrow_tile *tile = &w->narrow.tile;
  const kp_range keys = w->block.keys;
  const kp_narrow_block *block =
      kp_rounded_block(&w->narrow, w->plan->kernels, keys.begin / KP_BLOCK_KEYS,
                       part_of(w->head.k, keys), part_of(w->head.v, keys));
  kernels->score(block, tile, w->scores, &w->upcoming);
  kp_apply_steps(&w->block, w->scores);
  kernels->soften(block, tile, w->scores, w->softmax);
  kp_zero_hidden(&w->block, w->scores);
  kernels->mix(block, tile, w->scores, w->softmax.decay, w->sums, &w->upcoming);
  w->has_sums = true;
}

/* The blocks that a window leaves to the tile's queries. */
static kp_range blocks_in_sight(const worker *w) {
  const kp_attention *problem = w->plan->problem;
  if (!problem->window) return (kp_range){0, w->plan->blocks};
  const kp_score_step *last = &problem->form->steps[problem->form->step_count - 1];
  const size_t begin = kp_seen_keys(problem, last, w->block.queries.begin).begin;
  const size_t end = kp_seen_keys(problem, last, w->block.queries.end - 1).end;
  return (kp_range){begin / KP_BLOCK_KEYS, kp_ceil_div(kp_min(end, problem->keys), KP_BLOCK_KEYS)};
}

/* Blocks that look masked wait until the others have set the peaks that they are judged against. */
static void add_blocks(worker *w, size_t tile, void (*add_block)(worker *w)) {
  /* From a finite peak, a run of scores at minus infinity gets weights of 0 rather than NaN. */
  for (size_t i = 0; i < w->block.width; i++) w->softmax.peak[i] = -FLT_MAX;
  memset(w->softmax.total, 0, w->block.width * sizeof(float));
  w->has_sums = false;
  bool any_put_off = false;
  const kp_range blocks = blocks_in_sight(w);
  for (size_t i = blocks.begin; i < blocks.end; i++) {
    enter_block(w, tile, i);
    w->put_off[i] = kp_score_ceiling(&w->block, 0) < NEGLIGIBLE;
    any_put_off |= w->put_off[i];
    if (!w->put_off[i]) add_block(w);
  }
  if (!any_put_off) return;
  const float bound = score_bound(w);
  for (size_t i = blocks.begin; i < blocks.end; i++) {
    if (!w->put_off[i]) continue;
    enter_block(w, tile, i);
    if (!w->has_sums || !is_negligible(w, bound)) add_block(w);
  }
}

/* Makes the total NaN for each query that the narrow kernels cannot be trusted with: a score that
 * matters was too coarse, or a sum is not finite. Gives whether there is any. */
static bool mark_untrusted(const worker *w) {
  const size_t width = w->block.width, features = w->narrow.tile.value_size;
  const bool all_finite = is_finite(w, (kp_rows){w->sums, features, width, width});
  bool any = false;
  for (size_t lane = 0; lane < kp_length(w->block.queries); lane++) {
    float *total = &w->softmax.total[lane];
    if (w->narrow.tile.doubts[lane] - w->softmax.peak[lane] > SLIGHT) *total = NAN;
    if (!all_finite && !is_finite(w, (kp_rows){w->sums + lane, features, 1, width})) *total = NAN;
    any |= isnan(*total);
  }
  return any;
}

/* Untrusted queries get float32's answer. The others keep their own, so that none depends on its
 * neighbours in the tile. Gives whether all were trusted, in which case the sums are finite. */
static bool add_narrow_blocks(worker *w, size_t tile) {
  const size_t width = w->block.width, sums = w->narrow.tile.value_size * width;
  w->narrow.tile.width = width;
  w->narrow.kernels->stage_queries(w->queries, &w->narrow.tile);
  memset(w->sums, 0, (sums + (KP_SPARE_ROWS * width)) * sizeof(float));
  add_blocks(w, tile, add_narrow_block);
  if (!mark_untrusted(w)) return true;
  float *kept_totals = w->kept + sums;
  memcpy(w->kept, w->sums, sums * sizeof(float));
  memcpy(kept_totals, w->softmax.total, width * sizeof(float));
  add_blocks(w, tile, add_float_block);
  for (size_t lane = 0; lane < width; lane++) {
    if (isnan(kept_totals[lane])) continue;
    w->softmax.total[lane] = kept_totals[lane];
    for (size_t i = lane; i < sums; i += width) w->sums[i] = w->kept[i];
  }
  return false;
}

static bool gets_zero_weights(kp_softmax softmax, float total) {
  if (softmax == KP_PLAIN_SOFTMAX) return false;
  return total == 0 || (softmax == KP_NAN_TO_ZERO && isnan(total));
}

/* Weights of 0 give 0, but NaN in a column whose values are not all finite. */
static void mix_zero_weights(worker *w, float *y) {
  const kp_rows v = w->head.v;
  memset(y, 0, v.columns * sizeof(float));
  survey_head(w);
  if (w->head.finite_values) return;
  for (size_t key = 0; key < v.rows; key++) {
    for (size_t i = 0; i < v.columns; i++) y[i] += 0 * v.data[(key * v.stride) + i];
  }
}

static float *output_of(const worker *w) {
  const kp_attention *problem = w->plan->problem;
  return problem->y +
         kp_head_offset(problem->y_strides, w->block.batch, w->block.head, w->block.queries.begin);
}

/* This tile's output, and its share of the next head's inputs. */
static void plan_prefetch(worker *w, size_t tile) {
  const plan *p = w->plan;
  const kp_attention *problem = p->problem;
  const kp_attention_form *form = problem->form;
  const kp_range queries = w->block.queries, keys = kp_share_of(problem->keys, p->tiles, tile);
  const size_t count = kp_length(queries), key_count = kp_length(keys);
  const size_t groups = (problem->keys + (p->blocks * form->value_size)) / p->kernels->tile_rows;
  w->upcoming = (kp_upcoming){{{output_of(w), count, form->value_size, problem->y_strides.row}},
                              kp_ceil_div(kp_max(count, key_count), kp_max(groups, 1))};
  const size_t head = (w->block.head + 1) % form->heads, batch = w->block.batch + (head == 0);
  if (batch == problem->batch) return;
  const size_t shared = head / (form->heads / form->kv_heads);
  w->upcoming.parts[1] = (kp_rows){kp_head_row(&problem->q, batch, head, queries.begin), count,
                                   form->size, problem->q.strides.row};
  w->upcoming.parts[2] = (kp_rows){kp_head_row(&problem->k, batch, shared, keys.begin), key_count,
                                   form->size, problem->k.strides.row};
  w->upcoming.parts[3] = (kp_rows){kp_head_row(&problem->v, batch, shared, keys.begin), key_count,
                                   form->value_size, problem->v.strides.row};
}

/* Nothing is skipped here: proving that exact would read as much as computing it. */
static void run_single(worker *w, size_t query) {
  const kp_attention *problem = w->plan->problem;
  const kp_attention_form *form = problem->form;
  const kp_attention_kernels *kernels = w->plan->kernels;
  w->block.queries = (kp_range){query, query + 1};
  w->block.keys = (kp_range){0, problem->keys};
  w->block.width = 0;
  w->block.known = NULL;
  kp_survey_block(&w->block);

  const float *q = kp_head_row(&problem->q, w->block.batch, w->block.head, query);
  kernels->score_one(w->head.k, q, form->scale, w->scores);
  kp_apply_steps(&w->block, w->scores);
  const float total = kernels->soften_one(w->scores, problem->keys);
  if (gets_zero_weights(form->softmax, total)) {
    mix_zero_weights(w, output_of(w));
    return;
  }
  float *y = output_of(w);
  kp_zero_hidden(&w->block, w->scores);
  kernels->mix_one(w->head.v, w->scores, 1 / total, y);
  if (is_finite(w, (kp_rows){y, 1, form->value_size, 0})) return;
  /* Sums are divided last, so very large values overflow unless the weights are divided first. */
  for (size_t key = 0; key < problem->keys; key++) w->scores[key] /= total;
  kernels->mix_one(w->head.v, w->scores, 1, y);
}

static void run_tile(worker *w, size_t tile) {
  const kp_attention *problem = w->plan->problem;
  const kp_attention_form *form = problem->form;
  const kp_attention_kernels *kernels = w->plan->kernels;
  const size_t lanes = kernels->lanes;
  const kp_range vectors = kp_share_of(kp_ceil_div(problem->queries, lanes), w->plan->tiles, tile);
  const size_t first = vectors.begin * lanes, width = (kp_length(vectors)) * lanes;
  const size_t count = kp_min(width, problem->queries - first);
  w->block.queries = (kp_range){first, first + count};
  w->block.width = width;

  const float *q = kp_head_row(&problem->q, w->block.batch, w->block.head, first);
  kernels->to_tile((kp_rows){q, count, form->size, problem->q.strides.row}, form->scale, w->queries,
                   width);
  if (w->plan->prefetches) plan_prefetch(w, tile);
  if (!w->plan->narrow) add_blocks(w, tile, add_float_block);
  const bool is_trusted = w->plan->narrow && add_narrow_blocks(w, tile);

  float *y = output_of(w);
  const size_t stride = problem->y_strides.row;
  kernels->from_tile(w->sums, width, w->softmax.total, count, form->value_size, y, stride);
  for (size_t i = 0; i < count && form->softmax != KP_PLAIN_SOFTMAX; i++) {
    if (gets_zero_weights(form->softmax, w->softmax.total[i]))
      mix_zero_weights(w, y + (i * stride));
  }
  if (is_trusted || is_finite(w, (kp_rows){w->sums, form->value_size, width, width})) return;
  for (size_t i = 0; i < count; i++) {
    const bool has_weights = w->softmax.total[i] > 0;
    if (has_weights && !is_finite(w, (kp_rows){y + (i * stride), 1, form->value_size, 0})) {
      run_single(w, first + i);
    }
  }
}

/* Only an input with a value for each score is slow to survey, and it dwarfs what is kept of it. */
static bool keeps_extents(const plan *p) {
  for (size_t i = 0; i < p->problem->form->step_count && !p->singly; i++) {
    const kp_head_strides strides = p->problem->step_inputs[i].strides;
    if (strides.row && strides.column && !strides.head) return true;
  }
  return false;
}

/* Rows that lie far apart share a few cache sets, so those that several tiles read are copied. */
static size_t copied_values(const plan *p, const kp_head_tensor *tensor, size_t size) {
  const bool is_reread = !p->singly && !p->narrow && p->tiles > 1;
  return is_reread && tensor->strides.row != size ? p->problem->keys * size : 0;
}

static void lay_out(worker *w, kp_arena *scratch) {
  const plan *p = w->plan;
  const kp_attention_form *form = p->problem->form;
  const size_t width = p->singly ? 0 : p->kernels->tile_vectors * p->kernels->lanes;
  const size_t spare = p->narrow ? KP_SPARE_ROWS : 0;
  const size_t scores = kp_max(p->problem->keys, width * (KP_BLOCK_KEYS + spare));
  w->queries = kp_carve(scratch, width * form->size, sizeof(float));
  w->scores = kp_carve(scratch, scores, sizeof(float));
  w->sums = kp_carve(scratch, width * (form->value_size + spare), sizeof(float));
  w->softmax.peak = kp_carve(scratch, width, sizeof(float));
  w->softmax.total = kp_carve(scratch, width, sizeof(float));
  w->softmax.decay = kp_carve(scratch, width, sizeof(float));
  w->block.rows = kp_carve(scratch, scores, sizeof(float));
  w->block.operand = kp_carve(scratch, scores, sizeof(float));
  w->copied_k = kp_carve(scratch, copied_values(p, &p->problem->k, form->size), sizeof(float));
  w->copied_v =
      kp_carve(scratch, copied_values(p, &p->problem->v, form->value_size), sizeof(float));
  w->put_off = kp_carve(scratch, p->blocks, sizeof(bool));
  const size_t known = keeps_extents(p) ? p->tiles * p->blocks * form->step_count : 0;
  w->known = kp_carve(scratch, known, sizeof(kp_known_extent));
  if (w->known) memset(w->known, 0, known * sizeof(kp_known_extent));
  if (!p->narrow) return;
  w->kept = kp_carve(scratch, width * (form->value_size + 1), sizeof(float));
  w->narrow.kernels = p->narrow;
  kp_lay_out_narrow(&w->narrow, p->problem, width, scratch);
}

static kp_status run_tiles(void *arg, kp_range share, void *scratch) {
  const plan *p = arg;
  worker w = {.plan = p, .block = {.problem = p->problem, .kernels = p->kernels}};
  lay_out(&w, &(kp_arena){scratch, 0});
  const size_t heads = p->problem->form->heads;
  for (size_t unit = share.begin; unit < share.end; unit++) {
    w.block.batch = unit / p->tiles / heads;
    w.block.head = unit / p->tiles % heads;
    enter_head(&w);
    (p->singly ? run_single : run_tile)(&w, unit % p->tiles);
  }
  return KP_OK;
}

kp_status kp_attend(const kp_attention *problem, const kp_executor *executor) {
  const kp_attention_form *form = problem->form;
  const kp_attention_kernels *kernels = kernels_here();
  const kp_narrow_method *method = kp_choose_narrow(form->precision, problem->queries);
  plan p = {.problem = problem,
            .kernels = kernels,
            .narrow = method ? method->kernels : NULL,
            .singly = kp_attends_singly(form->precision, problem->queries)};
  const size_t vectors = kp_ceil_div(problem->queries, kernels->lanes);
  p.tiles = p.singly ? problem->queries : kp_ceil_div(vectors, kernels->tile_vectors);
  p.blocks = kp_ceil_div(problem->keys, KP_BLOCK_KEYS);
  const size_t heads = problem->batch * form->heads;
  /* A single query waits for memory, and takes about as long as half a vector of them. */
  const double work = (double)heads * (double)problem->keys *
                      (p.singly ? (double)problem->queries / 2 : (double)vectors) *
                      (double)(form->size + form->value_size + SOFTMAX_WORK);
  p.tasks = kp_min(kp_task_count(executor, work), heads * p.tiles);
  /* Inputs that one thread has just written, and that fit in L2, are still there. */
  const double bytes = (double)heads * (double)(problem->queries + problem->keys) *
                       (double)(form->size + form->value_size) * sizeof(float);
  p.prefetches = p.tasks > 1 || bytes > (double)kp_this_machine()->l2 / 2;
  kp_arena needed = {0};
  lay_out(&(worker){.plan = &p}, &needed);
  return kp_share_out(executor, p.tasks, heads * p.tiles, needed.used, run_tiles, &p);
}
