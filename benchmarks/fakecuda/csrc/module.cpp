// The Python module: the multi-GPU primitives that only CUDA builds have in
// torch._C, and access to the simulated hardware.
#include "device.h"
#include "dry.h"
#include "trace.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/tensor_flatten.h>

namespace fakecuda {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Indices = std::vector<int64_t>;

void expect_cuda(const Tensors& tensors, const char* what) {
  TORCH_CHECK(!tensors.empty(), "Expected at least one ", what, " tensor");
  for (size_t i = 0; i < tensors.size(); ++i)
    TORCH_CHECK(tensors[i].is_cuda(), "Expected all ", what, " tensors to be CUDA tensors, but ",
                "tensor at index ", i, " has device '", tensors[i].device(), "'");
}

c10::Device target(int64_t index) {
  TORCH_CHECK(index >= 0, "Expected non-negative device index, but got ", index);
  return cuda(index);
}

// The lengths of `parts` along `dim`, and the shape they have when joined.
std::pair<Indices, Indices> join_shapes(const Tensors& parts, int64_t dim) {
  Indices lengths;
  Indices shape = parts[0].sizes().vec();
  dim = c10::maybe_wrap_dim(dim, parts[0].dim(), /*wrap_scalar=*/false);
  for (const Tensor& part : parts) {
    if (part.dim() == parts[0].dim()) shape[dim] = part.size(dim);
    TORCH_CHECK(part.sizes() == shape, "Input tensor at index ", lengths.size(),
                " has invalid shape ", part.sizes(), ", but expected ", c10::IntArrayRef(shape));
    lengths.push_back(shape[dim]);
  }
  shape[dim] = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  return {lengths, shape};
}

// ---- NCCL: no temporaries, and invisible to autograd, modes and version counters ----------

using Streams = std::optional<std::vector<trace::Queue>>;

// Why NCCL would refuse these tensors, or null.
const char* objection(const Tensors& tensors) {
  std::set<int> devices;
  for (const Tensor& t : tensors) {
    if (!t.is_cuda() || t.layout() != c10::kStrided) return "NCCL needs dense CUDA tensors";
    if (!t.is_contiguous()) return "NCCL needs contiguous tensors";
    if (!t.has_storage() || t.storage().device_type() == c10::kMeta) return "NCCL needs tensors with memory";
    if (!devices.insert(t.get_device()).second) return "NCCL needs each tensor on a device of its own";
    if (t.numel() != tensors[0].numel() || t.dtype() != tensors[0].dtype())
      return "NCCL needs tensors of one size and dtype";
  }
  return nullptr;
}

Tensor on_host(const Tensor& t, bool written) {
  void* data = written ? t.mutable_data_ptr() : const_cast<void*>(t.const_data_ptr());
  return at::from_blob(data, {t.numel()}, t.scalar_type());
}

// Traffic is counted as in a ring. Undefined outputs are not written.
void collective(const std::string& name, const Tensors& inputs, const Tensors& outputs, size_t root,
                const Streams& streams) {
  const trace::Request request;
  c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  const int64_t count = inputs.size();
  const char* problem = objection(inputs);
  TORCH_CHECK(!problem, problem);
  TORCH_CHECK(std::ssize(outputs) == count && (!streams || std::ssize(*streams) == count),
              "NCCL needs an input, an output and a stream for each device");
  const int64_t size = inputs[0].numel();
  int64_t wanted = size; // elements in each output
  if (name == "all_gather") wanted = size * count;
  if (name == "reduce_scatter") wanted = size / count;
  const int64_t bytes = std::max(size, wanted) * inputs[0].element_size();
  std::vector<trace::Queue> queues;
  std::vector<trace::Access> accesses;
  Tensors values;
  for (int64_t i = 0; i < count; ++i) {
    const Tensor& input = inputs[i];
    const Tensor& output = outputs[i];
    TORCH_CHECK(!output.defined() || (output.device() == input.device() && output.is_contiguous() &&
                output.numel() == wanted && output.dtype() == input.dtype()), "NCCL got an output that does not fit");
    TORCH_CHECK(!streams || (*streams)[i].first == input.get_device(), "NCCL got a stream of another device");
    queues.push_back(streams ? (*streams)[i] : trace::current_queue(input.device()));
    if (name != "broadcast" || i == root) accesses.push_back(trace::access_to(input, false));
    if (output.defined()) accesses.push_back(trace::access_to(output, true));
    values.push_back(on_host(input, false));
    if (name == "broadcast") {
      count_copy(inputs[root].device(), input.device(), bytes);
    } else if (name == "reduce") {
      count_copy(input.device(), inputs[root].device(), bytes);
    } else {
      const int rounds = name == "all_reduce" ? 2 : 1;
      count_copy(input.device(), inputs[(i + 1) % count].device(), rounds * bytes * (count - 1) / count);
    }
  }
  request.note("collective", name, queues, accesses, bytes);
  if (!size || (trace::is_dry() && is_large(inputs[0]) && holds_values(inputs[0]))) return;
  Tensor whole = name == "all_gather" ? at::cat(values) : values.at(root).clone();
  if (name.find("reduce") != std::string::npos)
    for (int64_t i = 0; i < count; ++i)
      if (i != root) whole.add_(values[i]);
  for (int64_t i = 0; i < count; ++i)
    if (outputs[i].defined())
      on_host(outputs[i], true).copy_(name == "reduce_scatter" ? whole.narrow(0, i * wanted, wanted) : whole);
}

// ---- torch.nn.parallel.comm ----------------------------------------------------------

Tensors broadcast_out(const Tensor& source, Tensors outputs) {
  if (!outputs.empty()) expect_cuda(outputs, "output");
  Tensors all = {source};
  Tensors written = {Tensor()};
  for (const Tensor& output : outputs) {
    TORCH_CHECK(output.sizes() == source.sizes(), "Expected all output tensors to have same shape ",
                "as the source tensor ", source.sizes(), ", but got ", output.sizes());
    all.push_back(output);
    written.push_back(output);
  }
  // A tensor with a graph takes the differentiable way, as without NCCL.
  const bool has_graph = source.requires_grad() && c10::GradMode::is_enabled();
  if (outputs.empty() || objection(all) || source.is_conj() || has_graph)
    for (const Tensor& output : outputs) output.copy_(source);
  else
    collective("broadcast", all, written, 0, {});
  return outputs;
}

// The source's own device gets the source itself; the others a contiguous copy.
Tensors broadcast(const Tensor& source, const Indices& devices) {
  Tensors outputs;
  Tensors copies;
  for (int64_t index : devices) {
    const c10::Device device = target(index);
    if (device == source.device()) {
      outputs.push_back(source);
    } else {
      copies.push_back(source.new_empty(source.sizes(), source.options().device(device)));
      outputs.push_back(copies.back());
    }
  }
  broadcast_out(source, copies);
  return outputs;
}

// devices[0] gets the inputs as they are. The others get slices of flat buckets
// (one dtype each, closed on reaching `bucket_bytes`), which share the bucket's
// storage but are not autograd views and have version counters of their own.
std::vector<Tensors> broadcast_coalesced(const Tensors& inputs, const Indices& devices,
                                         size_t bucket_bytes) {
  namespace utils = torch::utils;
  TORCH_CHECK(!devices.empty(), "Expected at least one device to broadcast to");
  for (const Tensor& input : inputs)
    TORCH_CHECK(input.get_device() == devices[0], "All tensors must be on devices[0]: ", devices[0]);
  std::vector<Tensors> outputs(devices.size());
  outputs[0] = inputs;
  std::set<size_t> types;
  for (auto& bucket : utils::take_tensors(inputs, bucket_bytes)) {
    types.insert(bucket.type_id());
    const Tensors& members = bucket.tensors;
    Tensors indices;
    Tensors values;
    if (members[0].is_sparse()) {
      auto flat = utils::flatten_sparse_tensors(members);
      indices = broadcast(flat.first, devices);
      values = broadcast(flat.second, devices);
    } else {
      values = broadcast(utils::flatten_dense_tensors(members), devices);
    }
    for (size_t i = 1; i < devices.size(); ++i) {
      const Tensors slices = indices.empty() ? utils::unflatten_dense_tensors(values[i], members)
                                             : utils::unflatten_sparse_tensors(indices[i], values[i], members);
      for (const Tensor& slice : slices) outputs[i].push_back(slice.variable_data());
    }
  }
  if (types.size() > 1) // bucketing grouped them by type
    for (size_t i = 1; i < devices.size(); ++i) utils::reorder_tensors_like(outputs[i], inputs);
  return outputs;
}

// A chunk that is already on its device stays a view of the source.
Tensors scatter(const Tensor& source, const Indices& devices, const std::optional<Indices>& lengths,
                int64_t dim) {
  TORCH_CHECK(!devices.empty(), "Expected at least one device to scatter to");
  TORCH_CHECK(!lengths || lengths->size() == devices.size(),
              "Expected devices and chunk_sizes to be of same length");
  Tensors chunks = lengths ? source.split_with_sizes(*lengths, dim) : source.chunk(devices.size(), dim);
  for (size_t i = 0; i < chunks.size(); ++i)
    if (devices[i] != source.get_device()) // -1 with a CPU source means "stay"
      chunks[i] = chunks[i].to(target(devices[i]), chunks[i].scalar_type());
  return chunks;
}

Tensors scatter_out(const Tensor& source, Tensors outputs, int64_t dim) {
  expect_cuda(outputs, "output");
  auto [lengths, shape] = join_shapes(outputs, dim);
  TORCH_CHECK(source.sizes() == shape, "Total size for output tensors along scatter dim ", dim,
              " does not match the source tensor");
  Tensors chunks = source.split_with_sizes(lengths, dim);
  for (size_t i = 0; i < chunks.size(); ++i) outputs[i].copy_(chunks[i]);
  return outputs;
}

Tensor gather_out(const Tensors& inputs, Tensor output, int64_t dim) {
  expect_cuda(inputs, "input");
  auto [lengths, shape] = join_shapes(inputs, dim);
  TORCH_CHECK(output.sizes() == shape, "Expected out tensor to have shape ",
              c10::IntArrayRef(shape), ", but got ", output.sizes());
  Tensors chunks = output.split_with_sizes(lengths, dim);
  for (size_t i = 0; i < chunks.size(); ++i) chunks[i].copy_(inputs[i]);
  return output;
}

// `destination` is a device index, -1 for the CPU, or None for the current device.
Tensor gather(const Tensors& inputs, int64_t dim, std::optional<int64_t> destination) {
  expect_cuda(inputs, "input");
  auto format = inputs[0].suggest_memory_format();
  for (const Tensor& input : inputs)
    if (input.suggest_memory_format() != format) format = c10::MemoryFormat::Contiguous;
  const c10::Device device = destination == -1 ? c10::kCPU : cuda(destination.value_or(-1));
  const Indices shape = join_shapes(inputs, dim).second;
  return gather_out(inputs, at::empty(shape, inputs[0].options().device(device), format), dim);
}

// torch.cuda.FloatTensor(...) and its siblings, which a CPU build refuses.
PyObject* legacy_constructor(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  py::object example = py::module_::import("torch").attr("empty")(
      0, py::arg("dtype") = py::handle(reinterpret_cast<PyObject*>(type)).attr("dtype"),
      py::arg("device") = "cuda");
  return PyObject_Call(py::object(example.attr("new")).ptr(), args, kwargs);
  END_HANDLE_TH_ERRORS
}

} // namespace

PYBIND11_MODULE(_native, m) {
  // DistributedDataParallel insists on a timer for its device type.
  c10d::TimerRegistry()->Register(c10::kCUDA, [](c10::Device) {
    return c10d::TimerRegistry()->Create(c10::kCPU, c10::Device(c10::kCPU));
  });

  const py::call_guard<py::gil_scoped_release> no_gil;
  m.def("broadcast", &broadcast, no_gil);
  m.def("broadcast_out", &broadcast_out, no_gil);
  m.def("broadcast_coalesced", &broadcast_coalesced, no_gil);
  m.def("scatter", &scatter, no_gil);
  m.def("scatter_out", &scatter_out, no_gil);
  m.def("gather", &gather, no_gil);
  m.def("gather_out", &gather_out, no_gil);
  m.def("collective", [](const std::string& name, const Tensors& inputs,
                         const std::vector<std::optional<Tensor>>& outputs, size_t root, const Streams& streams) {
    Tensors written;
    for (const auto& output : outputs) written.push_back(output.value_or(Tensor()));
    collective(name, inputs, written, root, streams);
  }, no_gil);
  m.def("start_trace", &trace::start);
  m.def("stop_trace", &trace::stop);
  m.def("note", [](std::string kind, std::string name, std::vector<trace::Queue> queues, int64_t number) {
    trace::Request().note(kind, name, queues, {}, number);
  });

  auto guard = [] { return c10::impl::getDeviceGuardImpl(c10::kCUDA); };
  m.def("init", [] {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    torch::utils::register_fork_handler_for_device_init(c10::kCUDA);
  });
  m.def("in_bad_fork", [] { return torch::utils::is_device_in_bad_fork(c10::kCUDA); });
  m.def("device_count", [=] { return int{guard()->deviceCount()}; });
  m.def("synchronize", [=] { guard()->synchronizeDevice(-1); });
  m.def("current_device", [=] { return int{guard()->getDevice().index()}; });
  m.def("exchange_device", [=](int index) {
    return index < 0 ? -1 : int{guard()->exchangeDevice(cuda(index)).index()};
  });
  m.def("default_generator", [](int index) {
    return at::detail::getCUDAHooks().getDefaultGenerator(index);
  });
  m.def("resize_storage", [](const c10::Storage& storage, size_t bytes) {
    c10::DeviceGuard on_device(storage.device());
    at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), bytes); // uses its allocator
  });
  m.def("enable_constructor", [](py::type type) {
    reinterpret_cast<PyTypeObject*>(type.ptr())->tp_new = &legacy_constructor;
  });
  m.def("traffic", &traffic);
  m.def("register_kernels", &register_kernels);
  m.attr("BYTES_PER_DEVICE") = kBytesPerDevice;
}

} // namespace fakecuda
