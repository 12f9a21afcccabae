// A record of what the host asks of the devices: launches, copies, events, waits and allocations.
// python/fakecuda/_entries.py says what each field means.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <tuple>
#include <vector>

namespace fakecuda::trace {

using Queue = std::pair<int, int64_t>; // a device and one of its streams

// (allocation, first byte, end byte, is written, shape, bytes per element, bytes touched)
using Access = std::tuple<uintptr_t, int64_t, int64_t, bool, std::vector<int64_t>, int64_t, int64_t>;

// (kind, name, thread, host seconds since that thread's last entry, inside Python, queues, accesses, number)
using Entry = std::tuple<std::string, std::string, int, double, bool, std::vector<Queue>,
                         std::vector<Access>, int64_t>;

// The calling thread becomes thread 0. In a dry trace, large floating-point kernels compute nothing.
void start(bool dry);
std::vector<Entry> stop();
bool is_dry();

Queue queue_of(c10::Stream stream);
Queue current_queue(c10::Device device);
Access access_to(const at::Tensor& tensor, bool written);

// One request to the devices. The time that the rig spends on it is not the host's, and
// whatever the rig calls meanwhile is a part of it and gets no entry of its own.
class Request {
 public:
  Request();
  ~Request();
  explicit operator bool() const { return recorded_; }
  void note(std::string kind, std::string name, std::vector<Queue> queues,
            std::vector<Access> accesses = {}, int64_t number = 0) const;

 private:
  bool recorded_;
};

// "allocate", "free" or "lend" (record_stream). These have entries inside a request too.
void note_memory(const char* kind, const void* allocation, Queue queue);

} // namespace fakecuda::trace
