#include "driver/blocking.h"

#include "kernels/basic/basic.h"

/* Rows in a block of x: enough to hide the next weights' arrival, and few enough for y's lines. */
enum { FAIR_ROWS = 60, MOST_BLOCK_ROWS = 256 };

enum { MOST_SHORT_TILE_ROWS = 4, LEAST_JOINING_ROWS = 4 };

static void plan_lone_prefetch(const kp_machine *machine, size_t weight_bytes,
                               size_t reuse_distance, kp_blocking *plan) {
  const struct kp_lone_prefetch *rule = plan->tile_rows > MOST_SHORT_TILE_ROWS
                                            ? &machine->tuning.tall_tile
                                            : &machine->tuning.short_tile;
  plan->lone_ahead = weight_bytes > machine->l3 / 8 ? rule->large_ahead : rule->ahead;
  plan->lone_level = rule->into_l1 ? KP_INTO_L1 : KP_INTO_L2;
  const bool is_in_l3 = reuse_distance <= machine->l3 / 8;
  if (plan->tile_rows < rule->least_rows || (is_in_l3 && rule->only_from_memory) ||
      weight_bytes <= rule->least_halves_of_l2 * (machine->l2 / 2)) {
    plan->lone_level = KP_NO_PREFETCH;
  }
}

/* A panel narrower than a vector takes a pass over x, and ends with a sum across lanes for each
 * row. On enough rows it is quicker to copy all such panels into one that is padded with zeros. */
static size_t columns_to_join(const kp_format *format, size_t m) {
  if (m < LEAST_JOINING_ROWS || !format->k) return 0;
  const size_t lanes = kp_basic()->lanes;
  const size_t columns = format->n & (kp_min(lanes, kp_full_panel(format->layout)) - 1);
  if (!(columns & (columns - 1))) return 0; /* there is one panel at most */
  /* In cycles, as measured on Ice Lake. */
  const float k = (float)format->k, panels = (float)__builtin_popcountl(columns);
  const float row_apart = (panels * (15 + (0.1F * k))) + (0.9F * k * (float)columns / (float)lanes);
  const float row_joined = 8 + (1.05F * k), joining = k * (3 + (1.5F * panels));
  return (float)m * (row_apart - row_joined) > joining ? columns : 0;
}

void kp_plan_blocks(const kp_machine *machine, const kp_format *format, size_t m,
                    size_t reuse_distance, kp_blocking *plan) {
  const size_t width = kp_full_panel(format->layout), element = kp_element_bytes(format->precision);
  const size_t held = plan->own->widened ? sizeof(float) : element; /* a weight's bytes in cache */
  plan->m = m;
  plan->weight_bytes = element;
  plan->outputs_are_far = m * format->n * sizeof(float) > machine->l2 / 8;

  plan->joined = columns_to_join(format, m);

  size_t first_width = kp_panel_width(format->layout, kp_max(format->n, 1));
  if (plan->joined == format->n) first_width = kp_basic()->lanes;
  /* Two panels cannot fill a wide tile, so they take the tallest, which a single row is offered. */
  const bool is_narrow = format->n < 3 * width;
  plan->rows = kp_split_rows(plan->own->shape(first_width, is_narrow ? 1 : m), m);
  size_t left_over = m - kp_min(m, kp_split_start(plan->rows, plan->rows.tiles));
  plan->tiles = plan->rows.tiles + (left_over > 0);
  plan->tile_rows = kp_split_start(plan->rows, 1);

  /* Shorter tiles are wider, and where tiles differ, their widths are powers of two. */
  plan->strip = plan->own->shape(width, plan->rows.steps * plan->rows.step).columns;
  plan->columns = format->n & ~(width - 1);
  if (left_over) {
    plan->strip = kp_max(plan->strip, plan->plain->shape(width, left_over).columns);
  }

  /* Half strips are a little slower, but let threads share narrow weights evenly. */
  const bool is_in_order = width == 16 && !plan->own->stage && plan->rows.steps >= KP_IN_ORDER_ROWS;
  plan->cut = is_in_order ? kp_min(plan->strip, 2 * width) : plan->strip;
  plan->joins_tiles =
      is_in_order && plan->tiles > 1 && 2 * plan->tile_rows <= plan->own->shape(width, 1).max_rows;

  /* L2 holds a block of x, the strip of weights in use, and the strip being prefetched. Deep
   * blocks save passes over y and tall ones save passes over w, so rows get a fair share. */
  const size_t x_floats = machine->l2 / 2 / sizeof(float);
  size_t depth = kp_div(x_floats, kp_min(m, FAIR_ROWS));
  const size_t strip_bytes = kp_min(plan->strip, kp_max(format->n, 1)) * held;
  if (plan->tiles > 1) depth = kp_min(depth, kp_div(machine->l2 / 8, strip_bytes));
  plan->depth = kp_whole_steps(depth, KP_DEPTH_STEP);
  plan_lone_prefetch(machine, format->k * format->n * element, reuse_distance, plan);
  plan->block_tiles = 1;
  plan->chunk = plan->strip;
  if (plan->tiles == 1) return; /* it reads each weight once, and divisions are dear */
  depth = kp_max(kp_min(plan->depth, format->k), 1);
  const size_t block_rows = kp_min(kp_div(x_floats, depth), MOST_BLOCK_ROWS);
  plan->block_tiles = kp_max(kp_div(block_rows, plan->tile_rows), 1);
  plan->chunk = kp_whole_steps(kp_div(machine->l1 / 2, depth * held), plan->strip);
}
