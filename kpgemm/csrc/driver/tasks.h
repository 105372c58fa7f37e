/* Work on the host's threads, and the scratch memory of one task. */
#ifndef KPGEMM_DRIVER_TASKS_H
#define KPGEMM_DRIVER_TASKS_H

#include "base/sizes.h"
#include "kpgemm.h"

/* Into how many tasks to cut work of so many vector multiply-adds: at least one. */
size_t kp_task_count(const kp_executor *executor, double work);

/* How long such work takes once it is shared out, in the same unit. */
double kp_shared_time(const kp_executor *executor, double work);

/* Does some units of a piece of work. `scratch` is its own, and starts on a cache line. */
typedef kp_status kp_worker(void *arg, kp_range units, void *scratch);

/* Deals the units evenly to at most `tasks` tasks, and lends each `scratch_bytes`. They run in the
 * caller's floating-point mode. `executor` may be NULL. */
kp_status kp_share_out(const kp_executor *executor, size_t tasks, size_t units,
                       size_t scratch_bytes, kp_worker *worker, void *arg);

/* Hands out whole cache lines. Without memory it only counts them, so that one function can both
 * size a piece of scratch and lay it out. */
typedef struct {
  char *memory;
  size_t used;
} kp_arena;

/* NULL for an empty array. */
static inline void *kp_carve(kp_arena *arena, size_t count, size_t size) {
  void *start = arena->memory && count ? arena->memory + arena->used : NULL;
  arena->used += ((count * size) + KP_CACHE_LINE - 1) & ~(size_t)(KP_CACHE_LINE - 1);
  return start;
}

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

#endif
