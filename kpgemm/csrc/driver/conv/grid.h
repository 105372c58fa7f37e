/* Winograd's tiles over a block. */
#ifndef KPGEMM_DRIVER_CONV_GRID_H
#define KPGEMM_DRIVER_CONV_GRID_H

#include "driver/conv/block.h"

/* The tiles along one axis. */
typedef struct {
  const kp_axis *axis;
  size_t count, points, outputs;
  size_t spacing; /* between a tile's outputs */
} kp_tile_axis;

typedef struct {
  const kp_conv_block *block;
  const kp_winograd_kernels *kernels;
  kp_tile_axis rows, columns;
  size_t tiles;
} kp_tile_grid;

kp_tile_grid kp_grid_over(const kp_conv_block *block);

static inline size_t kp_first_output(const kp_tile_axis *tiles, size_t index) {
  if (tiles->spacing == 1) return index * tiles->outputs;
  return (index / tiles->spacing * tiles->spacing * tiles->outputs) + (index % tiles->spacing);
}

/* The sums of a strip of filters, as (point, tile, filter). */
typedef struct {
  float *data;
  size_t width, point_step;
} kp_strip_sums;

/* Transforms the sums into these filters of the block's outputs. */
void kp_write_tiles(const kp_tile_grid *grid, kp_range filters, kp_strip_sums sums);

#endif
