#include "runtime/trust/chain.h"

namespace kvfuse::gpu {
namespace {

constexpr int kBlocks = 2, kStride = 64;
constexpr size_t kFewestLinks = 256;
constexpr int kFed = 2;  // after the two parts that the links take turns to write

}  // namespace

Chain::Chain(Device& device, const Builder& plan)
    : device_(device),
      kernel_(*plan.chain),
      links_(unsigned(std::max(kFewestLinks, 2 * plan.stages.size()))),
      memory_(device.allocate((kFed + 1) * kStride * sizeof(unsigned))) {}

unsigned* Chain::part(int index) const {
  return static_cast<unsigned*>(memory_.get()) + index * kStride;
}

void Chain::launch(const Stream& target) const {
  for (unsigned link = 0; link < links_; ++link) {
    ChainParams params{
        .before = part(link % 2), .fed = part(kFed), .after = part(1 - link % 2), .link = link};
    target.launch(kernel_.handle, {kBlocks}, kernel_.block(), &params);
  }
}

std::string Chain::mistake_of(const Work& work, int runs) {
  for (int run = 0; run < runs; ++run) {
    fed_ += 0x9E3779B9;
    std::array<unsigned, kBlocks> right{fed_, ~fed_}, result{};
    device_.upload(part(0), right.data(), sizeof right);
    device_.upload(part(kFed), &fed_, sizeof fed_);
    work(device_.stream());
    device_.download(result.data(), part(0), sizeof result);
    for (unsigned link = 0; link < links_; ++link)
      right = {chained(right[1], fed_, link), chained(right[0], fed_, link)};
    if (result != right) return text("a chain of ", links_, " kernels gives a wrong number");
  }
  return "";
}

}  // namespace kvfuse::gpu
