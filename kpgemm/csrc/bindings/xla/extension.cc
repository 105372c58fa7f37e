// Compiles a tagged op into one CustomCall. XLA inlines the op's function, which ends in the marker
// IdentityN(references..., inputs...), with a reference for each output. Once the marker's first
// outputs no longer come from the references, the whole stock body is dead code.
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

// An empty tag is an absent one.
struct Tags {
  std::string rhs_format, lhs_format, spec;

  Op Parse(kp_error *error) const {
    auto text = [](const std::string &tag) { return tag.empty() ? nullptr : tag.c_str(); };
    const kp_tags tags{text(rhs_format), text(lhs_format), text(spec)};
    return Op(core->parse(&tags, error));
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
                   ffi::RemainingRets results) {
  absl::InlinedVector<kp_tensor, KP_MAX_INPUTS> inputs;
  for (size_t i = 0; i < args.size(); i++) {
    ffi::AnyBuffer buffer = args.get<ffi::AnyBuffer>(i).value();
    // The FFI numbers its types as XLA does.
    inputs.push_back({kp_dtype_in(KP_IN_XLA, static_cast<int>(buffer.element_type())),
                      buffer.dimensions().size(), buffer.dimensions().begin(),
                      buffer.untyped_data()});
  }
  kp_error error;
  const Op op =
      Tags{std::string(rhs_format), std::string(lhs_format), std::string(spec)}.Parse(&error);
  const std::string op_name(name);
  absl::InlinedVector<kp_result, 1> outputs(results.size());
  kp_call call = NewCall(inputs, outputs, "xla", op_name.c_str());
  auto refuse = [](const char *text) {
    return ffi::Error::InvalidArgument(std::string("kpgemm: ") + text);
  };
  if (!op || !core->plan(op.get(), &call, &error)) return refuse(error.text);
  // A model may hold HLO of its own that names our target, so the results are not trusted.
  for (size_t i = 0; i < outputs.size(); i++) {
    const ffi::AnyBuffer y = *results.get<ffi::AnyBuffer>(i).value();
    const kp_shape &shape = outputs[i].shape;
    if (y.element_type() != ffi::F32 ||
        !(y.dimensions() == ffi::Span<const int64_t>(shape.dims, shape.rank))) {
      return refuse("a result has the wrong type or shape");
    }
    outputs[i].data = static_cast<float *>(y.untyped_data());
  }
  const LentPool lent(&pool, pool.num_threads());
  return lent.RunOp(core->run, op.get(), call, &error) ? ffi::Error::Success() : refuse(error.text);
}

XLA_FFI_DEFINE_HANDLER(kHandler, Execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<std::string_view>("rhs_format")
                           .Attr<std::string_view>("lhs_format")
                           .Attr<std::string_view>("spec")
                           .Attr<std::string_view>("name")
                           .RemainingArgs()
                           .RemainingRets());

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
    if (read("_annc_spec", &tags_.spec)) op_ = tags_.Parse(&error);
  }

  void Compile(tensorflow::XlaOpKernelContext *context) override {
    const std::vector<xla::XlaOp> results = op_ ? Call(context) : std::vector<xla::XlaOp>();
    for (int i = 0; i < context->num_inputs(); i++) {
      if (i < static_cast<int>(results.size())) {
        context->SetOutput(i, results[i]);
      } else {
        context->op_kernel_context()->set_output(i, context->op_kernel_context()->input(i));
      }
    }
  }

 private:
  // The op's outputs, or none if it is left to the references.
  std::vector<xla::XlaOp> Call(tensorflow::XlaOpKernelContext *context) const {
    const int first = static_cast<int>(op_->output_count);  // the position of the first input
    std::vector<xla::XlaOp> operands;
    std::vector<xla::Shape> shapes;
    std::vector<int64_t> dynamic_axes;
    for (int i = first; i < context->num_inputs(); i++) {
      absl::StatusOr<xla::Shape> shape = context->InputXlaShape(i);
      if (!shape.ok() || !shape->IsArray()) return {};
      xla::XlaOp operand = context->Input(i);
      // A CustomCall takes no data-dependent size, so such rows are computed up to their bound.
      size_t rank = shape->dimensions().size();
      for (int axis = 0; axis < static_cast<int>(rank); axis++) {
        if (!shape->is_dynamic_dimension(axis)) continue;
        if (i != first) return {};
        dynamic_axes.push_back(axis);
        operand = xla::RemoveDynamicDimension(operand, axis);
      }
      operands.push_back(operand);
      shapes.push_back(RowMajor(shape->element_type(), shape->dimensions()));
    }
    const std::vector<xla::Shape> results = ResultShapes(context, shapes, dynamic_axes);
    if (results.empty()) return {};

    const xla::XlaOp call = xla::CustomCallWithLayout(
        context->builder(), kTarget, operands,
        first > 1 ? xla::ShapeUtil::MakeTupleShape(results) : results[0], shapes,
        tags_.BackendConfig(name()), /*has_side_effect=*/false, /*output_operand_aliasing=*/{},
        /*literal=*/nullptr, xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
    std::vector<xla::XlaOp> outputs;
    for (int i = 0; i < first; i++) {
      xla::XlaOp y = first > 1 ? xla::GetTupleElement(call, i) : call;
      for (int64_t axis : dynamic_axes) {
        y = xla::SetDimensionSize(y, xla::GetDimensionSize(context->Input(first), axis), axis);
      }
      outputs.push_back(y);
    }
    return outputs;
  }

  // None if the op refuses these inputs, or if its outputs would differ from the references.
  std::vector<xla::Shape> ResultShapes(tensorflow::XlaOpKernelContext *context,
                                       const std::vector<xla::Shape> &shapes,
                                       const std::vector<int64_t> &dynamic_axes) const {
    std::vector<kp_tensor> inputs;
    inputs.reserve(shapes.size());
    for (const xla::Shape &shape : shapes) {
      inputs.push_back({kp_dtype_in(KP_IN_XLA, shape.element_type()), shape.dimensions().size(),
                        shape.dimensions().data(), nullptr});
    }
    std::vector<kp_result> outputs(op_->output_count);
    kp_call call = NewCall(inputs, outputs, "xla", nullptr);
    kp_error error;
    if (!core->plan(op_.get(), &call, &error)) return {};
    for (int64_t axis : dynamic_axes) {
      if (!(call.row_axes >> axis & 1)) return {};
    }
    std::vector<xla::Shape> results;
    for (const kp_result &output : outputs) {
      absl::StatusOr<xla::Shape> reference =
          context->InputXlaShape(static_cast<int>(results.size()));
      results.push_back(RowMajor(xla::F32, {output.shape.dims, output.shape.rank}));
      if (!reference.ok() || !xla::ShapeUtil::Compatible(results.back(), *reference)) return {};
    }
    return results;
  }

  Tags tags_;
  Op op_;  // null unless the node has sound tags
};

void RegisterMarker() {
  using namespace tensorflow;
  std::vector<DataType> types;
  for (int type : TensorFlowTypes()) types.push_back(static_cast<DataType>(type));
  const KernelDef *definition = KernelDefBuilder("IdentityN")
                                    .Device("XLA_CPU_JIT")
                                    .TypeConstraint("T", types)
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
