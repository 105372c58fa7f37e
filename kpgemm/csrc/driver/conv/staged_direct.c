/* The direct form on integers. Each pixel of the block's patch is quantized once, with a scale of
 * its own. Each tap is then a product of the pixels that it reads, which is added to y. */
#include <string.h>

#include "driver/conv/stored.h"

/* A pixel in the padding has the scale 0, so its values do not matter. */
static void stage_row(const kp_conv_block *block, const kp_axis_runs *columns, size_t image,
                      size_t row, size_t place, kp_staged_work *work) {
  const kp_staged_scratch *own = &block->scratch.staged;
  memset(own->scales + place, 0, columns->staged.input * sizeof *own->scales);
  if (row >= block->rows.input) return;
  for (size_t run = 0; run < columns->runs; run++, place += columns->length) {
    const ptrdiff_t start = kp_run_start(&block->columns, run);
    const kp_range inside =
        kp_steps_inside(start, columns->step, columns->length, block->columns.input);
    if (kp_length(inside) == 0) continue;
    const kp_picked along = {(size_t)start + (inside.begin * columns->step), columns->step,
                             kp_length(inside)};
    const kp_picked_pixels picked = kp_pick_pixels(block, image, (kp_picked){row, 1, 1}, along);
    work->x = (kp_staged_rows){.count = along.count,
                               .at = own->rows + place + inside.begin,
                               .scales = own->scales + place + inside.begin,
                               .x_stride = picked.column_step,
                               .depth = block->channels,
                               .pixels = &picked.x};
    kp_staged_kernels_of(block->tiling)->stage(work);
  }
}

/* Gives the block's windows over the staged pixels. Its steps count those. */
static kp_view stage_patch(const kp_conv_block *block, kp_staged_work *work) {
  const kp_axis_runs rows = kp_runs_of(&block->rows), columns = kp_runs_of(&block->columns);
  size_t place = 0;
  for (size_t image = 0; image < kp_length(block->images); image++) {
    for (size_t run = 0; run < rows.runs; run++) {
      for (size_t i = 0; i < rows.length; i++, place += columns.staged.input) {
        const size_t row = (size_t)kp_run_start(&block->rows, run) + (i * rows.step);
        stage_row(block, &columns, image, row, place, work);
      }
    }
  }
  return (kp_view){.steps = kp_dense_steps(rows.staged.input, columns.staged.input, 1, false),
                   .images = kp_length(block->images),
                   .rows = rows.staged,
                   .columns = columns.staged};
}

/* Sums the taps for pixels whose outputs lie evenly apart. */
static void sum_taps(const kp_conv_block *block, const kp_view *patch, kp_range pixels,
                     kp_output output, kp_staged_work work) {
  const kp_staged_scratch *own = &block->scratch.staged;
  const kp_pixel_offsets *offsets = block->scratch.offsets + pixels.begin;
  const size_t count = kp_length(pixels), taps = kp_conv_taps(block->conv);
  const bool are_neighbours = offsets[count - 1].x - offsets[0].x == count - 1;
  work.x = (kp_staged_rows){.count = count, .at = own->picked_rows, .scales = own->picked_scales};
  output = kp_output_at(output, offsets[0].y, 0);
  for (size_t row = 0, tap = 0; row < patch->rows.size; row++) {
    for (size_t column = 0; column < patch->columns.size; column++, tap++) {
      const size_t shift =
          (row * patch->rows.dilation * patch->steps.row) + (column * patch->columns.dilation);
      if (are_neighbours) {
        work.x.at = own->rows + offsets[0].x + shift;
        work.x.scales = own->scales + offsets[0].x + shift;
      }
      for (size_t i = 0; !are_neighbours && i < count; i++) {
        own->picked_rows[i] = own->rows[offsets[i].x + shift];
        own->picked_scales[i] = own->scales[offsets[i].x + shift];
      }
      work.output = kp_output_of_pass(output, tap == 0, tap + 1 == taps);
      work.outputs_are_far = tap == 0 && work.w.streams;
      kp_staged_kernels_of(block->tiling)->accumulate(&work);
      kp_next_term(&work.w);
    }
  }
}

/* As many pixels as keep their sums in L1 from tap to tap. A deep layer's tap takes so long that
 * this does not matter, and more pixels leave more time to fetch the next tap's weights. */
static size_t pixels_at_once(const kp_conv_block *block, const kp_panels *w) {
  const size_t l1 = kp_this_machine()->l1, tap_bytes = KP_STORED_STRIP * w->column_bytes;
  const size_t fitting = kp_div(l1 / 2, (KP_STORED_STRIP * sizeof(float)) + w->column_bytes);
  return kp_whole_steps(tap_bytes > l1 / 4 ? 4 * fitting + 128 : fitting,
                        kp_staged_kernels_of(block->tiling)->tile_rows);
}

kp_status kp_run_staged_direct(kp_conv_block *block) {
  kp_staged_work work = kp_start_staged(block);
  const kp_view patch = stage_patch(block, &work);
  const size_t pixels = kp_list_pixels(&patch, block->y_steps, block->scratch.offsets);
  kp_soon soon;
  work.soon = kp_expect_blocks(block, block->next, pixels * kp_conv_taps(block->conv), &soon);
  const size_t joined = kp_joined_pixels(block);
  const size_t tile_rows = kp_staged_kernels_of(block->tiling)->tile_rows;
  for (size_t filter = block->filters.begin; filter < block->filters.end;
       filter += KP_STORED_STRIP) {
    const size_t offset = filter - block->filters.begin;
    work.w = kp_first_term(block, kp_step_from(filter, KP_STORED_STRIP, block->filters.end));
    const size_t at_once = pixels_at_once(block, &work.w);
    for (kp_range some = {0, 0}; some.end < pixels; work.w.streams = false) {
      const size_t left = joined - (some.end % joined);
      some = (kp_range){some.end, some.end + kp_min(kp_next_block(left, at_once, tile_rows), left)};
      sum_taps(block, &patch, some, kp_output_at(block->output, offset, offset), work);
    }
  }
  kp_activate_block(block);
  return KP_OK;
}
