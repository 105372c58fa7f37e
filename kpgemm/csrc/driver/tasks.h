/* Work on the host's threads, and the scratch memory of one task. */
#ifndef KPGEMM_DRIVER_TASKS_H
#define KPGEMM_DRIVER_TASKS_H

#include <stdlib.h>

#include "base/sizes.h"
#include "kpgemm.h"

/* Into how many tasks to cut work of so many vector multiply-adds: at least one. */
size_t kp_task_count(const kp_executor *executor, double work);

/* Runs the tasks, each in the caller's floating-point mode. `executor` may be NULL. */
void kp_run_tasks(const kp_executor *executor, size_t count, kp_task task, void *arg);

/* A matrix of tiles, dealt to tasks as rectangles. */
typedef struct {
  size_t tiles, strips; /* along the rows, and along the columns */
  size_t row_shares, column_shares;
} kp_grid;

/* For up to `tasks` tasks, of which the largest is small. Shares of the rows come first, up to
 * `good_row_shares`, since each then prepares only its own x. */
kp_grid kp_shape_grid(size_t tiles, size_t strips, size_t good_row_shares, size_t tasks);

static inline size_t kp_grid_tasks(kp_grid grid) { return grid.row_shares * grid.column_shares; }

static inline kp_range kp_grid_tiles(kp_grid grid, size_t task) {
  return kp_share_of(grid.tiles, grid.row_shares, (uint32_t)task % (uint32_t)grid.row_shares);
}

static inline kp_range kp_grid_strips(kp_grid grid, size_t task) {
  return kp_share_of(grid.strips, grid.column_shares, kp_div(task, grid.row_shares));
}

/* Lives on the stack, and needs no initializer. */
typedef struct {
  char *allocated;
  _Alignas(KP_CACHE_LINE) char small[16384];
} kp_scratch;

/* Memory that starts on a cache line, or NULL. Call it once, and kp_free_scratch afterwards. */
static inline void *kp_take_scratch(kp_scratch *scratch, size_t bytes) {
  scratch->allocated = NULL;
  if (bytes <= sizeof scratch->small) return scratch->small;
  char *memory = scratch->allocated = malloc(bytes + KP_CACHE_LINE);
  return memory ? memory + (-(uintptr_t)memory % KP_CACHE_LINE) : NULL;
}

static inline void kp_free_scratch(const kp_scratch *scratch) {
  if (scratch->allocated) free(scratch->allocated);
}

#endif
