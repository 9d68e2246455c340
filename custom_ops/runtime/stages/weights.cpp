#include "runtime/stages/weights.h"

#include "shared/expert_contracts.h"

namespace kvfuse::gpu {
namespace {

using In = ops::Project;  // the other ops' weights lie in the same places

int features(const Node& node, const char* name) {
  const int64_t count = node.integer(name);
  require(count > 0 && count <= kMostFeatures, name, " is ", count);
  return static_cast<int>(count);
}

// The kernels' IntegerCodes, Fp8Codes or Fp4Codes.
std::string coding(const std::string& format, int bits, const Operand& zero_points) {
  if (format == "int") {
    const char* zeros = zero_points.type == DType::kFloat ? "kNumbers"
                        : zero_points                     ? "kCodes"
                                                          : "kMiddle";
    return Builder::instance("IntegerCodes", bits, text("ZeroPoints::", zeros));
  }
  require(format == (bits == 8 ? "fp8" : "mxfp4"), "there is no format ", format, " of ", bits,
          " bits");
  require(!zero_points, format, " weights have no zero points");
  return bits == 8 ? "Fp8Codes" : "Fp4Codes";
}

}  // namespace

const Operand& read_constant(Builder& builder, ValueId id, const Shape& shape) {
  const Value& value = builder.value(id);
  require(id == kOmitted || value.is_constant, value.name, " is not a constant");
  expect_shape(value.name.c_str(), value.tensor, shape);
  return builder.read(id);
}

Weights::Weights(Builder& builder, const Node& node, Kind kind)
    : in_features(features(node, "in_features")),
      out_features(features(node, "out_features")),
      data_(builder.shape_of(node.input(In::kWeight))),
      scales_(builder.shape_of(node.input(In::kScales))),
      zero_points_(builder.shape_of(node.input(In::kZeroPoints))),
      type_(builder.product_type(node)) {
  require(in_features % kChunk == 0, "in_features is ", in_features, ", not a multiple of ",
          kChunk);
  if (kind == kOfExperts) experts = expert_count(data_);
  const auto read = [&](int input, std::vector<int64_t> dims) {
    if (experts) dims.insert(dims.begin(), experts);
    read_constant(builder, node.input(input), Shape(dims.data(), dims.size()));
  };
  if (!is_quantised()) {
    read(In::kWeight, {out_features, in_features});
    bits = 8 * static_cast<int>(size_of(type()));
    format_ = Builder::instance("Dense", type(), in_features, out_features);
    return;
  }
  block = features(node, "block_size");
  bits = features(node, "bits");
  require((bits == 4 || bits == 8) && block % kChunk == 0, "blocks of ", block, " weights of ",
          bits, " bits are not supported");
  run_chunks = kvfuse::run_chunks(in_features, bits, block);
  const int64_t blocks = ceil_div(in_features, block);
  read(In::kWeight, {out_features, blocks, block * bits / 8});
  read(In::kScales, {out_features, blocks});
  const bool are_numbers = zero_points_.type == DType::kFloat;
  read(In::kZeroPoints, {out_features, are_numbers ? blocks : ceil_div(blocks * bits, 8)});
  require(data_.type == DType::kUint8, "a weight with scales must be uint8");
  const std::string format = node.attributes.count("format") ? node.string("format") : "int";
  const bool has_powers = scales_.type == DType::kUint8;
  require(has_powers == (format == "mxfp4"), "only mxfp4 weights have uint8 scales, and all do");
  format_ = Builder::instance("Quantised", type_, in_features, out_features,
                              coding(format, bits, zero_points_),
                              has_powers ? "PowerOfTwo" : Builder::spell(scales_.type), block);
}

std::string Weights::arranged_form(const std::string& epilogue) const {
  return Builder::instance("ProjectForm", format_, type_, NormedInput::no_norm(), epilogue);
}

WeightParams Weights::params() const {
  WeightParams params{};
  params.data = data_.data;
  params.scales = scales_.data;
  params.zero_points = zero_points_.data;
  return params;
}

NormedInput::NormedInput(Builder& builder, const Node& node, int weight_index, int width)
    : x(builder.read(node.input(In::kX))),
      weight_(read_constant(builder, node.input(weight_index), {width})),
      bias_(read_constant(builder, node.input(weight_index + 1), {width})),
      width_(width),
      epsilon_(node.real("epsilon")),
      is_centred_(node.string("norm") == "layer") {
  const std::string kind = node.string("norm");
  require(weight_ ? is_centred_ || kind == "rms" : kind.empty() && !bias_,
          "its norm is not supported");
}

NormInputs NormedInput::params() const {
  NormInputs params{};
  params.x = x.data;
  params.weight = weight_.data;
  params.bias = bias_.data;
  params.epsilon = epsilon_;
  return params;
}

void NormedInput::check() const {
  require(x.shape.rank() && x.shape.last() == width_, x.name, " has shape ", x.shape,
          ", but is not ", width_, " wide");
}

}  // namespace kvfuse::gpu
