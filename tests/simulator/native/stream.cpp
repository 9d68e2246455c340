#include "stream.h"

#include <cstring>
#include <map>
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
bool skips_work = false;

void run_queue(Stream* stream) {
  for (const Work& work : std::exchange(queues[stream], {})) {
    try {
      if (!skips_work) work.run();
    } catch (const std::exception& error) {
      throw std::runtime_error(work.name + ": " + error.what());
    }
  }
}

// It reads its source only when the stream is waited for.
int queue_copy(void* to, const void* from, size_t bytes, Stream* stream,
               std::initializer_list<const void*> on_device) {
  return guarded([&] {
    for (const void* address : on_device) check_range(address, bytes);
    submit(stream, {"copy", [=] { std::memmove(to, from, bytes); }});
  });
}

}  // namespace

void forbid_in_capture(const char* what) {
  if (capturing) throw std::runtime_error(std::string(what) + " during a capture");
}

void submit(Stream* stream, Work work) {
  if (stream && stream == capturing) {
    trace("captured " + work.name);
    stream->captured.push_back(std::move(work));
    return;
  }
  forbid_in_capture("work on another stream");
  trace("launch " + work.name);
  queues[stream].push_back(std::move(work));
}

void drain() {
  for (const auto& [stream, queue] : queues) run_queue(stream);
}

EXPORT void simulator_skip_kernels(int on) { skips_work = on; }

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
  return queue_copy(to, from, bytes, stream, {to});
}

EXPORT int hipMemcpyDtoHAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  return queue_copy(to, from, bytes, stream, {from});
}

EXPORT int hipMemcpyDtoDAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  return queue_copy(to, from, bytes, stream, {to, from});
}

EXPORT int hipMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
  return guarded([&] {
    check_range(to, bytes);
    submit(stream, {"fill", [=] { std::memset(to, value, bytes); }});
  });
}

EXPORT int hipStreamBeginCapture(Stream* stream, int) {
  return guarded([&] {
    require(stream, "the null stream cannot be captured");
    forbid_in_capture("a capture");
    capturing = stream;
  });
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
  return guarded([&] { *executable = new Graph(*graph), ++usage.graphs; });
}

EXPORT int hipGraphLaunch(Graph* executable, Stream* stream) {
  return guarded([&] {
    forbid_in_capture("a graph launch");
    trace("graph_launch");
    for (const Work& work : *executable) {
      trace("replayed " + work.name);
      queues[stream].push_back(work);
    }
  });
}

EXPORT int hipGraphDestroy(Graph* graph) {
  return guarded([&] { delete graph, --usage.graphs; });
}

EXPORT int hipGraphExecDestroy(Graph* executable) { return hipGraphDestroy(executable); }

}  // namespace simulator
