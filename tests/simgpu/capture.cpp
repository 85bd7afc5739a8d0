// Graph capture and replay. A graph is its launches in the order of their calls, which respects every dependency.
#include "capture.h"

#include <algorithm>
#include <set>
#include <thread>
#include <vector>

#include "device.h"
#include "settings.h"

namespace simgpu {

using Graph = std::vector<Launch>;

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  cudaStream_t origin;
  std::set<cudaStream_t> streams;
  std::unique_ptr<Graph> graph = std::make_unique<Graph>();
  bool invalidated = false;
};

namespace {

struct Captures {
  std::recursive_mutex mutex;  // guards the fields of each Capture too
  std::set<std::shared_ptr<Capture>> open;
  unsigned long long begun = 0;
};

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

auto lock_captures() { return std::unique_lock(the<Captures>().mutex); }

// The rule that the runtime's documentation gives under cudaThreadExchangeStreamCaptureMode.
bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id()) return capture.mode != cudaStreamCaptureModeRelaxed;
  return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

cudaError_t invalidate_those(const std::function<bool(const Capture&)>& forbids) {
  auto lock = lock_captures();
  cudaError_t error = cudaSuccess;
  for (auto& capture : the<Captures>().open) {
    if (!forbids(*capture)) continue;
    capture->invalidated = true;
    error = status(cudaErrorStreamCaptureUnsupported);
  }
  return error;
}

}  // namespace

cudaError_t submit_launch(cudaStream_t stream, Launch launch) {
  if (auto lock = lock_captures(); auto capture = capture_of(stream)) {
    if (capture->invalidated) return status(cudaErrorStreamCaptureInvalidated);
    capture->graph->push_back(std::move(launch));
    return status();
  }
  launch(stream_of(stream));
  return status();
}

cudaError_t submit(cudaStream_t stream, Work work) {
  return submit_launch(stream, [work = std::move(work)](Stream& target) { target.enqueue(work); });
}

std::shared_ptr<Capture> capture_of(cudaStream_t stream) {
  auto lock = lock_captures();
  for (auto& capture : the<Captures>().open)
    if (capture->streams.count(stream)) return capture;
  return nullptr;
}

cudaError_t join_capture(cudaStream_t stream, const std::shared_ptr<Capture>& capture) {
  auto lock = lock_captures();
  if (!the<Captures>().open.count(capture)) return status(cudaErrorCapturedEvent);
  capture->streams.insert(stream);
  return status(capture->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}

void invalidate(Capture& capture) {
  auto lock = lock_captures();
  capture.invalidated = true;
}

cudaError_t check_unsafe_call() { return invalidate_those(forbids_unsafe_calls); }

cudaError_t check_unsafe_call(cudaStream_t stream) {
  return invalidate_those([&](auto& capture) { return capture.streams.count(stream) || forbids_unsafe_calls(capture); });
}

cudaError_t check_no_capture() {
  return invalidate_those([](auto&) { return true; });
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  auto lock = lock_captures();
  if (!stream || stream == cudaStreamLegacy) return status(cudaErrorStreamCaptureUnsupported);
  if (capture_of(stream)) return status(cudaErrorIllegalState);
  Capture capture{++the<Captures>().begun, mode, std::this_thread::get_id(), stream, {stream}};
  the<Captures>().open.insert(std::make_shared<Capture>(std::move(capture)));
  return status();
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  auto lock = lock_captures();
  auto capture = capture_of(stream);
  *graph = nullptr;
  if (!capture) return status(cudaErrorIllegalState);
  if (capture->origin != stream) return status(cudaErrorStreamCaptureUnmatched);
  the<Captures>().open.erase(capture);
  if (capture->invalidated) return status(cudaErrorStreamCaptureInvalidated);
  *graph = reinterpret_cast<cudaGraph_t>(capture->graph.release());
  return status();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* state) {
  auto lock = lock_captures();
  auto capture = capture_of(stream);
  *state = !capture               ? cudaStreamCaptureStatusNone
           : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                  : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

// The call has another name in CUDA 12, and one parameter fewer.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* state, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependency_count) {
  auto lock = lock_captures();
  if (auto capture = capture_of(stream)) {
    if (id) *id = capture->id;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture->graph.get());
    if (dependencies) *dependencies = nullptr;
    if (dependency_count) *dependency_count = 0;
  }
  return cudaStreamIsCapturing(stream, state);
}

// What the new NCCL backend ties to a graph's life is never freed here.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t, unsigned, unsigned) {
  return *object = static_cast<cudaUserObject_t>(data), cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }
cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }

// torch asks only for the count, to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->size();
  return status(nodes ? cudaErrorNotSupported : cudaSuccess);
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return status();
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const Launch& launch : *reinterpret_cast<Graph*>(executable))
    if (cudaError_t error = submit_launch(stream, launch)) return error;
  return status();
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete reinterpret_cast<Graph*>(graph), cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete reinterpret_cast<Graph*>(graph), cudaSuccess; }

}  // extern "C"
}  // namespace simgpu
