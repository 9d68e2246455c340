#include "stream.h"

#include <cstring>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "api.h"
#include "memory.h"

namespace simulator {

using Graph = std::vector<Work>;

struct Stream {
  Graph captured;
};

namespace {

auto& queues = immortal<std::map<Stream*, Graph>>();
thread_local Stream* capturing;
bool skips_work = false, refuses_captures = false;
struct Planted {
  std::string lost, skewed;  // kernel functions
  int delay_milliseconds = 0;
};
Planted& planted = immortal<Planted>();

// As faults.py lists them.
enum ReplayFault { kNone, kLosesLastNode, kOvertakesCopies, kLosesLateNodes };
int replay_fault = kNone;
constexpr size_t kFirstLateNode = 200;

void run_kernel(const Work& work) {
  const std::string function = function_of(work.name);
  if (skips_work || function == planted.lost) return;
  if (planted.delay_milliseconds && function != "chain")
    std::this_thread::sleep_for(std::chrono::milliseconds(planted.delay_milliseconds));
  function == planted.skewed ? skew_changes(work.run) : work.run();
}

void run_queue(Stream* stream) {
  for (const Work& work : std::exchange(queues[stream], {})) {
    try {
      work.is_kernel ? run_kernel(work) : work.run();
    } catch (const std::exception& error) {
      throw std::runtime_error(work.name + ": " + error.what());
    }
  }
}

// It reads its source only when the stream is waited for.
int queue_copy(const char* direction, void* to, const void* from, size_t bytes, Stream* stream,
               std::initializer_list<const void*> on_device) {
  return guarded([&] {
    for (const void* address : on_device) check_range(address, bytes);
    submit(stream, {"copy", [=] { std::memmove(to, from, bytes); }, false},
           direction + (' ' + std::to_string(bytes)));
  });
}

}  // namespace

std::string function_of(const std::string& name) {
  const size_t last = name.find_last_not_of("0123456789");
  return name.substr(0, name[last] == '_' ? last : name.npos);
}

void forbid_in_capture(const char* what) {
  if (capturing) throw std::runtime_error(std::string(what) + " during a capture");
}

void submit(Stream* stream, Work work, const std::string& event) {
  if (stream && stream == capturing) {
    trace("captured " + work.name);
    stream->captured.push_back(std::move(work));
    return;
  }
  forbid_in_capture("work on another stream");
  if (!stream) trace("null_stream");
  trace(event.empty() ? "launch " + work.name : event);
  queues[stream].push_back(std::move(work));
}

void drain() {
  for (const auto& [stream, queue] : queues) run_queue(stream);
}

EXPORT void simulator_skip_kernels(int on) { skips_work = on; }
EXPORT void simulator_lose_kernel(const char* function) { planted.lost = function ? function : ""; }
EXPORT void simulator_skew_kernel(const char* function) {
  planted.skewed = function ? function : "";
}
EXPORT void simulator_slow_launches(int milliseconds) { planted.delay_milliseconds = milliseconds; }
EXPORT void simulator_refuse_captures(int on) { refuses_captures = on; }
EXPORT void simulator_spoil_replays(int fault) { replay_fault = fault; }

EXPORT int hipStreamCreateWithFlags(Stream** stream, unsigned) {
  return guarded([&] { *stream = new Stream; });
}

EXPORT int hipStreamDestroy(Stream* stream) {
  return guarded([&] { run_queue(stream), queues.erase(stream), delete stream; });
}

EXPORT int hipStreamSynchronize(Stream* stream) {
  return guarded([&] {
    forbid_in_capture("a synchronisation");
    trace("synchronise");
    run_queue(stream);
    if (!skips_work) check_guard_zones();
  });
}

EXPORT int hipMemcpyHtoDAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  return queue_copy("host_to_device", to, from, bytes, stream, {to});
}

EXPORT int hipMemcpyDtoHAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  return queue_copy("device_to_host", to, from, bytes, stream, {from});
}

EXPORT int hipMemcpyDtoDAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  return queue_copy("device_to_device", to, from, bytes, stream, {to, from});
}

EXPORT int hipMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
  return guarded([&] {
    check_range(to, bytes);
    submit(stream, {"fill", [=] { std::memset(to, value, bytes); }, false},
           "fill " + std::to_string(bytes));
  });
}

EXPORT int hipStreamBeginCapture(Stream* stream, int) {
  return guarded([&] {
    require(stream, "the null stream cannot be captured");
    forbid_in_capture("a capture");
    capturing = stream;
  });
}

EXPORT int hipStreamIsCapturing(Stream* stream, int* status) {
  return guarded([&] { *status = stream && stream == capturing; });
}

EXPORT int hipStreamEndCapture(Stream* stream, Graph** graph) {
  return guarded([&] {
    require(stream && stream == capturing, "the stream is not capturing");
    capturing = nullptr;
    *graph = new Graph(std::exchange(stream->captured, {}));
    ++usage.graphs;
  });
}

EXPORT int hipGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
  if (refuses_captures) return kOutOfMemory;
  return guarded([&] { *executable = new Graph(*graph), ++usage.graphs; });
}

EXPORT int hipGraphLaunch(Graph* executable, Stream* stream) {
  return guarded([&] {
    forbid_in_capture("a graph launch");
    if (!stream) trace("null_stream");
    trace("graph_launch");
    Graph nodes = *executable, &queue = queues[stream];
    for (const Work& work : nodes) trace("replayed " + work.name);
    if (replay_fault == kLosesLastNode && !nodes.empty()) nodes.pop_back();
    if (replay_fault == kLosesLateNodes) nodes.resize(std::min(nodes.size(), kFirstLateNode));
    auto place = queue.end();
    while (replay_fault == kOvertakesCopies && place != queue.begin() && place[-1].name == "copy")
      --place;
    queue.insert(place, nodes.begin(), nodes.end());
  });
}

EXPORT int hipGraphDestroy(Graph* graph) {
  return guarded([&] { delete graph, --usage.graphs; });
}

EXPORT int hipGraphExecDestroy(Graph* executable) { return hipGraphDestroy(executable); }

}  // namespace simulator
