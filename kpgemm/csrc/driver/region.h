/* One task's share of a product: the loops over cache blocks and tiles. */
#ifndef KPGEMM_DRIVER_REGION_H
#define KPGEMM_DRIVER_REGION_H

#include "driver/blocking.h"
#include "driver/product.h"

/* `columns` begins on a multiple of the strip, and ends on one or at n. False if out of memory. */
bool kp_run_region(const kp_problem *problem, const kp_blocking *blocking, kp_range tiles,
                   kp_range columns);

#endif
