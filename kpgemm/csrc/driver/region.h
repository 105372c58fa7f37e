/* One task's share of a product: the loops over cache blocks and tiles. */
#ifndef KPGEMM_DRIVER_REGION_H
#define KPGEMM_DRIVER_REGION_H

#include "driver/blocking.h"
#include "driver/product.h"

typedef struct {
  const kp_problem *problem;
  kp_blocking blocking;
} kp_tiled_product;

kp_regions kp_tiled_regions(const kp_tiled_product *product);

#endif
