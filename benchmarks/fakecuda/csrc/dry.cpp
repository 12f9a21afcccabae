#include "dry.h"

#include <ATen/ATen.h>
#include <ATen/PythonTorchFunctionTLS.h>

#include <cstring>
#include <iostream>
#include <mutex>

namespace fakecuda {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

constexpr int64_t kMostElementsComputed = 4096;

// Everything that the geometry of a result can depend on.
void describe(const IValue& value, std::string& key) {
  auto add = [&](int64_t number) { key.append(reinterpret_cast<const char*>(&number), sizeof number); };
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    add(static_cast<int64_t>(tensor.scalar_type()));
    for (auto numbers : {tensor.sizes(), tensor.strides()})
      for (int64_t number : numbers) add(number);
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) describe(item, key);
  } else if (value.isInt() || value.isBool()) {
    add(value.isInt() ? value.toInt() : value.toBool());
  } else if (value.isString()) {
    key += value.toStringRef();
  }
  key += value.isDouble() ? ';' : ',';
}

// The same structure, with a new tensor on `device` for each one that is not on the host.
IValue blank(const IValue& value, c10::Device device) {
  if (value.isDevice()) return device;
  if (value.isGenerator()) return IValue();
  if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, blank(list.get(i), device));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_cpu()) return value;
  const Tensor& like = value.toTensor();
  Tensor tensor = at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
  if (tensor.is_cuda() && tensor.numel() && !is_large(tensor))
    std::memset(tensor.storage().mutable_data(), 0, tensor.storage().nbytes());
  return tensor;
}

// What the operator's meta kernel returns, or nothing if it has none that fits.
std::optional<Stack> by_meta_kernel(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  const auto state = at::impl::PythonTorchFunctionTLS::get_disabled_state();
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
  c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  std::optional<Stack> stack(std::in_place);
  try {
    for (const IValue& argument : arguments) stack->push_back(blank(argument, c10::kMeta));
    op.callBoxed(*stack);
  } catch (const std::exception& error) {
    if (getenv("FAKECUDA_VERBOSE"))
      std::cerr << "fakecuda: " << op.schema().name() << " runs: " << error.what() << "\n";
    stack.reset();
  }
  at::impl::PythonTorchFunctionTLS::set_disabled_state(state);
  return stack;
}

// The same, remembered for each geometry of the arguments.
const std::optional<Stack>& results_of(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::string, std::optional<Stack>>;
  std::string key = op.schema().name() + op.schema().overload_name();
  for (const IValue& argument : arguments) describe(argument, key);
  std::unique_lock lock(mutex);
  if (auto found = known.find(key); found != known.end()) return found->second;
  lock.unlock(); // a meta kernel may need the GIL
  auto results = by_meta_kernel(op, arguments);
  lock.lock();
  return known.try_emplace(key, std::move(results)).first->second;
}

} // namespace

bool is_large(const Tensor& tensor) {
  return tensor.is_cuda() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
      tensor.numel() > kMostElementsComputed;
}

bool holds_values(const Tensor& tensor) {
  return tensor.is_cuda() && tensor.scalar_type() != c10::kLong && tensor.scalar_type() != c10::kBool;
}

bool run_dry(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  Stack results;
  const bool is_in_place = schema.name().ends_with("_") && schema.returns().size() < 2;
  if (is_in_place) {
    if (!schema.returns().empty()) results.push_back(arguments[0]);
  } else {
    const std::optional<Stack>& known = results_of(op, arguments);
    if (!known) return false;
    for (size_t i = 0; i < known->size(); ++i) {
      const c10::AliasInfo* alias = schema.returns()[i].alias_info();
      if (!alias) {
        results.push_back(blank((*known)[i], c10::kCUDA));
        continue;
      }
      for (size_t j = 0; j < arguments.size(); ++j) { // the result is an `out=` argument
        const c10::AliasInfo* own = schema.arguments()[j].alias_info();
        if (own && *own == *alias) results.push_back(arguments[j].toTensor().resize_((*known)[i].toTensor().sizes()));
      }
    }
  }
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), results.begin(), results.end());
  return true;
}

} // namespace fakecuda
