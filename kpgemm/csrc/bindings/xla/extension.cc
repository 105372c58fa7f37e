// Compiles a tagged op into one CustomCall. XLA inlines the op's function, which ends in the marker
// IdentityN(reference, inputs...). Once the marker's first output no
// longer comes from the reference, the whole stock body is dead code.
#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "bindings/tensorflow/lend.h"
#include "bindings/xla/interface.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/core/framework/kernel_def_builder.h"
#include "xla/ffi/api/ffi.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/shape_util.h"

namespace xla::ffi {
const XLA_FFI_Api *GetXlaFfiApi();  // NOLINT: older headers leave it out
}

namespace kpgemm {
namespace {

namespace ffi = xla::ffi;

constexpr char kTarget[] = "kpgemm";
const Core *core = nullptr;

// The FFI numbers its types as XLA does.
kp_dtype ElementType(int type) {
  switch (type) {
    case xla::F32:
      return KP_FLOAT32;
    case xla::F16:
      return KP_FLOAT16;
    case xla::BF16:
      return KP_BFLOAT16;
    case xla::S8:
      return KP_SINT8;
    case xla::S16:
      return KP_SINT16;
    case xla::PRED:
      return KP_BOOL;
    default:
      return KP_OTHER_TYPE;
  }
}

// An empty tag is an absent one.
struct Tags {
  std::string rhs_format, lhs_format, spec;

  bool Parse(kp_op *op, kp_error *error) const {
    auto text = [](const std::string &tag) { return tag.empty() ? nullptr : tag.c_str(); };
    const kp_tags tags{text(rhs_format), text(lhs_format), text(spec)};
    return core->parse(&tags, op, error);
  }

  // An MLIR dictionary. Tags that parse need no escaping, but a name may.
  std::string BackendConfig(std::string name) const {
    std::replace_if(
        name.begin(), name.end(), [](char c) { return c < ' ' || c == '"' || c == '\\'; }, '?');
    return "{lhs_format = \"" + lhs_format + "\", name = \"" + name + "\", rhs_format = \"" +
           rhs_format + "\", spec = \"" + spec + "\"}";
  }
};

ffi::Error Execute(ffi::ThreadPool pool, std::string_view rhs_format, std::string_view lhs_format,
                   std::string_view spec, std::string_view name, ffi::RemainingArgs args,
                   ffi::Result<ffi::Buffer<ffi::F32>> y) {
  absl::InlinedVector<kp_tensor, KP_MAX_INPUTS> inputs;
  for (size_t i = 0; i < args.size(); i++) {
    ffi::AnyBuffer buffer = args.get<ffi::AnyBuffer>(i).value();
    inputs.push_back({ElementType(static_cast<int>(buffer.element_type())),
                      buffer.dimensions().size(), buffer.dimensions().begin(),
                      buffer.untyped_data()});
  }
  LentPool lent(&pool, pool.num_threads());
  kp_op op;
  kp_error error;
  kp_shape shape;
  // A model may hold HLO of its own that names our target, so the result's shape is not trusted.
  if (!Tags{std::string(rhs_format), std::string(lhs_format), std::string(spec)}.Parse(&op,
                                                                                       &error) ||
      !core->output_shape(&op, inputs.data(), inputs.size(), &shape, &error)) {
    return ffi::Error::InvalidArgument(std::string("kpgemm: ") + error.text);
  }
  if (!(y->dimensions() == ffi::Span<const int64_t>(shape.dims, shape.rank))) {
    return ffi::Error::InvalidArgument("kpgemm: the result has the wrong shape");
  }
  const std::string op_name(name);
  const kp_call call{inputs.data(), inputs.size(), y->typed_data(), lent.executor(),
                     &shape,        "xla",         op_name.c_str()};
  if (!core->run(&op, &call, &error)) {
    return ffi::Error::InvalidArgument(std::string("kpgemm: ") + error.text);
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kHandler, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<std::string_view>("rhs_format")
                           .Attr<std::string_view>("lhs_format")
                           .Attr<std::string_view>("spec")
                           .Attr<std::string_view>("name")
                           .RemainingArgs()
                           .Ret<ffi::Buffer<ffi::F32>>());

xla::Shape RowMajor(xla::PrimitiveType type, absl::Span<const int64_t> dims) {
  return xla::ShapeUtil::MakeShapeWithDescendingLayout(type, dims);
}

// Stands in for every IdentityN of the types that ops take. Whatever it cannot take is left to the
// reference.
class Marker : public tensorflow::XlaOpKernel {
 public:
  explicit Marker(tensorflow::OpKernelConstruction *node) : XlaOpKernel(node) {
    auto read = [node](const char *name, std::string *value) {
      const bool found = node->HasAttr(name) && node->GetAttr(name, value).ok();
      std::replace(value->begin(), value->end(), '\0', '?');  // or the core would stop there
      return found;
    };
    read("_annc_rhs_format", &tags_.rhs_format);
    read("_annc_lhs_format", &tags_.lhs_format);
    kp_error error;
    marked_ = read("_annc_spec", &tags_.spec) && tags_.Parse(&op_, &error);
  }

  void Compile(tensorflow::XlaOpKernelContext *context) override {
    std::optional<xla::XlaOp> call = marked_ ? Call(context) : std::nullopt;
    if (call) context->SetOutput(0, *call);
    for (int i = call ? 1 : 0; i < context->num_inputs(); i++) {
      context->op_kernel_context()->set_output(i, context->op_kernel_context()->input(i));
    }
  }

 private:
  std::optional<xla::XlaOp> Call(tensorflow::XlaOpKernelContext *context) const {
    std::vector<xla::XlaOp> operands;
    std::vector<xla::Shape> shapes;
    std::vector<int64_t> dynamic_axes;
    for (int i = 1; i < context->num_inputs(); i++) {
      absl::StatusOr<xla::Shape> shape = context->InputXlaShape(i);
      if (!shape.ok()) return std::nullopt;
      xla::XlaOp operand = context->Input(i);
      // A CustomCall takes no data-dependent size, so such rows are computed up to their bound.
      size_t rank = shape->dimensions().size();
      for (int axis = 0; axis < static_cast<int>(rank); axis++) {
        if (!shape->is_dynamic_dimension(axis)) continue;
        if (i != 1) return std::nullopt;
        dynamic_axes.push_back(axis);
        operand = xla::RemoveDynamicDimension(operand, axis);
      }
      operands.push_back(operand);
      shapes.push_back(RowMajor(shape->element_type(), shape->dimensions()));
    }

    std::vector<kp_tensor> inputs;
    inputs.reserve(shapes.size());
    for (const xla::Shape &shape : shapes) {
      inputs.push_back({ElementType(shape.element_type()), shape.dimensions().size(),
                        shape.dimensions().data(), nullptr});
    }
    kp_shape shape;
    kp_error error;
    if (!core->output_shape(&op_, inputs.data(), inputs.size(), &shape, &error)) {
      return std::nullopt;
    }
    for (int64_t axis : dynamic_axes) {
      if (!core->counts_rows(&op_, inputs.data(), axis)) return std::nullopt;
    }
    const xla::Shape result = RowMajor(xla::F32, {shape.dims, shape.rank});
    absl::StatusOr<xla::Shape> reference = context->InputXlaShape(0);
    if (!reference.ok() || !xla::ShapeUtil::Compatible(result, *reference)) return std::nullopt;
    xla::XlaOp y = xla::CustomCallWithLayout(
        context->builder(), kTarget, operands, result, shapes, tags_.BackendConfig(name()),
        /*has_side_effect=*/false, /*output_operand_aliasing=*/{}, /*literal=*/nullptr,
        xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
    for (int64_t axis : dynamic_axes) {
      y = xla::SetDimensionSize(y, xla::GetDimensionSize(context->Input(1), axis), axis);
    }
    return y;
  }

  Tags tags_;
  kp_op op_{};
  bool marked_ = false;
};

void RegisterMarker() {
  using namespace tensorflow;
  const KernelDef *definition =
      KernelDefBuilder("IdentityN")
          .Device("XLA_CPU_JIT")
          .TypeConstraint("T", {DT_FLOAT, DT_HALF, DT_BFLOAT16, DT_INT8, DT_INT16, DT_BOOL})
          .Priority(100)
          .Build();
  // REGISTER_XLA_OP aborts the process when an op already has a kernel.
  kernel_factory::OpKernelRegistrar registrar(
      definition, "KpgemmMarker",
      [](OpKernelConstruction *node) -> OpKernel * { return new Marker(node); });
}

}  // namespace
}  // namespace kpgemm

bool kpgemm_xla_register(const kpgemm::Core *functions) {
  using namespace kpgemm;
  core = functions;
  if (ffi::Ffi::RegisterStaticHandler(ffi::GetXlaFfiApi(), kTarget, "Host", kHandler)) return false;
  RegisterMarker();
  return true;
}
