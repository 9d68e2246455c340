// Fills project_staged's slots. It goes through a block's stretches some steps before the products.
#pragma once

#include "hip/arch/copies.h"
#include "hip/matmul/staging.h"

namespace kvfuse {

// A thread's share of kLines lines of kAcross pieces: the same piece of every few lines.
template <int kLines, int kAcross, int kLoaders>
struct Share {
  static constexpr int kStride = kLoaders / kAcross, kCount = parts_of(kLines, kStride);
  static_assert(kStride % kLineChunks == 0, "all its lines have their pieces in one order");

  static KVFUSE_DEVICE unsigned first() { return threadIdx.x % kLoaders / kAcross; }
  static KVFUSE_DEVICE unsigned piece() { return threadIdx.x % kAcross; }
  static KVFUSE_DEVICE bool has(int n) {
    return kLines % kStride == 0 || first() + n * kStride < kLines;
  }
};

template <class Form, class Shape, class Work>
class Loader {
  using Weights = typename Form::Weights;
  using Slots = StagedSlots<Weights, Shape>;
  using Inputs = Share<Shape::kRows, kLineChunks, Shape::kLoaders>;
  using Codes = Share<Shape::kColumns, Slots::kRuns, Shape::kLoaders>;
  using Sides = Share<Shape::kColumns, 1, Shape::kLoaders>;
  static constexpr int kInputCopies = Inputs::kCount * Slots::kLines;
  static constexpr int kRowChunks = staged_row_chunks(Weights::kIn);

  template <int kWhich>
  struct SideCopies {
    using Side = typename Slots::template Side<kWhich>;
    Copy<Side::kPieceBytes / 4> copies[Sides::kCount][most(Side::kPieces, 1)];

    template <class Visit>
    KVFUSE_DEVICE void each(Side side, Visit visit) {
#pragma unroll
      for (int n = 0; n < Sides::kCount; ++n)
#pragma unroll
        for (int i = 0; i < Side::kPieces; ++i) {
          if (Sides::has(n))
            visit(copies[n][i], side.piece(Sides::first() + n * Sides::kStride, i), side, n, i);
        }
    }
  };

 public:
  KVFUSE_DEVICE Loader(const Work& work, Slots& slots) : work_(work), slots_(slots) {
    begin_stretch();
  }

  KVFUSE_DEVICE bool has_step() const { return step_ != end_step_; }

  KVFUSE_DEVICE void start_weights() {
    if (!has_step()) return;
    const WeightParams& weights = work_.weights();
    const unsigned* run = settled(static_cast<const unsigned*>(weights.data) +
                                  Slots::run_in_row(step_, Codes::piece()) * Weights::kRunWords);
#pragma unroll
    for (int n = 0; n < Codes::kCount; ++n) {
      if (Codes::has(n))
        codes_[n].start(codes(turn_.slot, n), run + Index(code_rows_[n]) * Weights::kRowWords);
    }
    if (!has_new_sides_) return;
    each_side(turn_.sides, [&](auto& copy, auto& to, auto side, int n, int i) {
      copy.start(to, side.source(weights, side_rows_[n], step_, i));
    });
  }

  // A row that the tile lacks keeps whatever was there; its sums are never used.
  KVFUSE_DEVICE void start_inputs() {
    const Packed<4>* from = own_inputs_ + step_ * Shape::kStepChunks;
#pragma unroll
    for (int n = 0; n < kInputCopies; ++n) {
      const int row = n / Slots::kLines * Inputs::kStride, line = n % Slots::kLines;
      if (row < rows_from_own_)
        inputs_[n].start(input(turn_.slot, n), from + row * kRowChunks + line * kLineChunks);
    }
  }

  KVFUSE_DEVICE void advance() {
    landing_ = turn_, lands_sides_ = has_new_sides_;
    constexpr int kLead = kTuning.epilogue_lead_steps;
    if (kLead && end_step_ - step_ == kLead) work_.get_ready(taken_);
    const bool ends_stretch = has_step() && ++step_ == end_step_;
    if (ends_stretch) ++taken_, begin_stretch();
    turn_ = turn_.next(step_, ends_stretch);
    has_new_sides_ = Slots::Turn::has_new_sides(step_, ends_stretch);
  }

  // Of the copies before the last `advance`.
  KVFUSE_DEVICE void land() {
    const int slot = landing_.slot;
#pragma unroll
    for (int n = 0; n < Codes::kCount; ++n) {
      if (Codes::has(n)) codes_[n].land(codes(slot, n));
    }
    if (lands_sides_)
      each_side(landing_.sides, [](auto& copy, auto& to, auto, int, int) { copy.land(to); });
#pragma unroll
    for (int n = 0; n < kInputCopies; ++n) {
      if (Inputs::has(n / Slots::kLines)) inputs_[n].land(input(slot, n));
    }
  }

 private:
  KVFUSE_DEVICE void begin_stretch() {
    const Stretch stretch = work_.stretch(taken_);
#pragma unroll
    for (int n = 0; n < Codes::kCount; ++n)
      code_rows_[n] = weight_row<Form, Shape>(stretch, Codes::first() + n * Codes::kStride);
#pragma unroll
    for (int n = 0; n < Sides::kCount; ++n)
      side_rows_[n] = weight_row<Form, Shape>(stretch, Sides::first() + n * Sides::kStride);
    const int row = stretch.first_row + Inputs::first();
    own_inputs_ =
        static_cast<const Packed<4>*>(work_.inputs()) + Index(row) * kRowChunks + Inputs::piece();
    step_ = stretch.step, end_step_ = stretch.end_step;
    rows_from_own_ = has_step() ? stretch.end_row - row : 0;
  }

  KVFUSE_DEVICE Packed<4>& input(int slot, int n) const {
    Packed<4>* first = &slots_.inputs[slot][n % Slots::kLines].at(Inputs::first(), Inputs::piece());
    return first[n / Slots::kLines * Shape::kLoaders];
  }

  KVFUSE_DEVICE typename Slots::Codes& codes(int slot, int n) const {
    return (&slots_.codes(slot, Codes::first(), Codes::piece()))[n * Shape::kLoaders];
  }

  template <class Visit>
  KVFUSE_DEVICE void each_side(int slot, Visit visit) {
    scales_.each(slots_.template side<0>(slot), visit);
    zero_points_.each(slots_.template side<1>(slot), visit);
  }

  const Work& work_;
  Slots& slots_;
  unsigned code_rows_[Codes::kCount], side_rows_[Sides::kCount];
  const Packed<4>* own_inputs_;
  int step_, end_step_, rows_from_own_, taken_ = 0;
  typename Slots::Turn turn_, landing_;
  bool has_new_sides_ = true, lands_sides_ = false;
  Copy<Weights::kRunWords, true> codes_[Codes::kCount] = {};
  SideCopies<0> scales_ = {};
  SideCopies<1> zero_points_ = {};
  Copy<4> inputs_[kInputCopies] = {};
};

// Keeps the loader kLead steps before the products. At each `meet`, the next step has come, and the
// oldest slot is free.
template <class Form, class Shape, class Work, int kLead>
class Pipeline {
  static_assert(kCopiesAlone ? kLead >= 2 : kLead == 2, "registers hold one step's copies");
  using Slots = StagedSlots<typename Form::Weights, Shape>;
  static constexpr bool kStartsEarly = kCopiesAlone && Work::kIsKnownEarly;

 public:
  // It awaits the inputs, and the first step.
  KVFUSE_DEVICE Pipeline(const Work& work, Slots& slots) : loader_(awaited(work, slots), slots) {
#pragma unroll 1
    for (int n = 0; n < kLead; ++n) {
      if (n) loader_.land();
      fill(!kStartsEarly);
    }
    await_copies<kLead - 1>(), publish_tiles(), meet_others();
  }

  KVFUSE_DEVICE bool is_loading() const { return loader_.has_step(); }
  KVFUSE_DEVICE bool has_steps() const { return steps_; }
  KVFUSE_DEVICE void meet() {
    loader_.land(), await_copies<kLead - 2>(), publish_tiles(), meet_others();
    --steps_;
  }
  KVFUSE_DEVICE void fill(bool with_weights = true) {
    steps_ += loader_.has_step();
    loader_.start_inputs();
    if (with_weights) loader_.start_weights();
    group_copies(), loader_.advance();
  }

  static KVFUSE_DEVICE void meet_others() { __syncthreads(); }

 private:
  static KVFUSE_DEVICE const Work& awaited(const Work& work, Slots& slots) {
    if constexpr (kStartsEarly) {
      Loader<Form, Shape, Work> early(work, slots);
#pragma unroll 1
      for (int n = 0; n < kLead; ++n) {
        early.start_weights(), early.advance();
      }
    }
    await_inputs();
    return work;
  }

  Loader<Form, Shape, Work> loader_;
  int steps_ = 0;  // loaded, and not yet begun
};

}  // namespace kvfuse
