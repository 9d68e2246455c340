#include "runtime/plan/monokernel.h"

#include "runtime/device/tuning.h"

namespace kvfuse::gpu {
namespace {

constexpr int64_t kMostTickets = int64_t{1} << 24;

// The host's copy stays, as a stream may read it late.
template <class Item>
struct Table {
  std::vector<Item> host;
  Owned memory;

  const Item* upload(Device& device, const Stream& stream) {
    memory = device.allocate(host.size() * sizeof(Item));
    stream.upload(memory.get(), host.data(), host.size() * sizeof(Item));
    return static_cast<Item*>(memory.get());
  }
};

struct Tables {
  Table<Launch> launches;
  Table<int> launch_of_ticket;
};

}  // namespace

std::string Monokernel::reason_to_skip(const Properties& gpu) {
  if (gpu.overlaps_kernels) return "this GPU overlaps separate kernels, which is faster";
  return gpu.multiprocessors < tuning_of(gpu).monokernel_multiprocessors
             ? "too few blocks would be resident"
             : "";
}

Monokernel::Monokernel(Device& device, const std::string& binary)
    : device_(device),
      module_(device.load_module(binary)),
      kernel_(device.find_kernel(module_, "monokernel_0")) {}

std::string Monokernel::reason_to_decline(const std::vector<Recorded>& launches) {
  int64_t tickets = 0;
  for (const Recorded& launch : launches) {
    if (!launch.kernel->is_in_monokernel)
      return "it takes one token of one row, in place, and this step needs " + launch.kernel->name;
    if (!launch.kernel->has_usual_block())
      return launch.kernel->name + " has blocks of its own size";
    tickets += launch.grid.x * launch.grid.y;
  }
  return tickets > kMostTickets ? "the step has too many blocks" : "";
}

Work Monokernel::prepare(const Stream& stream, const std::vector<Recorded>& recorded,
                         const Verdict& verdict, Progress* progress) {
  const auto tables = std::make_shared<Tables>();
  std::vector<Launch>& launches = tables->launches.host;
  std::vector<int>& launch_of_ticket = tables->launch_of_ticket.host;
  for (const Recorded& one : recorded) {
    Launch launch{one.kernel->number,
                  unsigned(launch_of_ticket.size()),
                  {unsigned(one.grid.x), unsigned(one.grid.y)},
                  {}};
    std::copy(one.argument.begin(), one.argument.end(), launch.argument);
    launch_of_ticket.insert(launch_of_ticket.end(), one.grid.x * one.grid.y, int(launches.size()));
    launches.push_back(launch);
  }
  MonokernelParams params{.launches = tables->launches.upload(device_, stream),
                          .launch_of_ticket = tables->launch_of_ticket.upload(device_, stream),
                          .tickets = unsigned(launch_of_ticket.size()),
                          .progress = progress,
                          .verdict = verdict};
  const Properties& gpu = device_.properties();
  const Grid grid{tuning_of(gpu).monokernel_blocks_each * gpu.multiprocessors};
  return [kernel = kernel_, grid, params, tables](const Stream& target) mutable {
    target.launch(kernel, grid, {}, &params);
  };
}

}  // namespace kvfuse::gpu
