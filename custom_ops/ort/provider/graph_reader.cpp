#include "ort/provider/graph_reader.h"

#include <unordered_map>

namespace kvfuse::ort {
namespace {

template <class T>
T read_number(const OrtOpAttr* attribute, OrtOpAttrType type) {
  T value{};
  get<size_t>(api->ReadOpAttr, attribute, type, &value, sizeof value);
  return value;
}

template <class Container>
Container read_all(const OrtOpAttr* attribute, OrtOpAttrType type) {
  size_t bytes = 0;
  // Asking with no room fails, and gives the size.
  api->ReleaseStatus(api->ReadOpAttr(attribute, type, nullptr, 0, &bytes));
  Container items;
  items.resize(bytes / sizeof items[0]);
  if (bytes) get<size_t>(api->ReadOpAttr, attribute, type, items.data(), bytes);
  return items;
}

class Reader {
 public:
  explicit Reader(bool with_data) : with_data_(with_data) {}

  void add(const OrtNode* source) {
    gpu::Node node;
    node.name = get<const char*>(api->Node_GetName, source);
    node.op = get<const char*>(api->Node_GetOperatorType, source);
    node.op = node.op.substr(0, node.op.find('_'));  // Project_2 is a variant of Project
    for (const OrtValueInfo* input : inputs_of(source)) node.inputs.push_back(id_of(input));
    for (const OrtValueInfo* output : outputs_of(source)) node.outputs.push_back(id_of(output));
    for (const OrtOpAttr* attribute :
         list<const OrtOpAttr*>(api->Node_GetNumAttributes, api->Node_GetAttributes, source)) {
      auto& value = node.attributes[get<const char*>(api->OpAttr_GetName, attribute)];
      switch (const auto type = get<OrtOpAttrType>(api->OpAttr_GetType, attribute)) {
        case ORT_OP_ATTR_INT: value = read_number<int64_t>(attribute, type); break;
        case ORT_OP_ATTR_FLOAT: value = read_number<float>(attribute, type); break;
        case ORT_OP_ATTR_STRING: value = read_all<std::string>(attribute, type); break;
        case ORT_OP_ATTR_INTS: value = read_all<std::vector<int64_t>>(attribute, type); break;
        default: throw Error("it has an attribute of an unknown kind");
      }
    }
    graph.nodes.push_back(std::move(node));
  }

  gpu::ValueId id_of(const OrtValueInfo* info) {
    const std::string name = info ? get<const char*>(api->GetValueInfoName, info) : "";
    if (name.empty()) return gpu::kOmitted;
    const auto [entry, is_new] = ids_.try_emplace(name, graph.values.size());
    if (is_new) graph.values.push_back(describe(name, info));
    return entry->second;
  }

  gpu::Subgraph graph;

 private:
  gpu::Value describe(const std::string& name, const OrtValueInfo* info) const {
    const bool is_constant = get<bool>(api->ValueInfo_IsConstantInitializer, info);
    if (is_constant && with_data_)
      return {name, view(get<const OrtValue*>(api->ValueInfo_GetInitializerValue, info)), true};
    const auto* type = get<const OrtTypeInfo*>(api->GetValueInfoTypeInfo, info);
    const auto* tensor = get<const OrtTensorTypeAndShapeInfo*>(api->CastTypeInfoToTensorInfo, type);
    require(tensor, name, " is not a tensor");
    const Tensor declared = describe_tensor(tensor);
    return {name, {declared.type, is_constant ? declared.shape : Shape(), nullptr}, is_constant};
  }

  bool with_data_;
  std::unordered_map<std::string, gpu::ValueId> ids_;
};

}  // namespace

Tensor view(const OrtValue* value) {
  ONNXTensorElementDataType type{};
  const int64_t* dims = nullptr;
  const size_t rank =
      get<size_t>(api->GetTensorElementTypeAndShapeDataReference, value, &type, &dims);
  return {static_cast<DType>(type), Shape(dims, rank), data_of(value)};
}

gpu::Subgraph read_node(const OrtNode* node) {
  Reader reader(false);
  reader.add(node);
  return std::move(reader.graph);
}

gpu::Subgraph read_subgraph(const OrtGraph* graph, const OrtNode* fused_node) {
  Reader reader(true);
  for (const OrtNode* node : nodes_of(graph)) reader.add(node);
  for (const OrtValueInfo* input : inputs_of(fused_node))
    reader.graph.inputs.push_back(reader.id_of(input));
  for (const OrtValueInfo* output : outputs_of(fused_node))
    reader.graph.outputs.push_back(reader.id_of(output));
  return std::move(reader.graph);
}

}  // namespace kvfuse::ort
