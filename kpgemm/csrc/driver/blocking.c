#include "driver/blocking.h"

/* Rows in a block of x: enough to hide the next weights' arrival, and few enough for y's lines. */
enum { FAIR_ROWS = 60, MOST_BLOCK_ROWS = 256 };

enum { MOST_SHORT_TILE_ROWS = 4 };

static void plan_lone_prefetch(const kp_machine *machine, size_t weight_bytes, kp_blocking *plan) {
  const struct kp_lone_prefetch *rule = plan->tile_rows > MOST_SHORT_TILE_ROWS
                                            ? &machine->tuning.tall_tile
                                            : &machine->tuning.short_tile;
  plan->lone_ahead = weight_bytes > machine->l3 / 8 ? rule->large_ahead : rule->ahead;
  plan->lone_level = rule->into_l1 ? KP_INTO_L1 : KP_INTO_L2;
  if (plan->tile_rows < rule->least_rows ||
      weight_bytes <= rule->least_halves_of_l2 * (machine->l2 / 2)) {
    plan->lone_level = KP_NO_PREFETCH;
  }
}

void kp_plan_blocks(const kp_machine *machine, const kp_format *format, size_t m,
                    kp_blocking *plan) {
  const size_t width = kp_full_panel(format->layout), element = kp_element_bytes(format->precision);
  const size_t held = plan->own->widened ? sizeof(float) : element; /* a weight's bytes in cache */
  plan->m = m;
  plan->weight_bytes = element;
  plan->outputs_are_far = m * format->n * sizeof(float) > machine->l2 / 8;

  size_t first_width = kp_panel_width(format->layout, kp_max(format->n, 1));
  plan->rows = kp_split_rows(plan->own->shape(first_width, m), m);
  size_t left_over = m - kp_min(m, kp_split_start(plan->rows, plan->rows.tiles));
  plan->tiles = plan->rows.tiles + (left_over > 0);
  plan->tile_rows = kp_split_start(plan->rows, 1);

  /* Shorter tiles are wider, and where tiles differ, their widths are powers of two. */
  plan->strip = plan->own->shape(width, plan->rows.steps * plan->rows.step).columns;
  plan->columns = format->n & ~(width - 1);
  if (left_over) {
    plan->strip = kp_max(plan->strip, plan->plain->shape(width, left_over).columns);
  }

  /* L2 holds a block of x, the strip of weights in use, and the strip being prefetched. Deep
   * blocks save passes over y and tall ones save passes over w, so rows get a fair share. */
  const size_t x_floats = machine->l2 / 2 / sizeof(float);
  size_t depth = kp_div(x_floats, kp_min(m, FAIR_ROWS));
  const size_t strip_bytes = kp_min(plan->strip, kp_max(format->n, 1)) * held;
  if (plan->tiles > 1) depth = kp_min(depth, kp_div(machine->l2 / 8, strip_bytes));
  plan->depth = kp_whole_steps(depth, KP_DEPTH_STEP);
  plan_lone_prefetch(machine, format->k * format->n * element, plan);
  plan->block_tiles = 1;
  plan->chunk = plan->strip;
  if (plan->tiles == 1) return; /* it reads each weight once, and divisions are dear */
  depth = kp_max(kp_min(plan->depth, format->k), 1);
  const size_t block_rows = kp_min(kp_div(x_floats, depth), MOST_BLOCK_ROWS);
  plan->block_tiles = kp_max(kp_div(block_rows, plan->tile_rows), 1);
  plan->chunk = kp_whole_steps(kp_div(machine->l1 / 2, depth * held), plan->strip);
}
