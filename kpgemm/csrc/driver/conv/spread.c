/* Cuts the image into tiles whose products stay in the cache until they are summed. Each output
 * belongs to one tile, which also multiplies the few inputs before its own that reach that output.
 * The tiles depend on the shapes alone, so the threads change no sum. */
#include "driver/conv/spread.h"

#include <math.h>

#include "driver/conv/view.h"
#include "driver/tasks.h"
#include "kernels/basic/basic.h"

/* A tile may outgrow the cache to have this many pixels, since it reads all the weights, and more
 * where it repeats its neighbours' work along both axes. */
enum { LEAST_PIXELS = 96, LEAST_OVERLAPPING_PIXELS = 400, MOST_BYTES = 8 << 20 };
/* However large that makes it, a tile has this many inputs of its own for each that it repeats. */
enum { OWN_PER_REPEATED = 4 };
/* A row of outputs is summed in pieces that stay in L1, unless they would be very short. */
enum { PIECE_VALUES = 4096, LEAST_PIECE_PIXELS = 64 };
/* Summing a vector takes about as long as this many multiply-adds. */
enum { SUM_WORK = 8 };

typedef struct {
  const kp_conv *conv;
  kp_spread spread;
  size_t taps, filters; /* of the transposed layer */
  /* A depthwise layer has no products to keep: the sums multiply x by each tap's weights. */
  bool is_depthwise;
  kp_cut images, rows, columns; /* of x */
  size_t piece_pixels;
  const kp_executor *tile_executor; /* where the threads share each tile instead */
  const char *_Atomic arithmetic;
} job;

typedef struct {
  kp_range inputs, outputs;
} span;

typedef struct {
  const job *work;
  kp_range images;
  span rows, columns;
  float *values;  /* channels-last: the products, or in a depthwise layer the inputs */
  float *factors; /* of a depthwise layer, as (tap, channel); or NULL */
} tile;

/* The inputs before input i that reach the outputs from i's first on. */
static size_t overlap(const kp_axis *axis) { return kp_div(kp_extent(axis) - 1, axis->stride); }

static size_t values_in_pixel(const job *work) {
  return work->is_depthwise ? work->filters : work->conv->filters;
}

static kp_cut cut_into(size_t total, size_t size) {
  return (kp_cut){total, 1, kp_max(kp_ceil_div(total, kp_max(size, 1)), 1)};
}

static size_t most_inputs(const kp_axis *axis, kp_cut cut) {
  return kp_min(kp_largest_part(cut) + overlap(axis), axis->input);
}

static void cut_tiles(job *work, size_t buffer_bytes) {
  const kp_axis *rows = &work->spread.rows, *columns = &work->spread.columns;
  const size_t pixel_bytes = values_in_pixel(work) * sizeof(float);
  const size_t least = overlap(rows) ? LEAST_OVERLAPPING_PIXELS : LEAST_PIXELS;
  const size_t pixels =
      kp_max(kp_div(buffer_bytes / 4, pixel_bytes), kp_min(least, kp_div(MOST_BYTES, pixel_bytes)));
  /* Where rows overlap, a square repeats the least. Otherwise long rows stream best. */
  const size_t height = overlap(rows) ? kp_min((size_t)sqrt((double)pixels), rows->input) : 1;
  const size_t width = kp_div(pixels, kp_max(height, 1));
  work->columns = cut_into(columns->input, kp_max(width, OWN_PER_REPEATED * overlap(columns)));
  const size_t lines = kp_div(pixels, kp_max(kp_largest_part(work->columns), 1));
  work->rows = cut_into(rows->input, kp_max(lines, OWN_PER_REPEATED * overlap(rows)));
  const size_t images = work->columns.parts > 1 ? 1 : kp_div(lines, kp_max(rows->input, 1));
  work->images = cut_into(work->conv->images, images);
}

/* The output where an input's first tap lands, or the nearest end of the axis. */
static size_t first_output(const kp_axis *axis, size_t input) {
  const ptrdiff_t start = kp_window_start(axis, input);
  return start < 0 ? 0 : kp_min((size_t)start, axis->output);
}

static span span_of(const kp_axis *axis, kp_cut cut, size_t index) {
  const kp_range own = kp_part(cut, index);
  const size_t end = own.end == axis->input ? axis->output : first_output(axis, own.end);
  return (span){{own.begin - kp_min(overlap(axis), own.begin), own.end},
                {first_output(axis, own.begin), end}};
}

static kp_steps steps_of_values(const tile *own) {
  return kp_dense_steps(kp_length(own->rows.inputs), kp_length(own->columns.inputs),
                        values_in_pixel(own->work), false);
}

/* The 1 x 1 layer on the tile's inputs alone. */
static kp_conv layer_of_tile(const tile *own) {
  kp_conv conv = *own->work->conv;
  for (kp_conv_part *part = conv.x; part < conv.x + KP_MOST_PARTS && part->channels; part++) {
    part->data += own->images.begin * conv.rows.input * conv.columns.input * part->channels;
  }
  conv.images = kp_length(own->images);
  conv.rows.first = (ptrdiff_t)own->rows.inputs.begin;
  conv.rows.output = kp_length(own->rows.inputs);
  conv.columns.first = (ptrdiff_t)own->columns.inputs.begin;
  conv.columns.output = kp_length(own->columns.inputs);
  conv.y = own->values;
  conv.bias = conv.residual = NULL;
  conv.activation.kind = KP_NO_ACTIVATION;
  conv.writes_channels_first = false;
  return conv;
}

static kp_status fill_values(const tile *own, kp_trace *trace) {
  if (!kp_length(own->rows.inputs) || !kp_length(own->columns.inputs)) return KP_OK;
  const kp_conv conv = layer_of_tile(own);
  if (own->work->is_depthwise) {
    const kp_steps steps = kp_dense_steps(conv.rows.input, conv.columns.input, conv.channels,
                                          conv.reads_channels_first);
    kp_stage(&(kp_view){conv.x->data, steps, conv.images, conv.channels, conv.rows, conv.columns},
             false, own->values);
    return KP_OK;
  }
  const kp_conv_form form = kp_choose_form(&conv);
  /* A product has cache blocks of its own. Cutting it further would read the weights again. */
  const size_t bytes = conv.images * steps_of_values(own).image * sizeof(float);
  const size_t buffer_bytes = kp_this_machine()->l2 + (form == KP_PRODUCT ? 2 * bytes : 0);
  const kp_tiling tiling = kp_plan_tiling(&conv, form, buffer_bytes);
  return kp_convolve(&conv, &tiling, own->work->tile_executor, trace);
}

/* Walks over the inputs that reach one output along an axis, each with its tap. */
typedef struct {
  const kp_axis *axis;
  size_t next, distance; /* the next input to try, and from its first tap to the output */
  size_t input, tap;
} reach;

static reach reach_of(const kp_axis *axis, size_t output) {
  const size_t position = output + (size_t)-axis->first;
  const size_t last = kp_min(kp_div(position, axis->stride), axis->input - 1);
  return (reach){.axis = axis, .next = last, .distance = position - (last * axis->stride)};
}

static bool step_back(reach *walk) {
  const kp_axis *axis = walk->axis;
  while (walk->next < axis->input && walk->distance < kp_extent(axis)) { /* `next` wraps below 0 */
    const size_t distance = walk->distance;
    walk->input = walk->next--;
    walk->distance += axis->stride;
    walk->tap = axis->dilation == 1 ? distance : kp_div(distance, axis->dilation);
    if (walk->tap * axis->dilation == distance) return true;
  }
  return false;
}

/* Some neighbouring pixels in one row of the output. The image is counted within the tile. */
typedef struct {
  size_t image, row;
  kp_range columns;
} piece;

/* What adds up to the first group's channels of one pixel. */
static size_t list_terms(const tile *own, piece at, size_t column, size_t width, kp_term *terms) {
  const kp_spread *spread = &own->work->spread;
  const kp_steps steps = steps_of_values(own);
  const reach first_across = reach_of(&spread->columns, column);
  size_t count = 0;
  for (reach down = reach_of(&spread->rows, at.row); step_back(&down);) {
    for (reach across = first_across; step_back(&across);) {
      const size_t tap = ((down.tap * spread->columns.size) + across.tap) * width;
      const float *pixel = own->values + (at.image * steps.image) +
                           ((down.input - own->rows.inputs.begin) * steps.row) +
                           ((across.input - own->columns.inputs.begin) * steps.column);
      terms[count++] =
          own->factors ? (kp_term){pixel, own->factors + tap} : (kp_term){pixel + tap, NULL};
    }
  }
  return count;
}

/* How many outputs, a stride apart from `column` on, have the same taps on successive inputs. */
static size_t run_length(const kp_axis *axis, size_t column, size_t end) {
  const size_t input = kp_div(column + (size_t)-axis->first, axis->stride);
  if (input < overlap(axis) || input >= axis->input) return 1;
  return kp_min(axis->input - input, kp_ceil_div(end - column, axis->stride));
}

/* `to` is channels-last, and stands at the piece's first pixel. */
static void sum_piece(const tile *own, piece at, kp_output to, kp_term *terms) {
  const job *work = own->work;
  const kp_axis *axis = &work->spread.columns;
  const size_t groups = work->is_depthwise ? 1 : work->conv->groups;
  const size_t width = kp_div(work->filters, groups);
  kp_sum sum = {.terms = terms, .stride = values_in_pixel(work), .columns = width};
  to.stride = axis->stride * work->filters;
  for (size_t phase = 0; phase < kp_min(axis->stride, kp_length(at.columns)); phase++) {
    for (size_t column = at.columns.begin + phase; column < at.columns.end;
         column += sum.rows * axis->stride) {
      sum.rows = run_length(axis, column, at.columns.end);
      sum.count = list_terms(own, at, column, width, terms);
      const size_t offset = (column - at.columns.begin) * work->filters;
      for (size_t group = 0; group < groups; group++) {
        for (size_t i = 0; group && i < sum.count; i++) terms[i].values += work->taps * width;
        sum.output = kp_output_at(to, offset + (group * width), group * width);
        kp_basic()->sum(&sum);
      }
    }
  }
}

typedef struct {
  float *line;    /* a piece, before it is turned channels-first */
  kp_term *terms; /* at most one for each tap */
} piece_scratch;

static bool turns_pieces(const job *work) {
  return work->conv->writes_channels_first && work->filters > 1;
}

static size_t line_values(const job *work) {
  return turns_pieces(work) ? work->piece_pixels * work->filters : 0;
}

static void write_piece(const tile *own, piece at, piece_scratch scratch) {
  const job *work = own->work;
  const kp_conv *conv = work->conv;
  const size_t filters = work->filters, pixels = kp_length(at.columns);
  const kp_steps y = kp_dense_steps(work->spread.rows.output, work->spread.columns.output, filters,
                                    turns_pieces(work));
  const size_t corner =
      ((own->images.begin + at.image) * y.image) + (at.row * y.row) + (at.columns.begin * y.column);
  const kp_output whole = {conv->y, y.channel, conv->bias, conv->residual, conv->activation};
  const kp_output to = kp_output_at(whole, corner, 0);
  if (turns_pieces(work)) {
    sum_piece(own, at, (kp_output){.y = scratch.line, .bias = to.bias}, scratch.terms);
    kp_basic()->transpose(scratch.line, filters, pixels, filters, to.y, y.channel, to.addend);
    kp_activate_rows(kp_basic()->activate, &to, filters, pixels);
  } else {
    sum_piece(own, at, to, scratch.terms);
    if (!kp_tiles_activate(to.activation)) {
      kp_basic()->activate(to.activation, to.y, pixels * filters);
    }
  }
}

static kp_cut pieces_of_row(const tile *own) {
  const size_t total = kp_length(own->columns.outputs), unit = kp_basic()->lanes;
  return (kp_cut){total, unit, kp_ceil_div(total, own->work->piece_pixels)};
}

static kp_status write_pieces(void *arg, kp_range pieces, void *memory) {
  const tile *own = arg;
  const piece_scratch scratch = {memory, (void *)((float *)memory + line_values(own->work))};
  const kp_cut cut = pieces_of_row(own);
  const size_t rows = kp_length(own->rows.outputs), left = own->columns.outputs.begin;
  for (size_t index = pieces.begin; index < pieces.end; index++) {
    const size_t line = index / cut.parts;
    const kp_range part = kp_part(cut, index % cut.parts);
    const piece at = {
        line / rows, own->rows.outputs.begin + (line % rows), {left + part.begin, left + part.end}};
    write_piece(own, at, scratch);
  }
  return KP_OK;
}

/* In vector multiply-adds, for so many pixels of x. */
static double summing_work(const job *work, double pixels) {
  return SUM_WORK * pixels * (double)work->conv->filters / (double)work->conv->lanes;
}

static kp_status run_tile(tile *own, kp_trace *trace) {
  const job *work = own->work;
  const size_t images = kp_length(own->images);
  const size_t pieces = images * kp_length(own->rows.outputs) * pieces_of_row(own).parts;
  const kp_status status = pieces ? fill_values(own, trace) : KP_OK;
  if (status != KP_OK) return status;
  const size_t pixels = images * kp_length(own->rows.inputs) * kp_length(own->columns.inputs);
  const size_t tasks = kp_task_count(work->tile_executor, summing_work(work, (double)pixels));
  const size_t bytes = (line_values(work) * sizeof(float)) + (work->taps * sizeof(kp_term));
  return kp_share_out(work->tile_executor, tasks, pieces, bytes, write_pieces, own);
}

static size_t most_pixels(const job *work) {
  return kp_largest_part(work->images) * most_inputs(&work->spread.rows, work->rows) *
         most_inputs(&work->spread.columns, work->columns);
}

static tile lay_out_tile(const job *work, kp_arena *arena) {
  tile own = {.work = work};
  own.values = kp_carve(arena, most_pixels(work) * values_in_pixel(work), sizeof(float));
  own.factors = kp_carve(arena, work->is_depthwise ? work->conv->filters : 0, sizeof(float));
  return own;
}

static kp_status run_tiles(void *arg, kp_range tiles, void *memory) {
  job *work = arg;
  tile own = lay_out_tile(work, &(kp_arena){memory, 0});
  if (work->is_depthwise) { /* The panels of a matrix of one row are that row. */
    kp_basic()->transpose(work->conv->filter.data, work->taps, work->filters, work->taps,
                          own.factors, work->filters, NULL);
  }
  for (size_t index = tiles.begin; index < tiles.end; index++) {
    const size_t line = index / work->columns.parts;
    own.images = kp_part(work->images, line / work->rows.parts);
    own.rows = span_of(&work->spread.rows, work->rows, line % work->rows.parts);
    own.columns = span_of(&work->spread.columns, work->columns, index % work->columns.parts);
    kp_trace trace = {0};
    const kp_status status = run_tile(&own, &trace);
    if (status != KP_OK) return status;
    if (trace.arithmetic) work->arithmetic = trace.arithmetic;
  }
  return KP_OK;
}

static job job_of(const kp_conv *conv, const kp_spread *spread, size_t buffer_bytes) {
  job work = {.conv = conv, .spread = *spread, .taps = spread->rows.size * spread->columns.size};
  work.filters = kp_div(conv->filters, work.taps);
  work.is_depthwise = conv->groups > 1 && conv->groups == conv->channels &&
                      conv->groups == work.filters && conv->filter.format.precision == KP_F32;
  work.piece_pixels = kp_whole_steps(kp_div(PIECE_VALUES, work.filters), LEAST_PIECE_PIXELS);
  cut_tiles(&work, buffer_bytes);
  return work;
}

static size_t tile_count(const job *work) {
  return work->images.parts * work->rows.parts * work->columns.parts;
}

kp_spread_plan kp_plan_spread(const kp_conv *conv, const kp_spread *spread, size_t buffer_bytes) {
  const job work = job_of(conv, spread, buffer_bytes);
  const kp_axis *rows = &spread->rows, *columns = &spread->columns;
  const double held = sizeof(float) * (double)most_pixels(&work) * (double)values_in_pixel(&work);
  const double values =
      (double)conv->images * ((double)(rows->input * columns->input * conv->channels) +
                              (double)(rows->output * columns->output * work.filters));
  const double weights = (double)conv->filter.bytes;
  const double weight_passes =
      held + weights > (double)buffer_bytes ? (double)tile_count(&work) : 1;
  return (kp_spread_plan){kp_largest_part(work.images),
                          kp_min(kp_largest_part(work.rows) * rows->stride, rows->output),
                          kp_min(kp_largest_part(work.columns) * columns->stride, columns->output),
                          held, (sizeof(float) * values) + (weight_passes * weights)};
}

kp_status kp_convolve_transposed(const kp_conv *conv, const kp_spread *spread,
                                 const kp_executor *executor, kp_trace *trace) {
  job work = job_of(conv, spread, kp_this_machine()->l2);
  if (most_pixels(&work) > KP_MOST_VALUES / values_in_pixel(&work)) return KP_NO_MEMORY;

  const double pixels = (double)(conv->images * conv->rows.input * conv->columns.input);
  const double products = kp_form_multiplications(conv, KP_DIRECT) / (double)conv->lanes;
  const size_t tasks = kp_task_count(executor, products + summing_work(&work, pixels));
  const size_t threads = tasks > 1 ? kp_min(tasks, executor->threads) : 1;
  const size_t tiles = tile_count(&work);
  const double rounds = (double)kp_ceil_div(tiles, threads);
  const double sums = summing_work(&work, pixels) / (double)tiles, each = products / (double)tiles;
  const double shared = kp_shared_time(executor, each) + kp_shared_time(executor, sums);
  /* From three tiles for each thread, an odd one costs less than sharing every tile would. */
  if (tiles < 3 * threads && (double)tiles * shared < rounds * (each + sums))
    work.tile_executor = executor;
  kp_arena needed = {0};
  lay_out_tile(&work, &needed);
  const kp_status status =
      kp_share_out(executor, work.tile_executor ? 1 : tasks, tiles, needed.used, run_tiles, &work);
  trace->layout = "conv-transposed";
  trace->arithmetic = work.arithmetic;
  return status;
}
