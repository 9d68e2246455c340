// A projection of more than a few rows on matrix units, in whichever tiles cost least.
#pragma once

#include <optional>

#include "runtime/stages/staged_shape.h"

namespace kvfuse::gpu {

class StagedProduct {
 public:
  StagedProduct(Builder& builder, const Weights& weights, const NormedInput& input,
                const std::string& epilogue)
      : input_(input),
        kernels_(StagedShape::declare_all(builder, weights, "project_staged", "ProjectParams",
                                          weights.arranged_form(epilogue))),
        row_bytes_(kernels_[0].shape.input_row_bytes()),
        finish_(builder.bulk_kernel("finish_stripes", "ProjectParams", epilogue)) {
    if (!input.is_as_read(weights, row_bytes_))
      arrange_ = builder.bulk_kernel("arrange_lines", "ProjectParams", weights.format(),
                                     input.x.type, input.form());
  }

  // Of its only output, which is in float.
  LinesOffer* offer_lines(const std::string& cell) { return &offer_.emplace(LinesOffer{cell}); }

  void take_lines(Builder& builder, const Weights& weights, int fewest_rows, int most_rows) {
    LinesOffer* offer = input_.x.lines_offer;
    if (!arrange_ || !offer || offer->kernel) return;
    if (weights.in_features > tuning_of(builder.properties()).widest_finished_row) return;
    offer->kernel = builder.bulk_kernel("finish_into_lines", "ProjectParams", offer->cell,
                                        weights.format(), input_.form());
    offer->stage = builder.stages.size();
    offer->row_bytes = row_bytes_;
    offer->fewest_rows = fewest_rows, offer->most_rows = most_rows;
    offer->norm = [this] { return input_.params(); };
    taken_ = offer;
  }

  size_t last_scratch_reader() const { return offer_ ? offer_->stage : 0; }

  int64_t scratch_bytes() const {
    const StagedShape::Division& division = cheapest().division;
    return lines_bytes() + aligned(division.partial_bytes) +
           (makes_lines(division.stripes) ? input_.rows() * offer_->row_bytes : 0);
  }

  // Before any kernel of the projection, whichever that is.
  void withdraw_lines() const {
    if (offer_) offer_->lines = nullptr;
  }

  void launch(const Step& step, ProjectParams params, bool is_arranged) const {
    const auto& [kernel, division] = cheapest();
    params.stripes = division.stripes;
    params.sums = step.scratch + lines_bytes();
    if (taken_ && taken_->lines && step.hands_over(input_.x)) {
      params.arranged = taken_->lines;
    } else if (arrange_ && !is_arranged) {
      params.arranged = step.scratch;
      step.launch(arrange_, {params.rows}, params);
    }
    // Whole tiles and cut ones end in different code.
    const int path = 2 * bool(params.stripes.whole_tiles) + bool(params.stripes.cut_tiles);
    step.launch(kernel, {division.blocks}, params, path);
    if (makes_lines(division.stripes)) {
      params.in = offer_->norm();
      params.arranged = offer_->lines =
          step.scratch + lines_bytes() + aligned(division.partial_bytes);
      step.launch(offer_->kernel, {params.rows}, params);
    } else if (division.stripes.cut_tiles) {
      step.launch(finish_, division.finishing, params);
    }
  }

 private:
  struct Choice {
    const Kernel* kernel;
    StagedShape::Division division;
  };

  const Choice& cheapest() const {
    if (chosen_rows_ == input_.rows()) return chosen_;
    Choice best{};
    for (const auto& [shape, kernel] : kernels_) {
      const StagedShape::Division division = shape.divide(input_.rows());
      if (!best.kernel || division.cost < best.division.cost) best = {kernel, division};
    }
    chosen_rows_ = input_.rows();
    return chosen_ = best;
  }

  bool makes_lines(const Stripes& stripes) const {
    return offer_ && offer_->kernel && !stripes.whole_tiles &&
           input_.rows() >= offer_->fewest_rows && input_.rows() <= offer_->most_rows;
  }

  int64_t lines_bytes() const { return arrange_ ? aligned(input_.rows() * row_bytes_) : 0; }

  const NormedInput& input_;
  std::vector<StagedKernel> kernels_;
  int64_t row_bytes_;
  const Kernel *finish_, *arrange_ = nullptr;
  mutable std::optional<LinesOffer> offer_;
  const LinesOffer* taken_ = nullptr;
  mutable Choice chosen_{};
  mutable int64_t chosen_rows_ = -1;
};

}  // namespace kvfuse::gpu
