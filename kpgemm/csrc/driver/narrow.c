#include "driver/narrow.h"

#include <math.h>
#include <string.h>

/* In order of preference. Without VNNI, AVX2 multiplies bytes no faster than shorts, and AVX-512
 * neither of them faster than floats. Arm's multiplication of shorts is no faster either. */
static const kp_narrow_method METHODS[] = {
#if defined(__x86_64__)
    {KP_INT8, KP_AVX512 | KP_AMX, "+amx+int8", 3, &kp_attention_int8_amx},
    {KP_INT8, KP_AVX512 | KP_AVX512_VNNI, "+int8", 2.2F, &kp_attention_int8_avx512_vnni},
    {KP_INT8, KP_AVX2 | KP_AVX_VNNI, "+int8", 2.2F, &kp_attention_int8_avx_vnni},
    {KP_INT8, KP_AVX2, "+int16", 1.15F, &kp_attention_int16_avx2},
    {KP_INT16, KP_AVX512 | KP_AVX512_VNNI, "+int16", 1.5F, &kp_attention_int16_avx512_vnni},
    {KP_INT16, KP_AVX2 | KP_AVX_VNNI, "+int16", 1.5F, &kp_attention_int16_avx_vnni},
    {KP_INT16, KP_AVX2, "+int16", 1.15F, &kp_attention_int16_avx2},
    {KP_BF16, KP_AVX512 | KP_AVX512_BF16 | KP_AMX, "+amx+bf16", 2.5F, &kp_attention_bf16_amx},
    {KP_BF16, KP_AVX512 | KP_AVX512_BF16, "+bf16", 1.4F, &kp_attention_bf16_avx512},
#elif defined(__aarch64__)
    {KP_INT8, KP_NEON | KP_NEON_DOT, "+int8", 2.2F, &kp_attention_int8_neon_dot},
    {KP_BF16, KP_NEON | KP_NEON_BF16, "+bf16", 1.4F, &kp_attention_bf16_neon},
#endif
    {KP_F32, 0, NULL, 1, NULL},
};

static bool suits(const kp_narrow_method *method, const kp_machine *machine) {
  if (!kp_has(machine, method->needs)) return false;
#if defined(__x86_64__)
  if (method->needs & KP_AMX) return kp_may_use_amx();
#endif
  return method->precision != KP_BF16 || machine->tuning.bf16_dot_pays;
}

const kp_narrow_method *kp_choose_narrow(kp_precision precision, size_t queries) {
  const kp_machine *machine = kp_this_machine();
  if (queries <= 1 || precision == KP_F32) return NULL;
  for (const kp_narrow_method *method = METHODS; method->kernels; method++) {
    if (method->precision == precision && suits(method, machine)) return method;
  }
  return NULL;
}

void kp_lay_out_narrow(kp_narrow_work *work, const kp_attention *problem, size_t width,
                       kp_arena *scratch) {
  const kp_attention_form *form = problem->form;
  const size_t depth = kp_round_up(form->size, KP_FEATURE_GROUP);
  const size_t steps = kp_round_up(depth / work->kernels->per_word, KP_SQUARE);
  const size_t key_steps = KP_BLOCK_KEYS / work->kernels->per_word;
  kp_narrow_tile *tile = &work->tile;
  *tile = (kp_narrow_tile){.size = form->size, .value_size = form->value_size, .stretch = 1};
  for (size_t i = 0; i < form->step_count; i++) {
    if (form->steps[i].kind == KP_STEP_TIMES) tile->stretch *= fabsf(form->steps[i].value);
    tile->zeroes |= form->steps[i].zeroes;
  }
  tile->queries = kp_carve(scratch, steps * width, sizeof(uint32_t));
  tile->weights = kp_carve(scratch, key_steps * width, sizeof(uint32_t));
  tile->scales = kp_carve(scratch, width, sizeof(float));
  tile->largest_weights = kp_carve(scratch, width, sizeof(float));
  tile->doubts = kp_carve(scratch, width, sizeof(float));
  tile->scratch = kp_carve(scratch, depth, KP_CACHE_LINE);
  work->transposed_keys = kp_carve(scratch, form->size * KP_BLOCK_KEYS, sizeof(float));
  work->block_count = kp_ceil_div(problem->keys, KP_BLOCK_KEYS);
  work->blocks = kp_carve(scratch, work->block_count, sizeof(kp_narrow_block));
  work->key_words = steps * KP_BLOCK_KEYS;
  work->block_words = work->key_words + (key_steps * kp_round_up(form->value_size, KP_SQUARE));
  work->words =
      kp_carve(scratch, (work->block_count * work->block_words) + KP_SPARE_ROWS, sizeof(uint32_t));
}

void kp_forget_blocks(const kp_narrow_work *work) {
  for (size_t i = 0; i < work->block_count; i++) work->blocks[i].count = 0;
}

const kp_narrow_block *kp_rounded_block(const kp_narrow_work *work,
                                        const kp_attention_kernels *floats, size_t index,
                                        kp_rows keys, kp_rows values) {
  kp_narrow_block *block = &work->blocks[index];
  if (block->count) return block;
  block->keys = work->words + (index * work->block_words);
  block->values = block->keys + work->key_words;
  /* Spare rows are multiplied too, and a subnormal scale there would be slow. */
  memset(block->key_scales, 0, sizeof block->key_scales);
  floats->to_tile(keys, 1, work->transposed_keys, KP_BLOCK_KEYS);
  work->kernels->stage_block(work->transposed_keys, values, &work->tile, block);
  return block;
}
