/* The custom-op library: registers the op types with a session. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "shapes.h"
#include "types.h"

#define DOMAIN "kpgemm"

enum { TYPES = KP_ORT_NAMED_TYPES + KP_ORT_NUMBERED_TYPES };

/* Each type adds about 45 µs to a session's start, and we cannot see the model. So a caller that
 * can, as _kpgemm_hooks/options.py does, may promise by this key that a few numbered types will do.
 */
#define FEW_BODIES_KEY "kpgemm.few_bodies"
enum { FEW_TYPES = KP_ORT_NAMED_TYPES + 64 };

/* One ONNX Runtime that has loaded us. Its sessions keep pointers into this, so it is never freed.
 */
typedef struct host {
  kp_ort ort;
  OrtCustomOpDomain *all_types, *few_types, *guards;
  kp_ort_type types[TYPES], guard;
  struct host *next;
} host;

static const char *name_of(const OrtCustomOp *type) { return ((const kp_ort_type *)type)->name; }

static bool is_numbered(const OrtCustomOp *type) {
  return !((const kp_ort_type *)type)->input_count;
}

static size_t input_count(const OrtCustomOp *type) {
  return is_numbered(type) ? 1 : ((const kp_ort_type *)type)->input_count;
}

static size_t output_count(const OrtCustomOp *type) {
  (void)type;
  return 1;
}

static const char *cpu_provider(const OrtCustomOp *type) {
  (void)type;
  return "CPUExecutionProvider";
}

static ONNXTensorElementDataType input_element(const OrtCustomOp *type, size_t index) {
  if (is_numbered(type)) return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  const kp_dtype dtype = index == 1 ? ((const kp_ort_type *)type)->weight_type : KP_FLOAT32;
  return (ONNXTensorElementDataType)KP_TYPES[dtype].codes[KP_IN_ONNX];
}

static ONNXTensorElementDataType output_element(const OrtCustomOp *type, size_t index) {
  (void)type, (void)index;
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

static OrtCustomOpInputOutputCharacteristic arity(const OrtCustomOp *type, size_t index) {
  (void)index;
  return is_numbered(type) ? INPUT_OUTPUT_VARIADIC : INPUT_OUTPUT_REQUIRED;
}

static OrtMemType default_memory(const OrtCustomOp *type, size_t index) {
  (void)type, (void)index;
  return OrtMemTypeDefault;
}

static int one(const OrtCustomOp *type) {
  (void)type;
  return 1;
}

static int of_mixed_types(const OrtCustomOp *type) {
  (void)type;
  return 0;
}

static void define(size_t index, kp_ort_type *type) {
  if (index < KP_ORT_NAMED_TYPES) {
    kp_ort_describe_named_type(index, type);
  } else {
    (void)snprintf(type->name, KP_ORT_NAME_SIZE, "Call%zu", index - KP_ORT_NAMED_TYPES);
  }
  type->base = (OrtCustomOp){
      .version = KP_ORT_API_VERSION,
      .GetName = name_of,
      .GetExecutionProviderType = cpu_provider,
      .GetInputType = input_element,
      .GetInputTypeCount = input_count,
      .GetOutputType = output_element,
      .GetOutputTypeCount = output_count,
      .GetInputCharacteristic = arity,
      .GetOutputCharacteristic = arity,
      .GetInputMemoryType = default_memory,
      .GetVariadicInputMinArity = one,
      .GetVariadicInputHomogeneity = of_mixed_types,
      .GetVariadicOutputMinArity = one,
      .GetVariadicOutputHomogeneity = one,
      .CreateKernelV2 = kp_ort_create_kernel,
      .KernelComputeV2 = kp_ort_compute,
      .KernelDestroy = kp_ort_destroy_kernel,
      .InferOutputShapeFn = kp_ort_infer_shape,
  };
}

static OrtStatus *do_nothing(void *kernel, OrtKernelContext *context) {
  (void)kernel, (void)context;
  return NULL;
}

/* Like a numbered type, the guard takes any inputs. Nothing reads its output, so it makes none. */
static OrtStatus *add_guard(host *own) {
  own->guard = (kp_ort_type){own->types[TYPES - 1].base, &own->ort, .name = "Guard"};
  OrtCustomOp *guard = &own->guard.base;
  guard->CreateKernelV2 = kp_ort_check_guard;
  guard->KernelComputeV2 = do_nothing;
  RETURN_IF_FAILED(own->ort.CreateCustomOpDomain(DOMAIN ".guard", &own->guards));
  return own->ort.CustomOpDomain_Add(own->guards, guard);
}

/* Asking for a version that is missing prints a complaint, so the release's number is read first.
 */
static void find_functions(const OrtApiBase *base, kp_ort *ort) {
  const char *release = base->GetVersionString();
  const bool newer =
      strncmp(release, "1.", 2) == 0 && strtol(release + 2, NULL, 10) >= KP_ORT_NEWER_VERSION;
  void *const *table =
      (void *const *)base->GetApi(newer ? KP_ORT_NEWER_VERSION : KP_ORT_API_VERSION);
#define SLOT(position, result, name, ...)       \
  if (newer || (position) < KP_ORT_NEWER_SLOTS) \
    memcpy(&ort->name, &table[position], sizeof ort->name);
#include "ort_slots.inc"
#undef SLOT
}

static OrtStatus *create_domains(host *own) {
  const kp_ort *ort = &own->ort;
  RETURN_IF_FAILED(ort->CreateCustomOpDomain(DOMAIN, &own->all_types));
  RETURN_IF_FAILED(ort->CreateCustomOpDomain(DOMAIN, &own->few_types));
  for (size_t i = 0; i < TYPES; i++) {
    define(i, &own->types[i]);
    own->types[i].ort = ort;
    RETURN_IF_FAILED(ort->CustomOpDomain_Add(own->all_types, &own->types[i].base));
    if (i < FEW_TYPES)
      RETURN_IF_FAILED(ort->CustomOpDomain_Add(own->few_types, &own->types[i].base));
  }
  return add_guard(own);
}

/* A host is known by all its functions, since another release may be loaded where one was before.
 */
static OrtStatus *find_host(const kp_ort *ort, const host **found) {
  static host *hosts;
  host *own = hosts;
  while (own && memcmp(&own->ort, ort, sizeof *ort) != 0) own = own->next;
  if (!own) {
    own = calloc(1, sizeof *own);
    if (!own) return ort->CreateStatus(ORT_FAIL, kp_status_message(KP_NO_MEMORY));
    own->ort = *ort;
    OrtStatus *failure = create_domains(own);
    if (failure) {
      free(own);
      return failure;
    }
    own->next = hosts;
    hosts = own;
  }
  *found = own;
  return NULL;
}

/* A domain that is added twice fails the session, so options that have ours are marked. Python's
 * copies of them keep the mark but lose the domain: _kpgemm_hooks/options.py counts those copies,
 * and the mark holds the count. */
static OrtStatus *add_once(const host *own, OrtSessionOptions *options) {
  const kp_ort *ort = &own->ort;
  char key[48];
  int found;
  size_t copies = 0;
  for (;; copies++) {
    (void)snprintf(key, sizeof key, "kpgemm.copied.%zu", copies);
    RETURN_IF_FAILED(ort->HasSessionConfigEntry(options, key, &found));
    if (!found) break;
  }
  (void)snprintf(key, sizeof key, "kpgemm.registered.%zu", copies);
  RETURN_IF_FAILED(ort->HasSessionConfigEntry(options, key, &found));
  if (found) return NULL;
  int few_will_do;
  RETURN_IF_FAILED(ort->HasSessionConfigEntry(options, FEW_BODIES_KEY, &few_will_do));
  RETURN_IF_FAILED(ort->AddCustomOpDomain(options, few_will_do ? own->few_types : own->all_types));
  RETURN_IF_FAILED(ort->AddCustomOpDomain(options, own->guards));
  return ort->AddSessionConfigEntry(options, key, "1");
}

KP_API OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  /* One that is too old has said so, and will run the stock bodies. */
  if (!base->GetApi(KP_ORT_API_VERSION)) return NULL;

  kp_ort ort = {0};
  find_functions(base, &ort);
  const host *own = NULL;
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  OrtStatus *status = find_host(&ort, &own);
  pthread_mutex_unlock(&lock);
  return own ? add_once(own, options) : status;
}
