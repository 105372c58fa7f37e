/* The methods that run on floating-point tiles: when each pays, and which tiles it takes. */
#include "driver/methods.h"
#include "driver/region.h"
#include "driver/reuse.h"

/* Staging x costs about as much as a few columns, so it needs this many to pay. */
enum { STAGED_COLUMNS = 32, WINOGRAD_COLUMNS = 256, WINOGRAD_DEPTH = 256 };
enum { WIDE_PAIRS_COLUMNS = 384, LONE_PAIRS_COLUMNS = 256 };
/* Fewer rows wait on memory, and gain nothing from faster arithmetic. */
enum { TWIN_ROWS = 4, WINOGRAD_ROWS = 16, BF16_DOT_ROWS = 4 };
/* Fewer rows fit one tile, which widens each weight once anyway. Fewer columns get tall tiles. */
enum { WIDENING_ROWS = 13, WIDENING_COLUMNS = 48 };
enum { MOST_WAITING_ROWS = 24, LEAST_NOTED_BYTES = 1 << 16 };

/* A method's own family, and the plain one that takes the rows and panels that it cannot. */
typedef struct {
  kp_family_name own, plain;
} families;

/* NULL if this CPU lacks it. */
static const kp_tile_family *own_family(const kp_method *method, const kp_machine *machine) {
  const kp_family_name name = ((const families *)method->kernels)->own;
  const kp_tile_family *family = KP_BEST(machine, kp_float)->families[name];
  return family && kp_has(machine, family->needs) ? family : NULL;
}

static bool staging_pays(const kp_problem *problem) {
  return problem->format.n >= STAGED_COLUMNS && problem->format.k > 0;
}

static bool twins_suit(const kp_method *self, const kp_machine *machine,
                       const kp_problem *problem) {
  return problem->m >= TWIN_ROWS && problem->format.layout != KP_KN16 && staging_pays(problem) &&
         own_family(self, machine);
}

/* On 16-wide panels. The plain tile stages nothing, so it wins on narrow weights, unless a lone
 * panel is left at their end. A tile of pairs is slow without nearly all of its rows. But if it is
 * the only tile, it reads each weight once, which pays on weights that are unlikely to be in L2. */
static bool pairs_beat_plain(const kp_machine *machine, const kp_problem *problem,
                             kp_tile_shape pairs) {
  const size_t m = problem->m, n = problem->format.n, tiles = kp_ceil_div(m, pairs.max_rows);
  const bool is_far = problem->format.k * n * sizeof(float) > machine->l2 / 4;
  if (tiles == 1 && m >= 2 * pairs.row_step && is_far && n >= LONE_PAIRS_COLUMNS) return true;
  const bool has_full_tiles = m >= tiles * (pairs.max_rows - pairs.most_padding);
  return has_full_tiles && (n >= WIDE_PAIRS_COLUMNS || n / 16 % 4 == 1);
}

static bool pairs_suit(const kp_method *self, const kp_machine *machine,
                       const kp_problem *problem) {
  const kp_tile_family *family = own_family(self, machine);
  if (!family || !staging_pays(problem)) return false;
  const kp_tile_shape pairs = family->shape(4, problem->m);
  if (problem->format.layout == KP_KN16) {
    if (!machine->tuning.wide_pairs_pay || !pairs_beat_plain(machine, problem, pairs)) return false;
    /* A tile that is narrower than the panel reads it twice. Only shared widening pays for that. */
    if (pairs.columns < kp_full_panel(KP_KN16))
      return family->widened && problem->m >= 2 * pairs.max_rows;
  }
  return problem->m + pairs.most_padding >= 2 * pairs.row_step;
}

static bool widening_suits(const kp_method *self, const kp_machine *machine,
                           const kp_problem *problem) {
  return machine->tuning.wide_pairs_pay && problem->m >= WIDENING_ROWS &&
         problem->format.n >= WIDENING_COLUMNS && problem->format.k > 0 &&
         own_family(self, machine);
}

/* Scaling reads whole rows of x, and needs a norm that packing found usable. */
static bool winograd_suits(const kp_method *self, const kp_machine *machine,
                           const kp_problem *problem) {
  const kp_format *format = &problem->format;
  if (!machine->tuning.winograd_pays || problem->m < WINOGRAD_ROWS || format->k < WINOGRAD_DEPTH ||
      format->n < WINOGRAD_COLUMNS || problem->x_depth != 1 || !own_family(self, machine)) {
    return false;
  }
  return kp_has_fair_norm(format, problem->w);
}

static bool bf16_dot_suits(const kp_method *self, const kp_machine *machine,
                           const kp_problem *problem) {
  return machine->tuning.bf16_dot_pays && problem->m >= BF16_DOT_ROWS && staging_pays(problem) &&
         own_family(self, machine);
}

static void plan_blocks(const kp_method *method, const kp_problem *problem, size_t reuse_distance,
                        kp_blocking *plan) {
  const kp_machine *machine = kp_this_machine();
  const kp_float_kernels *kernels = KP_BEST(machine, kp_float);
  const families *names = method->kernels;
  plan->own = kernels->families[names->own];
  plan->plain = kernels->families[names->plain];
  kp_plan_blocks(machine, &problem->format, problem->m, reuse_distance, plan);
}

static kp_status run(const kp_method *method, const kp_problem *problem,
                     const kp_executor *executor) {
  kp_tiled_product product;
  product.problem = problem;
  const kp_format *format = &problem->format;
  const size_t bytes = format->k * format->n * kp_element_bytes(format->precision);
  /* Only few rows wait for their weights, and a small product has no time to spare. */
  const bool is_noted = problem->m <= MOST_WAITING_ROWS && bytes >= LEAST_NOTED_BYTES;
  plan_blocks(method, problem, is_noted ? kp_reuse_distance(problem->w, bytes) : SIZE_MAX,
              &product.blocking);
  const kp_regions regions = kp_tiled_regions(&product);
  return kp_run_regions(method, problem, executor, &regions);
}

static kp_block_sizes blocks(const kp_method *method, const kp_problem *problem) {
  kp_blocking plan;
  plan_blocks(method, problem, SIZE_MAX, &plan);
  const kp_format *format = &problem->format;
  return (kp_block_sizes){kp_tile_start(&plan, kp_next_block(plan.tiles, plan.block_tiles, 1)),
                          kp_next_block(format->k, plan.depth, KP_DEPTH_STEP), format->n,
                          kp_min(plan.tile_rows, plan.m), kp_min(plan.strip, format->n)};
}

#define ON_TILES(own, plain) \
  .run = run, .blocks = blocks, .kernels = &(const families) { own, plain }

const kp_method kp_by_plain_f32 = {"plain", NULL, 1, ON_TILES(KP_PLAIN_F32, KP_PLAIN_F32)};
const kp_method kp_by_plain_f16 = {"plain", "+f16-weights", 1,
                                   ON_TILES(KP_PLAIN_F16, KP_PLAIN_F16)};
const kp_method kp_by_plain_bf16 = {"plain", "+bf16-weights", 0.98F,
                                    ON_TILES(KP_PLAIN_BF16, KP_PLAIN_BF16)};
const kp_method kp_by_twins = {"twins", NULL, 1, .suits = twins_suit,
                               ON_TILES(KP_TWINS, KP_PLAIN_F32)};
const kp_method kp_by_pairs_f32 = {"pairs", NULL, 1, .suits = pairs_suit,
                                   ON_TILES(KP_PAIRS_F32, KP_PLAIN_F32)};
const kp_method kp_by_pairs_f16 = {"pairs", "+f16-weights", 0.96F, .suits = pairs_suit,
                                   ON_TILES(KP_PAIRS_F16, KP_PLAIN_F16)};
const kp_method kp_by_pairs_bf16 = {"pairs", "+bf16-weights", 0.96F, .suits = pairs_suit,
                                    ON_TILES(KP_PAIRS_BF16, KP_PLAIN_BF16)};
const kp_method kp_by_widening_f16 = {"widening", "+f16-weights", 0.96F, .suits = widening_suits,
                                      ON_TILES(KP_WIDENING_F16, KP_PLAIN_F16)};
const kp_method kp_by_widening_bf16 = {"widening", "+bf16-weights", 0.96F, .suits = widening_suits,
                                       ON_TILES(KP_WIDENING_BF16, KP_PLAIN_BF16)};
const kp_method kp_by_winograd = {"winograd", "+f32-fast", 1.15F, .suits = winograd_suits,
                                  ON_TILES(KP_WINOGRAD, KP_PLAIN_F32)};
const kp_method kp_by_bf16_dot = {"bf16 dot", "+bf16", 1.8F, .suits = bf16_dot_suits,
                                  ON_TILES(KP_BF16_DOT, KP_PLAIN_BF16)};
