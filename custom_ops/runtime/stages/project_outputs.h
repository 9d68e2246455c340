// A projection's outputs, through its bias and the Pointwise nodes that were folded into it.
#pragma once

#include <optional>

#include "runtime/stages/sink.h"

namespace kvfuse::gpu {

class ProjectOutputs {
 public:
  ProjectOutputs(Builder& builder, const Fusion& fusion, std::vector<int64_t> widths, DType bias)
      : widths_(std::move(widths)) {
    const std::vector<ValueId>& outputs = fusion.producer->outputs;
    const auto add_part = [&](size_t part, const std::vector<ValueId>& made) {
      const Sink& sink = sinks_.emplace_back(builder, made, fusion.tails[part], !fusion.append);
      return Builder::instance("Part", static_cast<int>(widths_[part]), sink.form());
    };
    if (fusion.is_gate()) {
      require(widths_[0] == widths_[1], "a Pointwise reads two outputs of different widths");
      epilogue_ = Builder::instance("GateEpilogue", bias, add_part(0, outputs));
      return;
    }
    std::vector<std::string> parts;
    for (size_t part = 0; part < outputs.size(); ++part)
      parts.push_back(add_part(part, {outputs[part]}));
    cell_ = Builder::instance("Cell", bias, parts);
    epilogue_ = Builder::instance("StoreEpilogue", cell_);
  }

  // The kernels' epilogue that stores them, and the Cell for one that does something else.
  const std::string& epilogue() const { return epilogue_; }
  const std::string& cell() const { return cell_; }

  // Whether they are just the sums, in that type.
  bool are_plain(DType type) const {
    return widths_.size() == 1 && !sinks_[0].has_formula() && sinks_[0].output().type == type;
  }

  // The only output, if it has that type.
  std::optional<ValueId> only_result(const Builder& builder, DType type) const {
    if (sinks_.size() > 1 || sinks_[0].output().type != type) return {};
    return static_cast<ValueId>(&sinks_[0].output() - builder.operands.data());
  }

  // Each has its own width for the last axis of `rows`.
  void infer(const Shape& rows) {
    for (size_t part = 0; part < sinks_.size(); ++part)
      sinks_[part].infer(rows.with(rows.rank() - 1, widths_[part]));
  }

  void describe(SinkParams* to) const {
    for (const Sink& sink : sinks_) *to++ = sink.params();
  }

 private:
  std::vector<int64_t> widths_;
  std::vector<Sink> sinks_;
  std::string cell_, epilogue_;
};

}  // namespace kvfuse::gpu
