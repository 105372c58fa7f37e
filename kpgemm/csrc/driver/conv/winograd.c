/* Winograd's forms. For each step of channels, the block's inputs are transformed once and meet
 * every strip of filters. The sums stay at the points until the last step. */
#include "driver/conv/grid.h"

static kp_tile_axis tiles_along(kp_scheme scheme, const kp_axis *axis) {
  return (kp_tile_axis){axis, kp_tiles_along(scheme, axis->dilation, axis->output),
                        kp_scheme_points(scheme), kp_scheme_outputs(scheme),
                        scheme == KP_ONE_TAP ? 1 : axis->dilation};
}

kp_tile_grid kp_grid_over(const kp_conv_block *block) {
  const kp_conv_form form = block->tiling->form;
  const kp_tile_axis rows = tiles_along(kp_row_scheme(form), &block->rows);
  const kp_tile_axis columns = tiles_along(kp_column_scheme(form), &block->columns);
  return (kp_tile_grid){block, &block->kernels->winograd[form], rows, columns,
                        kp_length(block->images) * rows.count * columns.count};
}

static uint32_t bits_of(kp_range range) { return (1U << range.end) - (1U << range.begin); }

static kp_range outputs_inside(const kp_tile_axis *tiles, size_t first) {
  return kp_steps_inside((ptrdiff_t)first, tiles->spacing, tiles->outputs, tiles->axis->output);
}

static void list_tiles(const kp_tile_grid *grid, const kp_view *x, kp_tile_pixels *tiles) {
  const kp_tile_axis *rows = &grid->rows, *columns = &grid->columns;
  for (size_t image = 0; image < x->images; image++) {
    for (size_t i = 0; i < rows->count; i++) {
      const ptrdiff_t top = kp_window_start(&x->rows, kp_first_output(rows, i));
      const ptrdiff_t start = (ptrdiff_t)(image * x->steps.image) + (top * (ptrdiff_t)x->steps.row);
      const kp_range down = kp_steps_inside(top, rows->spacing, rows->points, x->rows.input);
      for (size_t j = 0; j < columns->count; j++) {
        const ptrdiff_t left = kp_window_start(&x->columns, kp_first_output(columns, j));
        const kp_range across =
            kp_steps_inside(left, columns->spacing, columns->points, x->columns.input);
        *tiles++ = (kp_tile_pixels){start + (left * (ptrdiff_t)x->steps.column), bits_of(down),
                                    bits_of(across)};
      }
    }
  }
}

/* `listed` has the steps of the view that the block's list of tiles is for. */
static void read_tiles(const kp_tile_grid *grid, kp_range channels, kp_steps *listed) {
  const kp_conv_block *block = grid->block;
  kp_view x = kp_block_inputs(block, channels);
  if (block->conv->reads_channels_first) x = kp_stage(&x, false, block->scratch.patch);
  if (x.steps.column != listed->column) list_tiles(grid, &x, block->scratch.tiles);
  *listed = x.steps;
  grid->kernels->read_tiles(&(kp_winograd_inputs){
      grid->tiles, x.channels, block->scratch.tiles, x.x, grid->rows.spacing * x.steps.row,
      grid->columns.spacing * x.steps.column, block->scratch.inputs,
      kp_point_step(grid->tiles, KP_WINOGRAD_DEPTH)});
}

/* Only a block's last strip can be narrow. */
static kp_strip_sums sums_of(const kp_tile_grid *grid, kp_range filters) {
  const kp_conv_block *block = grid->block;
  const size_t strip = block->kernels->winograd_strip;
  const size_t points = kp_div(filters.begin - block->filters.begin, strip) * grid->rows.points *
                        grid->columns.points;
  const size_t width = kp_round_up(kp_length(filters), KP_FILTER_PANEL);
  return (kp_strip_sums){block->scratch.sums + (points * kp_point_step(grid->tiles, strip)), width,
                         kp_point_step(grid->tiles, width)};
}

static kp_axis one_tile(const kp_tile_axis *tiles, size_t first) {
  kp_axis axis = *tiles->axis;
  axis.first = kp_window_start(&axis, first);
  axis.output = outputs_inside(tiles, first).end;
  axis.stride *= tiles->spacing;
  return axis;
}

typedef struct {
  size_t image, row, column;
} pixel;

/* The transforms spread a NaN, an infinity or a huge pixel's rounding error over the whole tile.
 * Such a tile is computed again in the direct form, where an output reads only its own window. */
static void redo_tile(const kp_tile_grid *grid, pixel first, kp_range filters,
                      const kp_winograd_outputs *written) {
  kp_conv_block tile = *grid->block;
  tile.images.begin += first.image;
  tile.images.end = tile.images.begin + 1;
  tile.rows = one_tile(&grid->rows, first.row);
  tile.columns = one_tile(&grid->columns, first.column);
  tile.filters = filters;
  tile.next = NULL;
  tile.output = kp_output_at(written->output, (size_t)written->pixels.corner, 0);
  tile.y_steps.row = written->output.stride;
  tile.y_steps.column = written->column_step;
  kp_sum_directly(&tile);
}

void kp_write_tiles(const kp_tile_grid *grid, kp_range filters, kp_strip_sums sums) {
  const kp_conv_block *block = grid->block;
  const kp_steps y = block->y_steps;
  const size_t first = filters.begin - block->filters.begin;
  kp_winograd_outputs tile = {.filters = kp_length(filters),
                              .sums = sums.data,
                              .point_step = sums.point_step,
                              .output = kp_output_at(block->output, first, first),
                              .column_step = grid->columns.spacing * y.column};
  tile.output.stride = grid->rows.spacing * y.row;
  for (size_t image = 0; image < kp_length(block->images); image++) {
    for (size_t i = 0; i < grid->rows.count; i++) {
      const size_t row = kp_first_output(&grid->rows, i);
      tile.pixels.rows = bits_of(outputs_inside(&grid->rows, row));
      for (size_t j = 0; j < grid->columns.count; j++) {
        const size_t column = kp_first_output(&grid->columns, j);
        tile.pixels.columns = bits_of(outputs_inside(&grid->columns, column));
        tile.pixels.corner = (ptrdiff_t)((image * y.image) + (row * y.row) + (column * y.column));
        if (block->conv->has_stored_form) { /* it has no taps to compute the tile again from */
          grid->kernels->write_unchecked(&tile);
        } else if (!grid->kernels->write_tile(&tile)) {
          redo_tile(grid, (pixel){image, row, column}, filters, &tile);
        }
        tile.sums += sums.width;
      }
    }
  }
}

/* The step's own, unless both its and the next step's lie in place. */
static const float *next_weights(const kp_conv_step *step, const float *own) {
  const kp_conv *conv = step->block->conv;
  const kp_conv_step next = kp_next_step(*step);
  const bool in_place =
      next.block && kp_reads_in_place(conv, step->filters) && kp_reads_in_place(conv, next.filters);
  return in_place ? kp_step_weights(&next).data : own;
}

kp_status kp_run_winograd(kp_conv_block *block) {
  const kp_tile_grid grid = kp_grid_over(block);
  kp_steps listed = {0};
  kp_winograd_step work = {.tiles = grid.tiles,
                           .inputs = block->scratch.inputs,
                           .input_point_step = kp_point_step(grid.tiles, KP_WINOGRAD_DEPTH)};
  for (kp_conv_step step = kp_first_step(block, 0); step.block == block;
       step = kp_next_step(step)) {
    if (step.filters.begin == block->filters.begin) read_tiles(&grid, step.channels, &listed);
    work.channels = kp_length(step.channels);
    work.filters = kp_length(step.filters);
    work.starts = step.channels.begin == 0;
    work.strip = kp_step_weights(&step);
    work.next_weights = next_weights(&step, work.strip.data);
    work.soon = kp_list_prefetches(&step);
    const kp_strip_sums sums = sums_of(&grid, step.filters);
    work.sums = sums.data;
    work.sum_point_step = sums.point_step;
    grid.kernels->multiply(&work);
    if (step.channels.end == block->channels) kp_write_tiles(&grid, step.filters, sums);
  }
  kp_activate_block(block);
  return KP_OK;
}
