#include "runtime/plan/builder.h"

#include "runtime/device/cache_files.h"
#include "runtime/device/tuning.h"

namespace kvfuse::gpu {
namespace {

using Home = Operand::Home;

Definition definition(const Kernel& kernel, const std::string& statement) {
  return {kernel.name, text("namespace kvfuse {\nextern \"C\" __global__ void __launch_bounds__(",
                            kernel.threads, ", ", kernel.resident, ") ", kernel.name, '(',
                            kernel.parameter, " p) { ", statement, " }\n}\n")};
}

std::string call_of(const Kernel& kernel) {
  if (!kernel.shared_bytes) return kernel.body + "(p);";
  return text("alignas(16) extern __shared__ char dynamic_shared[]; ", kernel.body,
              "(p, dynamic_shared);");
}

}  // namespace

Builder::Builder(const Subgraph& graph, const Properties& properties)
    : operands(graph.values.size()),
      graph_(graph),
      readers_(operands.size()),
      needs_float_(operands.size()),
      properties_(properties) {
  for (size_t id = 0; id < operands.size(); ++id) {
    const Value& value = graph.values[id];
    operands[id].name = value.name;
    operands[id].type = value.tensor.type;
    operands[id].shape = value.tensor.shape;
    if (value.is_constant || id == kOmitted) operands[id].home = Home::kConstant;
  }
  for (const Node& node : graph.nodes) {
    for (ValueId id : node.inputs) {
      if (readers_[id].empty() || readers_[id].back() != &node) readers_[id].push_back(&node);
    }
    const bool is_bare_product =
        node.op == "MixExperts" || (node.op == "Project" && !node.input(ops::Project::kNormWeight));
    for (size_t index = is_bare_product; index < node.inputs.size(); ++index)
      needs_float_[node.inputs[index]] = true;
  }
  for (ValueId id : graph.inputs) operands[id].home = Home::kInput;
  for (ValueId id : graph.outputs) operands[id].home = Home::kOutput;
}

const Node* Builder::only_reader(ValueId id) const {
  return id != kOmitted && !is_output(id) && readers_[id].size() == 1 ? readers_[id][0] : nullptr;
}

bool Builder::is_read_once(ValueId id) const {
  const Node* reader = only_reader(id);
  return reader && std::count(reader->inputs.begin(), reader->inputs.end(), id) == 1;
}

const Node* Builder::route_of(ValueId experts) const {
  for (const Node& node : graph_.nodes) {
    if (node.op == "Route" && node.outputs[0] == experts) return &node;
  }
  return nullptr;
}

const Operand& Builder::read(ValueId id) {
  operands[id].is_addressed = true;
  operands[id].last_stage = std::max(operands[id].last_stage, stages.size());
  return operands[id];
}

const Operand& Builder::feed(ValueId id) {
  if (operands[id].home != Home::kInput) return read(id);
  if (operands[id].slot < 0) operands[id].slot = slot_count++;
  return operands[id];
}

const Operand& Builder::host_scalar(ValueId id) {
  operands[id].needs_host_value = id != kOmitted;
  return feed(id);
}

Operand& Builder::write(ValueId id) {
  require(id != kOmitted, "an output is omitted");
  read(id);
  operands[id].first_stage = stages.size();
  return operands[id];
}

Operand& Builder::deliver(ValueId id) {
  if (!is_output(id)) return write(id);
  operands[id].slot = slot_count++;
  operands[id].first_stage = stages.size();
  return operands[id];
}

Operand& Builder::write_activation(ValueId id) {
  if (is_read_once(id) && rounds_input(*only_reader(id), id)) {
    operands[id].type = product_type(*only_reader(id));
  } else if (!is_output(id) && needs_float_[id]) {
    operands[id].type = DType::kFloat;
  }
  return write(id);
}

// One row of a Project's 16-bit weights is multiplied in float.
bool Builder::rounds_input(const Node& node, ValueId id) const {
  using In = ops::Project;
  const bool is_bare =
      node.op == "Project" && node.input(In::kScales) && !node.input(In::kNormWeight);
  return (is_bare || node.op == "MixExperts" || node.op == "ProjectHeads") &&
         node.input(In::kX) == id && value(id).tensor.type == DType::kFloat;
}

// That of the scales, if it has 16 bits; else that of the input, as the model declares it, or the
// one that accuracy_level allows, numbered as MatMulNBits' is.
DType Builder::product_type(const Node& node) const {
  using In = ops::Project;  // the other ops' weights lie in the same places
  const auto type_of = [&](int input) { return value(node.input(input)).tensor.type; };
  if (!node.input(In::kScales)) return type_of(In::kWeight);
  for (const DType type : {type_of(In::kScales), type_of(In::kX)})
    if (type == DType::kHalf || type == DType::kBFloat) return type;
  const int64_t level =
      node.attributes.count("accuracy_level") ? node.integer("accuracy_level") : 0;
  return level == 2 ? DType::kHalf : level == 3 ? DType::kBFloat : DType::kFloat;
}

std::string Builder::spell(DType type) {
  switch (type) {
    case DType::kFloat: return "float";
    case DType::kHalf: return "Half";
    case DType::kBFloat: return "BFloat";
    case DType::kFloat8: return "Fp8";
    case DType::kInt8: return "Int8";
    case DType::kUndefined: return "None";
    default: throw Error(text("no kernel takes ONNX type ", static_cast<int>(type)));
  }
}

std::string Builder::spell(const std::vector<std::string>& several) {
  std::string list;
  for (const std::string& one : several) list += (list.empty() ? "" : ", ") + one;
  return list;
}

Kernel* Builder::declare(const char* function, const char* parameter, const std::string& body) {
  for (Kernel& kernel : kernels) {
    if (kernel.body == body) return &kernel;
  }
  // Plans that share a kernel give it one name, so that they can share its code.
  const std::string name =
      text(function, '_', std::stoull(digest(body).substr(0, 10), nullptr, 16));
  return &kernels.emplace_back(Kernel{name, parameter, body, static_cast<int>(kernels.size())});
}

std::string Builder::macros() const {
  return text("#define KVFUSE_WAVE ", properties_.wave_size, '\n');
}

Sources Builder::sources(const std::function<bool(const Kernel&)>& is_needed) const {
  Sources sources{macros(), {}};
  for (const Kernel& kernel : kernels) {
    Definition& added = sources.definitions.emplace_back(definition(kernel, call_of(kernel)));
    added.need = kernel.handle ? Need::kNone : is_needed(kernel) ? Need::kNow : Need::kIfKept;
  }
  return sources;
}

Sources Builder::monokernel_sources() const {
  std::string cases;
  for (const Kernel& kernel : kernels) {
    if (kernel.is_in_monokernel && kernel.has_usual_block())
      cases += text("case ", kernel.number, ": return ", kernel.body, "(*static_cast<const ",
                    kernel.parameter, "*>(argument));\n");
  }
  const std::string body =
      "monokernel(p, [](int kernel, const void* argument) { switch (kernel) {\n" + cases + "}});";
  const int resident = tuning_of(properties_).monokernel_blocks_each;
  return {"#define KVFUSE_MONOKERNEL\n" + macros(),
          {definition({"monokernel_0", "MonokernelParams", "", 0, resident}, body)}};
}

}  // namespace kvfuse::gpu
