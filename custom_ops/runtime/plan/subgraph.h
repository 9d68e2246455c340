// The nodes that the provider claims, free of ORT's types.
#pragma once

#include <map>
#include <variant>

#include "shared/contracts.h"

namespace kvfuse::gpu {

using ValueId = int;
constexpr ValueId kOmitted = 0;

struct Value {
  std::string name;
  Tensor tensor;  // a type; for a constant also a shape and, when compiling, its data on the host
  bool is_constant = false;
  void* on_device = nullptr;  // a constant's data instead, if a host has uploaded it and keeps it
};

struct Node : Attributes {
  int64_t integer(const char* key) const override { return attribute<int64_t>(key); }
  float real(const char* key) const override { return attribute<float>(key); }
  std::string string(const char* key) const { return attribute<std::string>(key); }
  std::vector<int64_t> integers(const char* key) const {
    return attribute<std::vector<int64_t>>(key);
  }
  ValueId input(size_t index) const { return index < inputs.size() ? inputs[index] : kOmitted; }

  template <class T>
  T attribute(const char* key) const {
    const auto found = attributes.find(key);
    require(found != attributes.end() && std::holds_alternative<T>(found->second), op,
            " lacks the attribute ", key);
    return std::get<T>(found->second);
  }

  std::string name, op;
  std::vector<ValueId> inputs, outputs;
  std::map<std::string, std::variant<int64_t, float, std::string, std::vector<int64_t>>> attributes;
};

struct Subgraph {
  std::vector<Value> values{1};  // the first is kOmitted
  std::vector<Node> nodes;       // in an order that can run
  std::vector<ValueId> inputs, outputs;
};

}  // namespace kvfuse::gpu
