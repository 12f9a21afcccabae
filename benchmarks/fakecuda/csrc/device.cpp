// What libc10_cuda and libtorch_cuda would register: an allocator, a device
// guard, generators and the CUDA hooks. PyTorch looks the hooks up once, while
// torch._C initialises, so this library has to be loaded before that.
#include "device.h"
#include "trace.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <pthread.h>
#include <chrono>
#include <cstring>
#include <mutex>
#include <set>
#include <sstream>

namespace fakecuda {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// ---- Devices ---------------------------------------------------------------

thread_local DeviceIndex current = 0;
thread_local c10::StreamId current_stream[kMaxDevices] = {};
std::atomic<int> frozen_count{-1}; // set when CUDA is initialised

// FAKECUDA_DEVICES, narrowed by CUDA_VISIBLE_DEVICES (numeric entries only).
int device_count() {
  if (frozen_count >= 0) return frozen_count;
  const char* wanted = getenv("FAKECUDA_DEVICES");
  const int installed = std::clamp(wanted ? atoi(wanted) : 2, 0, kMaxDevices);
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return installed;
  std::set<int> seen;
  std::istringstream entries(visible);
  int index;
  while (entries >> index && index >= 0 && index < installed) {
    if (!seen.insert(index).second) return 0; // as with CUDA, a repeated id hides all devices
    entries.ignore(); // the comma
  }
  return seen.size();
}

// Resolves "-1" to the current device and rejects devices that do not exist.
DeviceIndex checked(DeviceIndex index) {
  if (index < 0) index = current;
  TORCH_CHECK(index < device_count(), "CUDA error: invalid device ordinal");
  return index;
}

// ---- Memory ----------------------------------------------------------------

constexpr int kPinned = kMaxDevices; // the ledger's slot for pinned host memory

// Sizes and owners live in a table, not in the DataPtr's context, because
// copy-on-write (torch._lazy_clone) requires that context == data.
struct Ledger {
  struct Block {
    size_t bytes;
    int owner;
  };
  std::mutex mutex;
  std::map<const void*, Block> blocks;
  c10::CachingAllocator::Stat bytes[kMaxDevices + 1];
  c10::CachingAllocator::Stat count[kMaxDevices + 1];
  Traffic traffic;

  Ledger() { // a forked DataLoader worker must not inherit a held lock
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] { get().mutex.unlock(); });
  }

  static Ledger& get() { // never destroyed: tensors outlive static destructors
    static auto* ledger = new Ledger;
    return *ledger;
  }

  c10::DataPtr track(void* data, size_t size, int owner) {
    if (data) {
      std::lock_guard lock(mutex);
      blocks[data] = {size, owner};
      bytes[owner].increase(size);
      count[owner].increase(1);
    }
    if (owner != kPinned) trace::note_memory("allocate", data, {owner, current_stream[owner]});
    return {data, data, &release, owner == kPinned ? Device(c10::kCPU) : cuda(owner)};
  }

  static void release(void* data) {
    if (!data) return;
    const trace::Request not_the_hosts_time;
    trace::note_memory("free", data, {});
    auto& self = get();
    {
      std::lock_guard lock(self.mutex);
      const Block block = self.blocks.extract(data).mapped();
      self.bytes[block.owner].decrease(block.bytes);
      self.count[block.owner].decrease(1);
    }
    c10::free_cpu(data);
  }

  // The owner of the block that contains `data`, or -1.
  int owner_of(const void* data) {
    std::lock_guard lock(mutex);
    auto it = blocks.upper_bound(data);
    if (it == blocks.begin()) return -1;
    --it;
    return data < static_cast<const char*>(it->first) + it->second.bytes ? it->second.owner : -1;
  }
};

struct Allocator final : c10::DeviceAllocator {
  const bool pinned;
  explicit Allocator(bool pinned) : pinned(pinned) {}

  c10::DataPtr allocate(size_t size) override {
    const trace::Request not_the_hosts_time;
    return Ledger::get().track(c10::alloc_cpu(size), size, pinned ? kPinned : current);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &Ledger::release; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& block, Stream stream) override {
    trace::note_memory("lend", block.get(), trace::queue_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    index = checked(index);
    auto& ledger = Ledger::get();
    std::lock_guard lock(ledger.mutex);
    c10::CachingDeviceAllocator::DeviceStats stats; // slot 0 is the "all" pool
    stats.allocation[0] = stats.active[0] = ledger.count[index];
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = ledger.bytes[index];
    stats.active_bytes[0] = stats.requested_bytes[0] = ledger.bytes[index];
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex index) override {
    reset(index, &c10::CachingAllocator::Stat::reset_accumulated);
  }
  void resetPeakStats(DeviceIndex index) override {
    reset(index, &c10::CachingAllocator::Stat::reset_peak);
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    return {kBytesPerDevice - getDeviceStats(index).allocated_bytes[0].current, kBytesPerDevice};
  }

  static void reset(DeviceIndex index, void (c10::CachingAllocator::Stat::*what)()) {
    index = checked(index);
    auto& ledger = Ledger::get();
    std::lock_guard lock(ledger.mutex);
    (ledger.bytes[index].*what)();
    (ledger.count[index].*what)();
  }
};

// ---- Device guard, streams, events -------------------------------------------

// Kernels run synchronously, so a stream is only an id and an event a timestamp. Both go into the trace.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return cuda(current); }
  void setDevice(Device device) const override { current = checked(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return cuda(std::exchange(current, checked(device.index())));
  }

  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, cuda(checked(device.index())), id);
  }
  Stream getStream(Device device) const override {
    return stream(device, current_stream[checked(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> last{0};
    return stream(device, ++last);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    auto& slot = current_stream[checked(next.device_index())];
    return stream(next.device(), std::exchange(slot, next.id()));
  }
  bool queryStream(const Stream& own) const override {
    synchronizeStream(own);
    return true;
  }
  void synchronizeStream(const Stream& own) const override {
    trace::Request().note("synchronize", "stream", {trace::queue_of(own)});
  }
  void synchronizeDevice(DeviceIndex index) const override {
    trace::Request().note("synchronize", "device", {}, {}, checked(index));
  }
  void recordDataPtrOnStream(const c10::DataPtr& block, const Stream& own) const override {
    allocator()->recordStream(block, own);
  }

  void record(void** event, const Stream& own, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock::time_point;
    *static_cast<Clock::time_point*>(*event) = Clock::now();
    trace::Request().note("record", "", {trace::queue_of(own)}, {}, reinterpret_cast<int64_t>(*event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void block(void* event, const Stream& own) const override {
    trace::Request().note("wait", "", {trace::queue_of(own)}, {}, reinterpret_cast<int64_t>(event));
  }
  bool queryEvent(void* event) const override { // always done, so the trace has to wait for it
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    trace::Request().note("synchronize", "event", {}, {}, reinterpret_cast<int64_t>(event));
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto span = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(span).count();
  }
};

// ---- Random numbers ----------------------------------------------------------

// A CPU generator that says it lives on a CUDA device.
struct Generator final : c10::GeneratorImpl {
  at::Generator host;
  Generator(DeviceIndex index, at::Generator host)
      : GeneratorImpl(cuda(index), c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        host(std::move(host)) {}
  c10::GeneratorImpl& inner() const { return *host.unsafeGetGeneratorImpl(); }

  void set_current_seed(uint64_t seed) override { inner().set_current_seed(seed); }
  uint64_t current_seed() const override { return inner().current_seed(); }
  uint64_t seed() override { return inner().seed(); }
  void set_offset(uint64_t offset) override { inner().set_offset(offset); }
  uint64_t get_offset() const override { return inner().get_offset(); }
  void set_state(const c10::TensorImpl& state) override { inner().set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner().get_state(); }
  Generator* clone_impl() const override { return new Generator(device_.index(), host.clone()); }
};

// ---- Hooks -------------------------------------------------------------------

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override {
    TORCH_CHECK(device_count() > 0, "No CUDA GPUs are available");
    frozen_count = device_count();
  }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return device_count() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return frozen_count >= 0; }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  void deviceSynchronize(DeviceIndex index) const override { Guard().synchronizeDevice(index); }
  std::string showConfig() const override { return "  - fakecuda (simulated devices)\n"; }

  c10::Allocator* getCUDADeviceAllocator() const override { return allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* pinned = new Allocator(/*pinned=*/true);
    return pinned;
  }
  bool isPinnedPtr(const void* data) const override {
    return Ledger::get().owner_of(data) == kPinned;
  }
  Device getDeviceFromPtr(void* data) const override {
    const int owner = Ledger::get().owner_of(data);
    TORCH_CHECK(owner >= 0 && owner != kPinned, "not a pointer to CUDA memory");
    return cuda(owner);
  }

  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index, at::detail::createCPUGenerator());
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    static const auto* defaults = [this] {
      auto* all = new at::Generator[kMaxDevices];
      for (int i = 0; i < kMaxDevices; ++i) {
        all[i] = getNewGenerator(i);
        all[i].seed();
      }
      return all;
    }();
    return defaults[checked(index)];
  }
};

const bool registered = [] {
  c10::SetAllocator(c10::kCUDA, allocator());
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs args) {
    return std::unique_ptr<at::CUDAHooksInterface>(new Hooks(args));
  });
  return true;
}();

} // namespace

c10::DeviceAllocator* allocator() {
  static auto* instance = new Allocator(/*pinned=*/false);
  return instance;
}

c10::DataPtr adopt(c10::StorageImpl& host, bool steal) {
  const c10::DataPtr& block = host.data_ptr();
  if (!block) return allocator()->allocate(0);
  const bool is_plain_block =
      block.get() == block.get_context() && block.get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
  if (steal && is_plain_block)
    return Ledger::get().track(host.mutable_data_ptr().release_context(), host.nbytes(), current);
  return allocator()->clone(block.get(), host.nbytes());
}

at::Generator host_generator(const std::optional<at::Generator>& generator) {
  const at::Generator& chosen = generator && generator->defined()
      ? *generator
      : at::detail::getCUDAHooks().getDefaultGenerator();
  TORCH_CHECK(chosen.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              chosen.device().type(), "'");
  return static_cast<Generator*>(chosen.unsafeGetGeneratorImpl())->host;
}

void count_copy(Device source, Device destination, int64_t bytes) {
  if (source == destination || bytes == 0) return;
  auto index = [](Device device) { return device.is_cuda() ? int{device.index()} : -1; };
  auto& ledger = Ledger::get();
  std::lock_guard lock(ledger.mutex);
  auto& link = ledger.traffic[{index(source), index(destination)}];
  link.first += bytes;
  link.second += 1;
}

Traffic traffic(bool reset) {
  auto& ledger = Ledger::get();
  std::lock_guard lock(ledger.mutex);
  return reset ? std::exchange(ledger.traffic, {}) : ledger.traffic;
}

} // namespace fakecuda
