#include "core/blocking.h"

/* Staging x costs about as much as a few columns, so it needs this many to pay. */
enum { STAGED_COLUMNS = 32, WINOGRAD_COLUMNS = 256, WINOGRAD_DEPTH = 256 };
/* Fewer rows wait on memory, and gain nothing from faster arithmetic. */
enum { TWIN_ROWS = 4, WINOGRAD_ROWS = 16, BF16_DOT_ROWS = 4 };

/* Rows in a block of x: enough to hide the next weights' arrival, and few enough for y's lines. */
enum { FAIR_ROWS = 60, MOST_BLOCK_ROWS = 256 };

/* Multiplying this many rows takes longer than fetching the next weights, even from memory. */
enum { SHARING_ROWS = 48 };

/* Bytes that a lone tile prefetches ahead of itself. */
enum { NEAR_AHEAD = 256, MIDDLE_AHEAD = 1280, FAR_AHEAD = 2560, NEAR_ROWS = 4 };
/* Fewer rows are all loads, and but on Intel the hardware's prefetcher does better alone. */
enum { PREFETCH_ROWS = 3 };

static kp_method plain_method(kp_precision precision) {
  if (kp_element_bytes(precision) == sizeof(float)) return KP_PLAIN_F32;
  return precision == KP_F16_WEIGHTS ? KP_PLAIN_F16 : KP_PLAIN_BF16;
}

static kp_method best_method(const kp_machine *machine, const kp_format *format, size_t m,
                             bool exact) {
  kp_method plain = plain_method(format->precision), wanted = plain;
  if (format->precision == KP_F32_FAST) {
    if (!exact && machine->winograd_pays && m >= WINOGRAD_ROWS && format->k >= WINOGRAD_DEPTH &&
        format->n >= WINOGRAD_COLUMNS) {
      wanted = KP_WINOGRAD;
    }
  } else if (format->n >= STAGED_COLUMNS && format->k > 0) {
    if (format->precision == KP_BF16 && machine->bf16_dot_pays && m >= BF16_DOT_ROWS) {
      wanted = KP_BF16_DOT;
    } else if (format->layout != KP_KN16 && machine->kernels->methods[KP_PAIRS].stage) {
      kp_tile_shape pairs = machine->kernels->shape(KP_PAIRS, 4, m);
      if (m >= TWIN_ROWS)
        wanted = m + pairs.most_padding >= 2 * pairs.row_step ? KP_PAIRS : KP_TWINS;
    }
  }
  return machine->kernels->methods[wanted].stage ? wanted : plain;
}

/* A prefetch into L1 holds one of its few miss slots until the line arrives, so on most cores it
 * must stay near. Taller tiles need more lead than that, and take it in L2. For short ones the lead
 * pays only from memory, where a large weight is likely to be. */
static void plan_lone_prefetch(const kp_machine *machine, size_t weight_bytes, kp_blocking *plan) {
  const bool is_tall = plan->tile_rows > NEAR_ROWS;
  if (machine->prefetch_is_dear) { /* and so kept for weights that cannot stay in L2 */
    const size_t least_bytes = is_tall ? machine->l2 / 2 : 2 * machine->l2;
    plan->lone_ahead = MIDDLE_AHEAD;
    plan->lone_level = weight_bytes > least_bytes ? KP_INTO_L1 : KP_NO_PREFETCH;
    return;
  }
  const bool is_large = weight_bytes > machine->l3 / 8;
  plan->lone_ahead = is_tall || (is_large && machine->deep_l1_queue) ? FAR_AHEAD : NEAR_AHEAD;
  plan->lone_level = is_tall && !machine->deep_l1_queue ? KP_INTO_L2 : KP_INTO_L1;
  if (plan->tile_rows < PREFETCH_ROWS) plan->lone_level = KP_NO_PREFETCH;
}

static size_t round_down(size_t value, size_t step) {
  return kp_max(kp_div(value, step), 1) * step;
}

void kp_plan_blocks(const kp_machine *machine, const kp_format *format, size_t m, bool exact,
                    kp_blocking *plan) {
  const kp_kernels *kernels = machine->kernels;
  const size_t width = kp_full_panel(format->layout), element = kp_element_bytes(format->precision);
  plan->kernels = kernels;
  plan->method = best_method(machine, format, m, exact);
  plan->plain = plain_method(format->precision);
  plan->m = m;

  size_t first_width = kp_panel_width(format->layout, kp_max(format->n, 1));
  plan->rows = kp_split_rows(kernels->shape(plan->method, first_width, 1), m);
  size_t left_over = m - kp_min(m, kp_split_start(plan->rows, plan->rows.tiles));
  plan->tiles = plan->rows.tiles + (left_over > 0);
  plan->tile_rows = kp_split_start(plan->rows, 1);

  /* Shorter tiles are wider, and where tiles differ, their widths are powers of two. */
  plan->strip = kernels->shape(plan->method, width, plan->rows.steps * plan->rows.step).columns;
  plan->columns = format->n & ~((plan->method == KP_PAIRS ? plan->strip : width) - 1);
  if (left_over) {
    plan->strip = kp_max(plan->strip, kernels->shape(plan->plain, width, left_over).columns);
  }

  /* L2 holds a block of x, the strip of weights in use, and the strip being prefetched. Deep
   * blocks save passes over y and tall ones save passes over w, so rows get a fair share. */
  const size_t x_floats = machine->l2 / 2 / sizeof(float);
  size_t depth = kp_div(x_floats, kp_min(m, FAIR_ROWS));
  const size_t strip_bytes = kp_min(plan->strip, kp_max(format->n, 1)) * element;
  if (plan->tiles > 1) depth = kp_min(depth, kp_div(machine->l2 / 8, strip_bytes));
  plan->depth = round_down(depth, KP_DEPTH_STEP);
  plan_lone_prefetch(machine, format->k * format->n * element, plan);
  plan->block_tiles = plan->sharers = 1;
  plan->chunk = plan->strip;
  if (plan->tiles == 1) return; /* it reads each weight once, and divisions are dear */
  depth = kp_max(kp_min(plan->depth, format->k), 1);
  const size_t block_rows = kp_min(kp_div(x_floats, depth), MOST_BLOCK_ROWS);
  plan->block_tiles = kp_max(kp_div(block_rows, plan->tile_rows), 1);
  plan->chunk = round_down(kp_div(machine->l1 / 2, depth * element), plan->strip);
  plan->sharers = kp_ceil_div(SHARING_ROWS, plan->tile_rows);
}

kp_precision kp_blocking_precision(const kp_blocking *blocking) {
  static const kp_precision of_method[KP_METHODS] = {[KP_PLAIN_F16] = KP_F16_WEIGHTS,
                                                     [KP_PLAIN_BF16] = KP_BF16_WEIGHTS,
                                                     [KP_WINOGRAD] = KP_F32_FAST,
                                                     [KP_BF16_DOT] = KP_BF16};
  return of_method[blocking->method];
}
