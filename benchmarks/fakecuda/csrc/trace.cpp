#include "trace.h"

#include <Python.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <pthread.h>
#include <atomic>
#include <mutex>

namespace fakecuda::trace {
namespace {

double cpu_seconds(clockid_t clock = CLOCK_THREAD_CPUTIME_ID) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Whether this thread has been called from Python code, and so competes for the GIL.
bool is_in_python() {
  const PyThreadState* state = PyGILState_GetThisThreadState();
#if PY_VERSION_HEX >= 0x030D0000
  return state && state->current_frame;
#elif PY_VERSION_HEX >= 0x030B0000
  return state && state->cframe->current_frame;
#else
  return state && state->frame;
#endif
}

struct Thread {
  int number = -1; // in the order of the threads' first requests
  int trace = 0; // the trace in which it got that number
  int depth = 0; // of nested requests
  double mark = 0; // its CPU clock when it last left the rig
  double spent = 0; // host time since its last entry
};

thread_local Thread self;
std::atomic<bool> is_on{false};
std::atomic<bool> dry_run{false};

struct Log {
  std::mutex mutex;
  std::vector<Entry> entries;
  int trace = 0; // how many have been started
  int threads = 0;
  Thread* first = nullptr; // thread 0
  clockid_t first_clock;
  bool first_is_running = true;
};

Log& log = *new Log; // never destroyed: tensors outlive static destructors

} // namespace

void start(bool dry) {
  std::lock_guard lock(log.mutex);
  TORCH_CHECK(!is_on, "fakecuda is tracing already");
  log.entries.clear();
  self = {.number = 0, .trace = ++log.trace, .mark = cpu_seconds()};
  log.threads = 1;
  log.first = &self;
  log.first_is_running = true;
  pthread_getcpuclockid(pthread_self(), &log.first_clock);
  dry_run = dry;
  is_on = true;
}

std::vector<Entry> stop() {
  Request().note("host", "", {});
  std::lock_guard lock(log.mutex);
  dry_run = false;
  is_on = false;
  return std::move(log.entries);
}

bool is_dry() {
  return dry_run;
}

Queue queue_of(c10::Stream stream) {
  return {stream.device_index(), stream.id()};
}

Queue current_queue(c10::Device device) {
  return queue_of(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device));
}

Access access_to(const at::Tensor& tensor, bool written) {
  const int64_t size = tensor.element_size();
  const int64_t begin = tensor.storage_offset() * size;
  int64_t span = 1; // elements from the first to the last
  int64_t distinct = 1; // an expanded axis repeats its elements
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    span += (tensor.size(axis) - 1) * tensor.stride(axis);
    if (tensor.stride(axis)) distinct *= tensor.size(axis);
  }
  if (!tensor.numel()) span = distinct = 0;
  const auto allocation = reinterpret_cast<uintptr_t>(tensor.is_cuda() ? tensor.storage().data() : nullptr);
  return {allocation, begin, begin + span * size, written, tensor.sizes().vec(), size, distinct * size};
}

Request::Request() : recorded_(!self.depth && is_on) {
  if (recorded_) {
    const double now = cpu_seconds();
    std::lock_guard lock(log.mutex);
    if (self.trace != log.trace) self = {.number = log.threads++, .trace = log.trace, .mark = now};
    self.spent += now - self.mark;
  }
  ++self.depth;
}

Request::~Request() {
  if (recorded_) self.mark = cpu_seconds();
  --self.depth;
}

void Request::note(std::string kind, std::string name, std::vector<Queue> queues,
                   std::vector<Access> accesses, int64_t number) const {
  if (!recorded_) return;
  std::lock_guard lock(log.mutex);
  // What thread 0 did before it handed over to another counts before the other's work, not after it.
  if (self.number != 0 && log.first_is_running && !log.first->depth) {
    const double now = cpu_seconds(log.first_clock);
    const double mark = std::exchange(log.first->mark, now);
    const double seconds = std::exchange(log.first->spent, 0) + now - mark;
    log.entries.emplace_back("host", "", 0, seconds, true, std::vector<Queue>(), std::vector<Access>(), 0);
  }
  log.first_is_running = self.number == 0;
  log.entries.emplace_back(std::move(kind), std::move(name), self.number, std::exchange(self.spent, 0),
                           is_in_python(), std::move(queues), std::move(accesses), number);
}

void note_memory(const char* kind, const void* allocation, Queue queue) {
  if (!is_on || !allocation) return;
  std::lock_guard lock(log.mutex);
  log.entries.emplace_back(kind, "", -1, 0, false, std::vector{queue}, std::vector<Access>(),
                           reinterpret_cast<int64_t>(allocation));
}

} // namespace fakecuda::trace
