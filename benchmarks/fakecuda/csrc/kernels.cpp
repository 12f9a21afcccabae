// "CUDA" kernels. Everything above the backend (autograd, autocast, version
// counters, composite operators) is stock PyTorch seeing real cuda:i tensors.
// At the bottom, an operator checks its devices and runs its CPU kernel on
// CPU-labelled aliases of the same memory.
#include "device.h"
#include "dry.h"
#include "trace.h"

#include <ATen/EmptyTensor.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

namespace fakecuda {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using torch::jit::Stack;

// ---- Relabelling ---------------------------------------------------------------

at::SparseTensorImpl* sparse(const Tensor& t) {
  return static_cast<at::SparseTensorImpl*>(t.unsafeGetTensorImpl());
}

void copy_geometry(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

void copy_sparse_parts(const Tensor& to, const Tensor& from, Tensor indices, Tensor values) {
  sparse(to)->raw_resize_(sparse(from)->sparse_dim(), sparse(from)->dense_dim(), from.sizes());
  sparse(to)->set_indices_and_values_unsafe(indices, values);
  sparse(to)->set_coalesced(sparse(from)->coalesced());
}

// A tensor like `t` whose memory is `move(storage)`, on the host or the device.
template <class Move>
Tensor relabel(const Tensor& t, bool to_host, const Move& move) {
  if (t.is_sparse()) {
    Tensor result = at::detail::make_tensor<at::SparseTensorImpl>(
        DispatchKeySet(to_host ? DispatchKey::SparseCPU : DispatchKey::SparseCUDA), t.dtype());
    copy_sparse_parts(result, t, relabel(sparse(t)->indices(), to_host, move),
                      relabel(sparse(t)->values(), to_host, move));
    return result;
  }
  if (t.is_nested()) {
    auto* nested = at::native::get_nested_tensor_impl(t);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        relabel(nested->get_unsafe_storage_as_tensor(), to_host, move),
        nested->get_nested_sizes(), nested->get_nested_strides(), nested->get_storage_offsets());
  }
  TORCH_CHECK_NOT_IMPLEMENTED(t.layout() == c10::kStrided && !t.is_quantized(),
                              "fakecuda does not support ", t.toString(), " tensors");
  constexpr DispatchKeySet kFlags(
      {DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor});
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      move(t.storage()),
      DispatchKeySet(to_host ? DispatchKey::CPU : DispatchKey::CUDA) | (t.key_set() & kFlags),
      t.dtype());
  copy_geometry(result, t);
  return result;
}

// The host aliases of one operator call. Arguments that share a tensor or a
// storage on the device also do so on the host, so overlap checks still work.
class Aliases {
 public:
  Tensor to_host(const Tensor& t, bool written) {
    if (!t.defined()) return t;
    for (auto& entry : tensors_)
      if (entry.device.is_same(t)) return entry.host;
    Tensor host = t;
    if (t.is_cuda()) host = relabel(t, true, [&](const c10::Storage& storage) { return to_host(storage, written); });
    tensors_.push_back({t, host, written && t.is_cuda()});
    return host;
  }

  // Maps a result back: to the argument it is, or else onto the current device.
  Tensor to_device(const Tensor& t) {
    if (!t.defined() || t.is_cuda()) return t;
    for (auto& entry : tensors_)
      if (entry.host.is_same(t)) return entry.device;
    return relabel(t, false, [&](const c10::Storage& storage) { return to_device(storage); });
  }

  // Carries over what the kernel did to its outputs besides filling them.
  void write_back() {
    for (auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue; // otherwise it was reallocated
      device.set_data_ptr(adopt(*host.unsafeGetStorageImpl(), /*steal=*/true));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host, written] : tensors_) {
      if (!written || host.is_nested()) continue;
      if (host.is_sparse()) {
        copy_sparse_parts(device, host, to_device(sparse(host)->indices()),
                          to_device(sparse(host)->values()));
        continue;
      }
      c10::Storage storage = to_device(host.storage());
      if (!storage.is_alias_of(device.storage()))
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset())
        copy_geometry(device, host);
    }
  }

 private:
  c10::Storage to_host(const c10::Storage& device, bool written) {
    for (auto& entry : storages_)
      if (entry.device.is_alias_of(device)) return entry.host;
    // Only a write may materialise a copy-on-write storage.
    void* data = written ? device.mutable_data() : const_cast<void*>(device.data());
    c10::Storage host({}, device.nbytes(), c10::DataPtr(data, c10::kCPU),
                      c10::GetDefaultCPUAllocator(), device.resizable());
    storages_.push_back({device, host});
    return host;
  }

  c10::Storage to_device(const c10::Storage& host) {
    for (auto& entry : storages_)
      if (entry.host.is_alias_of(host)) return entry.device;
    c10::Storage device({}, host.nbytes(), adopt(*host.unsafeGetStorageImpl(), host.unique()),
                        allocator(), /*resizable=*/true);
    storages_.push_back({device, host});
    return device;
  }

  struct TensorPair {
    Tensor device, host;
    bool written;
  };
  struct StoragePair {
    c10::Storage device, host;
  };
  c10::SmallVector<TensorPair, 8> tensors_;
  c10::SmallVector<StoragePair, 8> storages_;
};

// ---- Boxed kernels -------------------------------------------------------------

bool is_tensor_list(const IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

template <class Visit>
void for_each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (is_tensor_list(value))
    for (const IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

template <class Map>
void map_tensors(IValue& value, const Map& map) {
  if (value.isTensor()) {
    value = map(value.toTensor());
  } else if (is_tensor_list(value)) {
    auto list = value.toList().copy(); // the caller may still hold the original
    for (size_t i = 0; i < list.size(); ++i)
      if (list.get(i).isTensor()) list.set(i, map(list.get(i).toTensor()));
    value = std::move(list);
  }
}

// CPU kernels dispatch further; none of that may be recorded or autocast.
struct BelowAutograd : c10::impl::ExcludeDispatchKeyGuard {
  BelowAutograd()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                c10::autocast_dispatch_keyset) {}
};

// Runs the CPU kernel on the CUDA tensors themselves. Right for operators that
// only handle metadata, or that reach memory through the storage's allocator.
struct Shared final : c10::OperatorKernel {
  const DispatchKey host_key;
  explicit Shared(DispatchKey host_key) : host_key(host_key) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) {
    const IValue& self = *(stack->end() - op.schema().arguments().size());
    c10::OptionalDeviceGuard guard;
    if (self.isTensor() && self.toTensor().is_cuda()) guard.reset_device(self.toTensor().device());
    op.redispatchBoxed(DispatchKeySet(host_key), stack);
  }
};

// In a dry trace, an operator on large tensors only makes room for its results.
bool ran_dry(const c10::OperatorHandle& op, Stack* stack) {
  if (!trace::is_dry()) return false;
  bool large = op.schema().name().starts_with("aten::_scaled_dot_product_efficient"); // it has no CPU kernel
  bool values = false;
  for (const IValue& argument : torch::jit::last(*stack, op.schema().arguments().size()))
    for_each_tensor(argument, [&](const Tensor& t) {
      large |= is_large(t);
      values |= holds_values(t);
    });
  BelowAutograd below_autograd;
  return large && values && run_dry(op, stack);
}

// What one launch of an operator reads and writes, for the trace.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, const Stack& stack) : schema_(op.schema()), stack_(stack) {
    first_ = stack.size() - schema_.arguments().size();
    for (size_t i = 0; request_ && first_ + i < stack.size(); ++i) {
      const c10::Argument& argument = schema_.arguments()[i];
      if (argument.name() == "non_blocking") non_blocking_ = stack[first_ + i].toBool();
      add(stack[first_ + i], argument.alias_info() && argument.alias_info()->isWrite());
    }
  }

  void finish(std::optional<c10::Device> device) {
    for (size_t i = 0; request_ && i < schema_.returns().size(); ++i)
      if (!schema_.returns()[i].alias_info()) add(stack_[first_ + i], true);
    if (!request_ || !device) return;
    const std::string name = schema_.name().substr(strlen("aten::"));
    const bool is_transfer = name == "copy_" && devices_.size() >= 2 && devices_[0] != devices_[1];
    if (!is_transfer) {
      request_.note("kernel", name, {trace::current_queue(*device)}, std::move(accesses_));
      return;
    }
    std::vector<trace::Queue> queues; // the source's first
    for (c10::Device own : {devices_[1], devices_[0]})
      if (own.is_cuda()) queues.push_back(trace::current_queue(own));
    request_.note(queues.size() == 2 ? "copy" : "host copy", name, queues, std::move(accesses_), non_blocking_);
  }

 private:
  void add(const IValue& value, bool written) {
    for_each_tensor(value, [&](const Tensor& t) {
      if (t.layout() != c10::kStrided || t.is_nested()) return;
      accesses_.push_back(trace::access_to(t, written));
      devices_.push_back(t.device());
    });
  }

  const trace::Request request_;
  const c10::FunctionSchema& schema_;
  const Stack& stack_;
  size_t first_;
  bool non_blocking_ = false;
  std::vector<trace::Access> accesses_;
  std::vector<c10::Device> devices_;
};

// One kernel on a GPU, which here is a function that calls other operators.
struct Fused final : c10::OperatorKernel {
  const DispatchKey body_key;
  explicit Fused(DispatchKey body_key) : body_key(body_key) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) {
    std::set<c10::DeviceIndex> devices;
    for (const IValue& argument : torch::jit::last(*stack, op.schema().arguments().size()))
      for_each_tensor(argument, [&](const Tensor& t) {
        if (t.is_cuda()) devices.insert(t.device().index());
      });
    if (devices.size() != 1) return op.redispatchBoxed(DispatchKeySet(body_key), stack);
    Launch launch(op, *stack);
    c10::DeviceGuard guard(cuda(*devices.begin()));
    if (!ran_dry(op, stack)) op.redispatchBoxed(DispatchKeySet(body_key), stack);
    launch.finish(cuda(*devices.begin()));
  }
};

// Checks devices like a CUDA kernel, then runs the CPU kernel on aliases.
class OnHost final : public c10::OperatorKernel {
 public:
  OnHost(const c10::OperatorHandle& op, DispatchKey host_key)
      : host_key_(host_key), name_(op.operator_name().name.substr(strlen("aten::"))) {
    const bool indexing = name_ == "index" || name_.find("index_put") != std::string::npos;
    elementwise_ = indexing || op.hasTag(at::Tag::pointwise);
    for (const c10::Argument& argument : op.schema().arguments()) {
      const std::string& name = argument.name();
      auto optional = argument.type()->cast<c10::OptionalType>();
      Role role;
      role.written = argument.alias_info() && argument.alias_info()->isWrite();
      role.generator = optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
      role.running_stat = name == "running_mean" || name == "running_var";
      role.unchecked = name_ == "copy_" || (indexing && name == "indices") ||
          name == "input_lengths" || name == "target_lengths";
      role.read_by_value = (indexing && name == "values") ||
          (name_.ends_with("fill_") && name == "value");
      if (name == "training") training_ = roles_.size();
      roles_.push_back(role);
    }
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) {
    Launch launch(op, *stack);
    const auto arguments = torch::jit::last(*stack, roles_.size());
    c10::OptionalDeviceGuard guard(common_device(op, arguments.data()));
    BelowAutograd below_autograd;
    count_traffic(arguments.data());
    if (!ran_dry(op, stack)) compute(op, stack);
    launch.finish(guard.current_device());
  }

 private:
  void compute(const c10::OperatorHandle& op, Stack* stack) {
    const size_t first = stack->size() - roles_.size();
    IValue* arguments = stack->data() + first;

    // softmax can change dtype on the fly, but only on CUDA.
    std::optional<c10::ScalarType> result_type;
    if ((name_ == "_softmax" || name_ == "_log_softmax") && arguments[2].toBool()) {
      arguments[0] = arguments[0].toTensor().to(c10::kFloat);
      arguments[2] = false;
    } else if (name_ == "histc" && !arguments[0].toTensor().is_floating_point()) { // likewise
      result_type = arguments[0].toTensor().scalar_type();
      arguments[0] = arguments[0].toTensor().to(c10::kDouble);
    } else if (name_.ends_with("softmax_backward_data") && arguments[3].isInt()) {
      result_type = arguments[3].toScalarType();
      arguments[3] = arguments[0].toTensor().scalar_type();
    }

    // Batch norm updates its running statistics although its schema denies it.
    const bool training = name_ == "batch_norm_update_stats" ||
        (training_ && arguments[*training_].toBool());
    Aliases aliases;
    for (bool written : {true, false}) // writes first: they may move the memory
      for (size_t i = 0; i < roles_.size(); ++i)
        if (written == (roles_[i].written || (training && roles_[i].running_stat)))
          map_tensors(arguments[i], [&](const Tensor& t) { return aliases.to_host(t, written); });
    for (size_t i = 0; i < roles_.size(); ++i) {
      if (roles_[i].generator) arguments[i] = host_generator(arguments[i].toOptional<at::Generator>());
      if (arguments[i].isDevice()) arguments[i] = c10::Device(c10::kCPU);
    }

    op.redispatchBoxed(DispatchKeySet(host_key_), stack);

    aliases.write_back();
    for (size_t i = first; i < stack->size(); ++i)
      map_tensors((*stack)[i], [&](const Tensor& t) { return aliases.to_device(t); });
    if (result_type) stack->back() = stack->back().toTensor().to(*result_type);
  }

  // The CUDA device to run on. Throws if the arguments disagree about it.
  std::optional<c10::Device> common_device(const c10::OperatorHandle& op, const IValue* arguments) {
    std::optional<c10::Device> common;
    std::optional<c10::Device> any_cuda;
    for (size_t i = 0; i < roles_.size(); ++i) {
      if (arguments[i].isDevice() && arguments[i].toDevice().is_cuda()) return arguments[i].toDevice();
      for_each_tensor(arguments[i], [&](const Tensor& t) {
        if (!any_cuda && t.is_cuda()) any_cuda = t.device();
        const Role& role = roles_[i];
        if (role.unchecked) return;
        if (!role.written && t.dim() == 0 && (t.is_cpu() || role.read_by_value)) return;
        if (!common) common = t.device();
        if (t.device() == *common) return;
        TORCH_CHECK(!elementwise_, "Expected all tensors to be on the same device, but found at "
                    "least two devices, ", *common, " and ", t.device(), "!");
        TORCH_CHECK(false, "Expected all tensors to be on the same device, but got ",
                    op.schema().arguments()[i].name(), " is on ", t.device(),
                    ", different from other tensors on ", *common,
                    " (when checking argument in method wrapper_CUDA_", name_, ")");
      });
    }
    if (name_ == "index") {
      const c10::Device self = arguments[0].toTensor().device();
      for_each_tensor(arguments[1], [&](const Tensor& index) {
        TORCH_CHECK(index.is_cpu() || index.device() == self, "indices should be either on cpu or "
                    "on the same device as the indexed tensor (", self, ")");
      });
    }
    return common && common->is_cuda() ? common : any_cuda;
  }

  void count_traffic(const IValue* arguments) {
    if (name_ == "copy_") {
      const Tensor& to = arguments[0].toTensor();
      count_copy(arguments[1].toTensor().device(), to.device(), to.numel() * to.element_size());
    } else if (name_ == "_local_scalar_dense") { // Tensor.item()
      const Tensor& from = arguments[0].toTensor();
      count_copy(from.device(), c10::kCPU, from.element_size());
    }
  }

  struct Role {
    bool written;
    bool generator;
    bool running_stat;
    bool unchecked; // may be on any device
    bool read_by_value; // may be on any device if it is 0-dimensional
  };
  const DispatchKey host_key_;
  const std::string name_;
  bool elementwise_; // picks between PyTorch's two wordings of the device error
  std::optional<size_t> training_;
  std::vector<Role> roles_;
};

// ---- Allocation ----------------------------------------------------------------

c10::Device initialised(std::optional<c10::Device> device) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return device.value_or(cuda(-1));
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device> device, std::optional<bool> pin,
             std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(initialised(device));
  return at::detail::empty_generic(size, allocator(), DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<c10::Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(initialised(device));
  return at::detail::empty_strided_generic(size, stride, allocator(),
                                           DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

Tensor& set_empty(Tensor& self) {
  c10::DeviceGuard guard(self.device());
  return self.set_(c10::Storage({}, 0, allocator(), /*resizable=*/true), 0, {0}, {});
}

void record_stream(Tensor& self, c10::Stream stream) {
  allocator()->recordStream(self.storage().data_ptr(), stream);
}

// The math backend is many kernels and a large matrix, which would spoil the clock.
int64_t attention_backend(const Tensor&, const Tensor&, const Tensor&, const std::optional<Tensor>&,
                          double, bool, std::optional<double>, bool) {
  constexpr int64_t kMath = 0;
  constexpr int64_t kMemoryEfficient = 2;
  return trace::is_dry() ? kMemoryEfficient : kMath;
}

// ---- Which operator gets which kernel --------------------------------------------

using Names = std::set<std::string>;

// Composite operators whose CUDA branch needs a vendor library.
const Names kAlsoOnHost = {"copy_", "convolution", "_convolution", "convolution_backward"};
// Defined in _kernels.py, under a dispatch key that nothing else here uses.
constexpr DispatchKey kPythonKey = DispatchKey::XLA;
const Names kInPython = {
    "native_dropout", "batch_norm_stats", "batch_norm_gather_stats_with_counts", "batch_norm_elemt",
    "batch_norm_backward_reduce", "batch_norm_backward_elemt"};
// Shared kernels, besides the view operators.
const Names kSharedDense = {"resize_", "set_", "is_set_to"};
const Names kSharedSparse = {
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty",
    "empty_like", "clone", "copy_", "copy_sparse_to_sparse_", "resize_as_sparse_",
    "sparse_resize_", "sparse_resize_and_clear_", "zero_", "_coalesced_"};
const Names kSharedNested = {"_to_copy", "copy_", "clone", "empty_like", "_nested_tensor_size",
                             "_nested_tensor_strides", "_nested_tensor_storage_offsets"};

bool is_view(const c10::FunctionSchema& schema) {
  for (const c10::Argument& result : schema.returns())
    if (result.alias_info() && !result.alias_info()->isWrite()) return true;
  return false;
}

// Gives `key` a kernel for each operator that has one for `host_key`.
void mirror(torch::Library& library, DispatchKey host_key, DispatchKey key, const Names& shared) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(id);
    if (!op || !id.name.starts_with("aten::") || op->hasKernelForDispatchKey(key)) continue;
    const std::string name = id.name.substr(strlen("aten::"));
    const bool composite = key == DispatchKey::CUDA &&
        op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
    const bool in_python = key == DispatchKey::CUDA && kInPython.count(name) && id.overload_name.empty();
    if (in_python || (composite && name.starts_with("_foreach_"))) {
      auto fused = std::make_unique<Fused>(in_python ? kPythonKey : host_key);
      library.impl(c10::toString(id).c_str(),
                   torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(fused))));
      continue;
    }
    const bool extra = (composite && kAlsoOnHost.count(name)) ||
        (key == DispatchKey::CUDA && name.starts_with("_scaled_dot_product_efficient"));
    if (kInPython.count(name) || !(extra || op->hasKernelForDispatchKey(host_key))) continue;
    auto kernel = shared.count(name) || is_view(op->schema())
        ? torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Shared>(host_key))
        : torch::CppFunction::makeFromBoxedFunctor(std::make_unique<OnHost>(*op, host_key));
    library.impl(c10::toString(id).c_str(), torch::dispatch(key, std::move(kernel)));
  }
}

} // namespace

void register_kernels() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, "fakecuda", 0);
  library.impl("empty.memory_format", torch::dispatch(DispatchKey::CUDA, TORCH_FN(empty)));
  library.impl("empty_strided", torch::dispatch(DispatchKey::CUDA, TORCH_FN(empty_strided)));
  library.impl("set_", torch::dispatch(DispatchKey::CUDA, TORCH_FN(set_empty)));
  library.impl("record_stream", torch::dispatch(DispatchKey::CUDA, TORCH_FN(record_stream)));
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&attention_backend);
  mirror(library, DispatchKey::CPU, DispatchKey::CUDA, kSharedDense);
  mirror(library, DispatchKey::SparseCPU, DispatchKey::SparseCUDA, kSharedSparse);
  mirror(library, DispatchKey::NestedTensorCPU, DispatchKey::NestedTensorCUDA, kSharedNested);
}

} // namespace fakecuda
