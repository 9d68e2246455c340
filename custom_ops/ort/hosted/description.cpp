#include "ort/hosted/description.h"

#include <cstring>
#include <iomanip>

namespace kvfuse::ort {
namespace {

void require_whole(bool condition) {
  require(condition, "the description of a Program node is damaged; rewrite the model again");
}

class Reader {
 public:
  explicit Reader(std::istream& words) : words_(words) {}

  gpu::Subgraph subgraph() {
    check_version(integer());
    for (gpu::Value& each : list(&Reader::value)) graph_.values.push_back(std::move(each));
    graph_.inputs = list(&Reader::id);
    graph_.outputs = list(&Reader::id);
    graph_.nodes = list(&Reader::node);
    check_flow();
    return std::move(graph_);
  }

 private:
  int64_t integer() {
    int64_t number = 0;
    require_whole(bool(words_ >> number));
    return number;
  }

  float real() {
    const auto bits = static_cast<uint32_t>(integer());
    float number = 0;
    std::memcpy(&number, &bits, sizeof number);
    return number;
  }

  std::string string() {
    std::string word;
    require_whole(bool(words_ >> std::quoted(word)));
    return word;
  }

  template <class Item>
  std::vector<Item> list(Item (Reader::*item)()) {
    std::vector<Item> items;
    for (int64_t count = integer(); count > 0; --count) items.push_back((this->*item)());
    return items;
  }

  gpu::ValueId id() {
    const int64_t number = integer();
    require_whole(static_cast<size_t>(number) < graph_.values.size());
    return static_cast<gpu::ValueId>(number);
  }

  gpu::Value value() {
    gpu::Value read;
    read.name = string();
    read.tensor.type = static_cast<DType>(integer());
    read.is_constant = integer();
    const std::vector<int64_t> dims = list(&Reader::integer);
    read.tensor.shape = Shape(dims.data(), dims.size());
    return read;
  }

  gpu::Node node() {
    gpu::Node read;
    read.name = string();
    read.op = string();
    read.inputs = list(&Reader::id);
    read.outputs = list(&Reader::id);
    for (int64_t count = integer(); count > 0; --count) {
      auto& attribute = read.attributes[string()];
      switch (const std::string kind = string(); kind[0]) {
        case 'i': attribute = integer(); break;
        case 'f': attribute = real(); break;
        case 's': attribute = string(); break;
        case 'l': attribute = list(&Reader::integer); break;
        default: require_whole(false);
      }
    }
    return read;
  }

  // Each value is made once, before it is read.
  void check_flow() const {
    std::vector<bool> is_made(graph_.values.size());
    const auto make = [&](gpu::ValueId made) {
      require_whole(!is_made[made]);
      is_made[made] = true;
    };
    make(gpu::kOmitted);
    for (const gpu::ValueId input : graph_.inputs) make(input);
    for (const gpu::ValueId output : graph_.outputs) require_whole(!is_made[output]);
    for (const gpu::Node& each : graph_.nodes) {
      for (const gpu::ValueId input : each.inputs) require_whole(is_made[input]);
      for (const gpu::ValueId output : each.outputs) {
        require_whole(!graph_.values[output].is_constant);
        if (output != gpu::kOmitted) make(output);
      }
    }
    for (const gpu::ValueId output : graph_.outputs) require_whole(is_made[output]);
  }

  std::istream& words_;
  gpu::Subgraph graph_;
};

}  // namespace

gpu::Subgraph read_description(std::istream& words) { return Reader(words).subgraph(); }

}  // namespace kvfuse::ort
