#include "cpu/kernels.h"

namespace kvfuse::cpu {

void locate(const LocateArguments& arguments) {
  const StepSizes& step = arguments.step;
  const int64_t* ids = arguments.position_ids;
  const bool counts_up =
      arguments.prompt_from_first && step.is_prompt() && !arguments.rows.query_seqlens;
  for (int row = 0; row < arguments.batch; ++row) {
    const int64_t* mask = arguments.mask ? arguments.mask + row * step.total_length : nullptr;
    const bool counts = mask && arguments.mask_counts;
    int64_t ones = 0, end_of_ones = 0;
    for (int64_t slot = 0; counts && slot < step.total_length; ++slot) {
      if (mask[slot]) ++ones, end_of_ones = slot + 1;
    }
    const int64_t given = counts              ? ones
                          : arguments.seqlens ? arguments.seqlens[row] + 1LL
                                              : step.total_length;
    const auto [span, fault] = place_row(step, arguments.rows, row, given);
    raise_if(fault);
    const int64_t total = span.total;
    if (counts) raise_if(check_counted_mask(step, row, ones, mask[0] != 0, end_of_ones));
    raise_if(check_bias(row, total, arguments.bias_width));
    arguments.spans[row] = span;

    for (int64_t token = 0, at = row * step.tokens; token < step.tokens; ++token, ++at) {
      const int64_t position = !ids        ? position_of(span, token)
                               : counts_up ? count_up(ids[0], token)
                                           : ids[at];
      if (arguments.position_limit)
        raise_if(check_position(row, total, position, *arguments.position_limit));
      arguments.positions[at] = position;
    }
    bool* occupied = arguments.occupied + row * step.capacity();
    for (int64_t slot = 0; slot < total; ++slot) occupied[slot] = !mask || counts || mask[slot];
    std::fill(occupied + total, occupied + step.capacity(), false);
  }
}

}  // namespace kvfuse::cpu
