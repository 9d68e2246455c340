// The sizes of a kernel that takes each of a few tokens by itself.
#pragma once

#include "runtime/stages/project_shapes.h"

namespace kvfuse::gpu {

// A kernel with a row of the grid for each choice, token or group.
struct RowKernel {
  const Kernel* kernel;
  int64_t blocks;  // of a row
};

// Each size fills the GPU with so many tokens' blocks. More tokens take several rounds.
class TokenKernels {
 public:
  // `shape_of(tokens)` gives a StreamShape, and `kernel_of` declares the kernel for its form.
  template <class ShapeOf, class KernelOf>
  void declare(const Builder& builder, ShapeOf shape_of, KernelOf kernel_of) {
    for (int tokens = 1; tokens <= tuning_of(builder.properties()).choosing_tokens; ++tokens) {
      const StreamShape shape = shape_of(tokens);
      if (!shape.fits(builder.properties())) continue;
      Kernel* kernel = kernel_of(shape.form());
      if (!empty() && kernel != sizes_.back().row.kernel)
        kernel->is_on_demand = true, kernel->is_in_monokernel = false;
      add({shape.sized(kernel), shape.blocks}, tokens);
    }
  }

  void add(RowKernel row, int tokens) { sizes_.push_back({row, tokens}); }
  bool empty() const { return sizes_.empty(); }

  // A round takes as long full or not, and to begin and end it costs a third of a token.
  const RowKernel& best_for(int64_t tokens) const {
    const auto cost = [&](const Size& size) {
      return ceil_div(tokens, size.tokens) * (3 * size.tokens + 1);
    };
    const auto is_cheaper = [&](const Size& a, const Size& b) { return cost(a) < cost(b); };
    return std::min_element(sizes_.begin(), sizes_.end(), is_cheaper)->row;
  }

 private:
  struct Size {
    RowKernel row;
    int tokens;
  };

  std::vector<Size> sizes_;
};

}  // namespace kvfuse::gpu
