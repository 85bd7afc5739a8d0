// Events, their timing, and waits between streams.
#include <atomic>
#include <memory>

#include "capture.h"
#include "device.h"
#include "waiting.h"

namespace simgpu {
namespace {

// One recording of an event. A wait holds on to it, so recording the event again does not move that wait.
struct Mark {
  std::shared_ptr<Capture> capture;  // if set, the mark only joins streams to this capture, and is never reached
  std::atomic<bool> reached{false};
  Clock::time_point time;
};
using Event = std::shared_ptr<Mark>;

Event* event_of(cudaEvent_t handle) { return reinterpret_cast<Event*>(handle); }
std::shared_ptr<Mark> latest_mark(cudaEvent_t handle) { return std::atomic_load(event_of(handle)); }

cudaError_t check_readable(const std::shared_ptr<Mark>& mark) {
  if (!mark || !mark->capture) return check_unsafe_call();
  invalidate(*mark->capture);
  return status(cudaErrorCapturedEvent);
}

}  // namespace

extern "C" {

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = reinterpret_cast<cudaEvent_t>(new Event), cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event_of(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  auto mark = std::make_shared<Mark>();
  mark->capture = capture_of(stream);
  std::atomic_store(event_of(event), mark);
  if (mark->capture) return join_capture(stream, mark->capture);
  return submit(stream, [mark] {
    mark->time = Clock::now();
    mark->reached = true;
  });
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  auto mark = latest_mark(event);
  if (!mark) return status();
  if (mark->capture) return join_capture(stream, mark->capture);
  return submit(stream, [mark] { poll_until([&] { return mark->reached.load(); }); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  auto context = lock_context();
  auto mark = latest_mark(event);
  if (cudaError_t error = check_readable(mark)) return error;
  return status(!mark || mark->reached ? cudaSuccess : cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  auto mark = latest_mark(event);
  if (cudaError_t error = check_readable(mark)) return error;
  if (mark) wait_for_device([&] { return mark->reached.load(); });
  return status();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  auto from = latest_mark(start), to = latest_mark(end);
  for (auto& mark : {from, to})
    if (cudaError_t error = check_readable(mark)) return error;
  if (!from || !to) return status(cudaErrorInvalidResourceHandle);
  if (!from->reached || !to->reached) return status(cudaErrorNotReady);
  *milliseconds = std::chrono::duration<float, std::milli>(to->time - from->time).count();
  return cudaSuccess;
}

// The driver's calls have the runtime's handles and error numbers.
int cuEventCreate(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
int cuEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecord(event, stream); }
int cuEventQuery(cudaEvent_t event) { return cudaEventQuery(event); }

}  // extern "C"
}  // namespace simgpu
