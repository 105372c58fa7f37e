/* Winograd's forms. For each step of channels, the block's inputs are transformed once and meet
 * every strip of filters. The sums stay at the points until the last step. */
#include "driver/conv/block.h"

/* The tiles along one axis of a block. */
typedef struct {
  const kp_axis *axis;
  size_t count, points, outputs;
  size_t spacing; /* between a tile's outputs */
} tile_axis;

typedef struct {
  const kp_conv_block *block;
  const kp_winograd_kernels *kernels;
  tile_axis rows, columns;
  size_t tiles, sum_point_step;
} tile_grid;

static tile_axis tiles_along(kp_scheme scheme, const kp_axis *axis) {
  return (tile_axis){axis, kp_tiles_along(scheme, axis->dilation, axis->output),
                     kp_scheme_points(scheme), kp_scheme_outputs(scheme),
                     scheme == KP_ONE_TAP ? 1 : axis->dilation};
}

static size_t first_output(const tile_axis *tiles, size_t index) {
  if (tiles->spacing == 1) return index * tiles->outputs;
  return (index / tiles->spacing * tiles->spacing * tiles->outputs) + (index % tiles->spacing);
}

static uint32_t bits_of(kp_range range) { return (1U << range.end) - (1U << range.begin); }

static kp_range outputs_inside(const tile_axis *tiles, size_t first) {
  return kp_steps_inside((ptrdiff_t)first, tiles->spacing, tiles->outputs, tiles->axis->output);
}

static void list_tiles(const tile_grid *grid, const kp_view *x, kp_tile_pixels *tiles) {
  const tile_axis *rows = &grid->rows, *columns = &grid->columns;
  for (size_t image = 0; image < x->images; image++) {
    for (size_t i = 0; i < rows->count; i++) {
      const ptrdiff_t top = kp_window_start(&x->rows, first_output(rows, i));
      const ptrdiff_t start = (ptrdiff_t)(image * x->steps.image) + (top * (ptrdiff_t)x->steps.row);
      const kp_range down = kp_steps_inside(top, rows->spacing, rows->points, x->rows.input);
      for (size_t j = 0; j < columns->count; j++) {
        const ptrdiff_t left = kp_window_start(&x->columns, first_output(columns, j));
        const kp_range across =
            kp_steps_inside(left, columns->spacing, columns->points, x->columns.input);
        *tiles++ = (kp_tile_pixels){start + (left * (ptrdiff_t)x->steps.column), bits_of(down),
                                    bits_of(across)};
      }
    }
  }
}

static void read_tiles(const tile_grid *grid, kp_range channels) {
  const kp_conv_block *block = grid->block;
  const bool staged = block->conv->reads_channels_first;
  kp_view x = kp_view_channels(block->x, channels);
  if (staged) x = kp_stage(&x, false, block->scratch.patch);
  if (staged || channels.begin == 0) list_tiles(grid, &x, block->scratch.tiles);
  grid->kernels->read_tiles(&(kp_winograd_inputs){
      grid->tiles, x.channels, block->scratch.tiles, x.x, grid->rows.spacing * x.steps.row,
      grid->columns.spacing * x.steps.column, block->scratch.inputs,
      kp_point_step(grid->tiles, KP_WINOGRAD_DEPTH)});
}

static float *sums_of(const tile_grid *grid, size_t filter) {
  const kp_conv_block *block = grid->block;
  const size_t strip = kp_div(filter - block->filters.begin, block->kernels->winograd_strip);
  return block->scratch.sums +
         (strip * grid->rows.points * grid->columns.points * grid->sum_point_step);
}

static kp_axis one_tile(const tile_axis *tiles, size_t first) {
  kp_axis axis = *tiles->axis;
  axis.first = kp_window_start(&axis, first);
  axis.output = outputs_inside(tiles, first).end;
  axis.stride *= tiles->spacing;
  return axis;
}

typedef struct {
  size_t image, row, column;
} pixel;

/* The transforms spread a NaN or an infinity over the whole tile, and may overflow where the true
 * sums do not. So a tile that is not finite is computed again, in the direct form. */
static void redo_tile(const tile_grid *grid, pixel first, kp_range filters,
                      const kp_winograd_outputs *written) {
  kp_conv_block tile = *grid->block;
  tile.x.x += first.image * tile.x.steps.image;
  tile.x.images = 1;
  tile.x.rows = one_tile(&grid->rows, first.row);
  tile.x.columns = one_tile(&grid->columns, first.column);
  tile.filters = filters;
  tile.output = kp_output_at(written->output, (size_t)written->pixels.corner, 0);
  tile.y_steps.row = written->row_step;
  tile.y_steps.column = written->column_step;
  kp_run_direct(&tile);
}

static void write_tiles(const tile_grid *grid, kp_range filters) {
  const kp_conv_block *block = grid->block;
  const kp_steps y = block->y_steps;
  kp_winograd_outputs tile = {
      .filters = kp_length(filters),
      .sums = sums_of(grid, filters.begin),
      .point_step = grid->sum_point_step,
      .output = kp_output_at(block->output, 0, filters.begin - block->filters.begin),
      .row_step = grid->rows.spacing * y.row,
      .column_step = grid->columns.spacing * y.column};
  for (size_t image = 0; image < block->x.images; image++) {
    for (size_t i = 0; i < grid->rows.count; i++) {
      const size_t row = first_output(&grid->rows, i);
      tile.pixels.rows = bits_of(outputs_inside(&grid->rows, row));
      for (size_t j = 0; j < grid->columns.count; j++) {
        const size_t column = first_output(&grid->columns, j);
        tile.pixels.columns = bits_of(outputs_inside(&grid->columns, column));
        tile.pixels.corner = (ptrdiff_t)((image * y.image) + (row * y.row) + (column * y.column));
        if (!grid->kernels->write_tile(&tile)) {
          redo_tile(grid, (pixel){image, row, column}, filters, &tile);
        }
        tile.sums += block->kernels->winograd_strip;
      }
    }
  }
}

/* A block of several images has all the rows of each, so they are one run of rows. */
static kp_pixel_walk walk_over(const float *corner, kp_steps steps, size_t rows, size_t columns) {
  return (kp_pixel_walk){.row = (uintptr_t)corner,
                         .row_step = steps.row * sizeof(float),
                         .column_step = steps.column * sizeof(float),
                         .columns = columns,
                         .left = rows * columns};
}

static kp_range inputs_spanned(const kp_axis *axis) {
  const size_t span = ((axis->output - 1) * axis->stride) + kp_extent(axis);
  const kp_range inside = kp_steps_inside(axis->first, 1, span, axis->input);
  const size_t begin = kp_length(inside) ? (size_t)axis->first + inside.begin : 0;
  return (kp_range){begin, begin + kp_length(inside)};
}

/* The inputs of the step after the one that ends at `channel`. */
static kp_pixel_walk next_inputs(const kp_conv_block *block, size_t channel) {
  const bool is_last = channel == block->x.channels;
  const kp_view *x = is_last ? &block->next_x : &block->x;
  if (!x->images || x->steps.channel != 1) return (kp_pixel_walk){0};
  const kp_range rows = inputs_spanned(&x->rows), columns = inputs_spanned(&x->columns);
  const float *corner = x->x + (rows.begin * x->steps.row) + (columns.begin * x->steps.column);
  return walk_over(corner + (is_last ? 0 : channel), x->steps, x->images * kp_length(rows),
                   kp_length(columns));
}

static kp_pixel_walk outputs_at(const kp_conv_block *block, const float *corner, size_t filter) {
  if (!corner) return (kp_pixel_walk){0};
  return walk_over(corner + (filter - block->filters.begin), block->y_steps,
                   block->x.images * block->x.rows.output, block->x.columns.output);
}

void kp_run_winograd(const kp_conv_block *block) {
  const kp_conv_form form = block->tiling->form;
  const size_t strip = block->kernels->winograd_strip;
  tile_grid grid = {.block = block,
                    .kernels = &block->kernels->winograd[form],
                    .rows = tiles_along(kp_row_scheme(form), &block->x.rows),
                    .columns = tiles_along(kp_column_scheme(form), &block->x.columns)};
  grid.tiles = block->x.images * grid.rows.count * grid.columns.count;
  grid.sum_point_step = kp_point_step(grid.tiles, strip);
  kp_pixel_walk walks[KP_WALKS] = {0};
  kp_winograd_step step = {.tiles = grid.tiles,
                           .inputs = block->scratch.inputs,
                           .input_point_step = kp_point_step(grid.tiles, KP_WINOGRAD_DEPTH),
                           .sum_point_step = grid.sum_point_step,
                           .walks = walks};
  for (size_t channel = 0; channel < block->x.channels; channel += KP_WINOGRAD_DEPTH) {
    const kp_range channels = kp_step_from(channel, KP_WINOGRAD_DEPTH, block->x.channels);
    const bool is_last = channels.end == block->x.channels;
    read_tiles(&grid, channels);
    step.channels = kp_length(channels);
    step.starts = channel == 0;
    walks[0] = next_inputs(block, channels.end);
    const size_t share = kp_ceil_div(walks[0].left, kp_ceil_div(kp_length(block->filters), strip));
    for (size_t filter = block->filters.begin; filter < block->filters.end; filter += strip) {
      const kp_range filters = kp_step_from(filter, strip, block->filters.end);
      step.filters = kp_length(filters);
      step.strip = kp_block_strip(block, filters, channels);
      step.next_strip = kp_next_strip(block, filters, channels);
      step.sums = sums_of(&grid, filter);
      walks[0].left = share;
      if (is_last) {
        walks[1] = outputs_at(block, block->output.y, filter);
        walks[2] = outputs_at(block, block->output.addend, filter);
      }
      grid.kernels->multiply(&step);
      if (is_last) write_tiles(&grid, filters);
    }
  }
}
