#include "stream.h"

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

Graph& queue = immortal<Graph>();
thread_local Stream* capturing;
bool skips_work = false;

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
  queue.push_back(std::move(work));
}

void drain() {
  for (const Work& work : std::exchange(queue, {})) {
    try {
      if (!skips_work) work.run();
    } catch (const std::exception& error) {
      throw std::runtime_error(work.name + ": " + error.what());
    }
  }
}

EXPORT void simulator_skip_kernels(int on) { skips_work = on; }

EXPORT int hipStreamCreateWithFlags(Stream** stream, unsigned) {
  return guarded([&] { *stream = new Stream; });
}

EXPORT int hipStreamDestroy(Stream* stream) {
  return guarded([&] { delete stream; });
}

EXPORT int hipStreamSynchronize(Stream*) {
  return guarded([] {
    forbid_in_capture("a synchronisation");
    trace("synchronise");
    drain();
    if (!skips_work) check_guard_zones();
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

EXPORT int hipGraphLaunch(Graph* executable, Stream*) {
  return guarded([&] {
    forbid_in_capture("a graph launch");
    trace("graph_launch");
    for (const Work& work : *executable) {
      trace("replayed " + work.name);
      queue.push_back(work);
    }
  });
}

EXPORT int hipGraphDestroy(Graph* graph) {
  return guarded([&] { delete graph, --usage.graphs; });
}

EXPORT int hipGraphExecDestroy(Graph* executable) { return hipGraphDestroy(executable); }

}  // namespace simulator
