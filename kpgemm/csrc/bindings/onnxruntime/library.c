/* The custom-op library. A model holds one stock body for each op type, so every combination
 * that needs a different body is an op type of its own. They all run the same kernel. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "shapes.h"
#include "tags.h"

#define DOMAIN "kpgemm"
#define REGISTERED_KEY "kpgemm.registered"

/* A flag set says whether x is transposed, and whether there is a bias and a residual. */
enum { FLAG_SETS = 8, ACTIVATIONS = KP_SILU + 1 };

typedef struct {
  kp_format format;
  ONNXTensorElementDataType element;
} operand;

/* Opsets before 13 have no bfloat16, so its bits are stored as uint16. */
static const operand operands[] = {
    {{.layout = KP_KN4}, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
    {{.layout = KP_K4M4}, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
    {{.layout = KP_KN16, .precision = KP_F16_WEIGHTS}, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16},
    {{.layout = KP_KN16, .precision = KP_BF16}, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16},
};

enum { OP_TYPES = sizeof operands / sizeof *operands * FLAG_SETS * ACTIVATIONS };

typedef struct {
  OrtCustomOp base;
  char name[KP_ORT_NAME_SIZE];
  size_t input_count;
  ONNXTensorElementDataType weight_element;
} op_type;

kp_ort_functions ort;

static const char *name_of(const OrtCustomOp *type) { return ((const op_type *)type)->name; }

static size_t input_count(const OrtCustomOp *type) { return ((const op_type *)type)->input_count; }

static size_t output_count(const OrtCustomOp *type) {
  (void)type;
  return 1;
}

static const char *cpu_provider(const OrtCustomOp *type) {
  (void)type;
  return "CPUExecutionProvider";
}

static ONNXTensorElementDataType input_element(const OrtCustomOp *type, size_t index) {
  return index == 1 ? ((const op_type *)type)->weight_element : ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

static ONNXTensorElementDataType output_element(const OrtCustomOp *type, size_t index) {
  (void)type, (void)index;
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

static OrtCustomOpInputOutputCharacteristic required(const OrtCustomOp *type, size_t index) {
  (void)type, (void)index;
  return INPUT_OUTPUT_REQUIRED;
}

static OrtMemType default_memory(const OrtCustomOp *type, size_t index) {
  (void)type, (void)index;
  return OrtMemTypeDefault;
}

static void define(size_t index, op_type *type) {
  size_t flags = index / ACTIVATIONS % FLAG_SETS;
  const operand *weight = &operands[index / ACTIVATIONS / FLAG_SETS];
  kp_op op = {
      .format = weight->format,
      .activation = (kp_activation)(index % ACTIVATIONS),
      .transposed = flags & 1U,
      .has_bias = flags & 2U,
      .has_residual = flags & 4U,
  };
  kp_ort_op_type(&op, type->name);
  type->input_count = kp_ort_input_count(&op);
  type->weight_element = weight->element;
  type->base = (OrtCustomOp){
      .version = KP_ORT_API_VERSION,
      .GetName = name_of,
      .GetExecutionProviderType = cpu_provider,
      .GetInputType = input_element,
      .GetInputTypeCount = input_count,
      .GetOutputType = output_element,
      .GetOutputTypeCount = output_count,
      .GetInputCharacteristic = required,
      .GetOutputCharacteristic = required,
      .GetInputMemoryType = default_memory,
      .CreateKernelV2 = kp_ort_create_kernel,
      .KernelComputeV2 = kp_ort_compute,
      .KernelDestroy = kp_ort_destroy_kernel,
      .InferOutputShapeFn = kp_ort_infer_shape,
  };
}

/* Asking for a version that is missing prints a complaint, so the release's number is read first.
 */
static void find_functions(const OrtApiBase *base) {
  const char *release = base->GetVersionString();
  const bool newer =
      strncmp(release, "1.", 2) == 0 && strtol(release + 2, NULL, 10) >= KP_ORT_NEWER_VERSION;
  void *const *table =
      (void *const *)base->GetApi(newer ? KP_ORT_NEWER_VERSION : KP_ORT_API_VERSION);
#define SLOT(position, result, name, ...)       \
  if (newer || (position) < KP_ORT_NEWER_SLOTS) \
    memcpy(&ort.name, &table[position], sizeof ort.name);
#include "ort_slots.inc"
#undef SLOT
}

static OrtStatus *create_domain(const OrtApiBase *base, OrtCustomOpDomain **created) {
  find_functions(base);
  static op_type types[OP_TYPES];
  OrtCustomOpDomain *domain;
  RETURN_IF_FAILED(ort.CreateCustomOpDomain(DOMAIN, &domain));
  for (size_t i = 0; i < OP_TYPES; i++) {
    define(i, &types[i]);
    RETURN_IF_FAILED(ort.CustomOpDomain_Add(domain, &types[i].base));
  }
  *created = domain;
  return NULL;
}

KP_API OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  /* One that is too old has said so, and will run the stock bodies. */
  if (!base->GetApi(KP_ORT_API_VERSION)) return NULL;

  /* Sessions keep pointers into the domain, so one serves the whole process. */
  static OrtCustomOpDomain *domain;
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  OrtStatus *status = domain ? NULL : create_domain(base, &domain);
  pthread_mutex_unlock(&lock);
  if (status) return status;

  /* A domain that is added twice fails the session. */
  int registered;
  RETURN_IF_FAILED(ort.HasSessionConfigEntry(options, REGISTERED_KEY, &registered));
  if (registered) return NULL;
  RETURN_IF_FAILED(ort.AddCustomOpDomain(options, domain));
  return ort.AddSessionConfigEntry(options, REGISTERED_KEY, "1");
}
