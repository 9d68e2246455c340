#include "runtime/plan/monokernel.h"

namespace kvfuse::gpu {
namespace {

// With fewer, too few blocks are resident for one to load while another waits.
constexpr int kFewestMultiprocessors = 16;
constexpr int64_t kMostTickets = int64_t{1} << 24;

}  // namespace

std::string Monokernel::reason_to_skip(const Properties& gpu) {
  if (gpu.overlaps_kernels) return "this GPU overlaps separate kernels, which is faster";
  return gpu.multiprocessors < kFewestMultiprocessors ? "too few blocks would be resident" : "";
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
    tickets += launch.grid.x * launch.grid.y;
  }
  return tickets > kMostTickets ? "the step has too many blocks" : "";
}

Owned Monokernel::capture(const std::vector<Recorded>& recorded, const Verdict& verdict,
                          Progress* progress) {
  std::vector<Launch> launches;
  std::vector<int> launch_of_ticket;
  for (const Recorded& one : recorded) {
    Launch launch{one.kernel->number,
                  unsigned(launch_of_ticket.size()),
                  {unsigned(one.grid.x), unsigned(one.grid.y)},
                  {}};
    std::copy(one.argument.begin(), one.argument.end(), launch.argument);
    launch_of_ticket.insert(launch_of_ticket.end(), one.grid.x * one.grid.y, int(launches.size()));
    launches.push_back(launch);
  }
  const auto uploaded = [&](const auto& table) {
    std::shared_ptr<void> memory = device_.allocate(table.size() * sizeof table[0]);
    device_.upload(memory.get(), table.data(), table.size() * sizeof table[0]);
    return memory;
  };
  const auto launch_table = uploaded(launches), ticket_table = uploaded(launch_of_ticket);
  MonokernelParams params{static_cast<Launch*>(launch_table.get()),
                          static_cast<int*>(ticket_table.get()), unsigned(launch_of_ticket.size()),
                          progress, verdict};
  const Grid grid{kMonokernelBlocksEach * device_.properties().multiprocessors};
  const std::shared_ptr<void> graph =
      device_.capture([&] { device_.launch(kernel_, grid, &params); });
  return {graph.get(), [graph, launch_table, ticket_table](void*) {}};
}

}  // namespace kvfuse::gpu
