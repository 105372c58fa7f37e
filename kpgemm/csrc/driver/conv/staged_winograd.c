/* Winograd's forms on integers. The block's tiles are transformed and quantized once. For each
 * strip of filters, each point is then a product of those tiles with weights that were transformed
 * at export. */
#include "driver/conv/grid.h"
#include "driver/conv/stored.h"

static kp_picked picked_inputs(ptrdiff_t start, const kp_tile_axis *tiles, kp_range inside) {
  return (kp_picked){(size_t)start + (inside.begin * tiles->spacing), tiles->spacing,
                     kp_length(inside)};
}

/* Stages one row of tiles, which starts at tile `place`. With a dilation, tiles interleave, and
 * each `phase` of them is a line of its own. */
static void stage_line(const kp_tile_grid *grid, const kp_staged_work *work, size_t image,
                       ptrdiff_t top, size_t phase, size_t place) {
  const kp_conv_block *block = grid->block;
  const kp_staged_scratch *own = &block->scratch.staged;
  const kp_conv_form form = block->tiling->form;
  const size_t spacing = grid->columns.spacing;
  const size_t tiles = kp_ceil_div(grid->columns.count - phase, spacing);
  const size_t width =
      ((tiles - 1) * kp_scheme_advance(kp_column_scheme(form))) + grid->columns.points;
  const ptrdiff_t left = kp_window_start(&block->columns, phase);
  kp_tile_line line = {
      .form = form,
      .tiles = tiles,
      .columns = kp_steps_inside(left, spacing, width, block->columns.input),
      .x = {.depth = block->channels},
      .rows = kp_steps_inside(top, grid->rows.spacing, grid->rows.points, block->rows.input),
      .padded_depth = work->w.depth,
      .factors = work->factors,
      .at = own->rows + place + phase,
      .scales = own->scales + place + phase,
      .point_step = own->point_rows,
      .tile_step = spacing,
      .scratch = work->scratch};
  if (kp_length(line.rows) && kp_length(line.columns)) {
    const kp_picked_pixels picked =
        kp_pick_pixels(block, image, picked_inputs(top, &grid->rows, line.rows),
                       picked_inputs(left, &grid->columns, line.columns));
    line.x = picked.x;
    line.row_step = picked.row_step;
    line.column_step = picked.column_step;
  }
  kp_staged_kernels_of(block->tiling)->stage_tiles(&line);
}

static void stage_tiles(const kp_tile_grid *grid, const kp_staged_work *work) {
  const kp_conv_block *block = grid->block;
  size_t place = 0;
  for (size_t image = 0; image < kp_length(block->images); image++) {
    for (size_t row = 0; row < grid->rows.count; row++, place += grid->columns.count) {
      const ptrdiff_t top = kp_window_start(&block->rows, kp_first_output(&grid->rows, row));
      for (size_t phase = 0; phase < kp_min(grid->columns.spacing, grid->columns.count); phase++) {
        stage_line(grid, work, image, top, phase, place);
      }
    }
  }
}

kp_status kp_run_staged_winograd(kp_conv_block *block) {
  const kp_staged_scratch *own = &block->scratch.staged;
  const kp_tile_grid grid = kp_grid_over(block);
  kp_staged_work work = kp_start_staged(block);
  stage_tiles(&grid, &work);
  kp_soon soon;
  const size_t points = grid.rows.points * grid.columns.points;
  work.soon = kp_expect_blocks(block, block, grid.tiles * points, &soon);
  for (size_t filter = block->filters.begin; filter < block->filters.end;
       filter += KP_STORED_STRIP) {
    const kp_range filters = kp_step_from(filter, KP_STORED_STRIP, block->filters.end);
    const size_t width = kp_round_up(kp_length(filters), KP_INTEGER_PANEL);
    const kp_strip_sums sums = {block->scratch.sums, width, kp_point_step(grid.tiles, width)};
    work.w = kp_first_term(block, filters);
    work.w.columns = width;
    for (size_t point = 0; point < points; point++) {
      const size_t place = point * own->point_rows;
      work.x = (kp_staged_rows){
          .count = grid.tiles, .at = own->rows + place, .scales = own->scales + place};
      work.output = (kp_output){.y = sums.data + (point * sums.point_step), .stride = width};
      kp_staged_kernels_of(block->tiling)->accumulate(&work);
      kp_next_term(&work.w);
    }
    kp_write_tiles(&grid, filters, sums);
  }
  kp_activate_block(block);
  return KP_OK;
}
