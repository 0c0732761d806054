// The kernel that runs any operator's CPU kernel on CUDA tensors, and the entry points for ctypes.
// It holds no knowledge of particular operators: Python supplies that.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <torch/library.h>

#include "memory.h"

namespace sim {
namespace {

enum Kind { kPlain, kPortable, kCopy, kNoIntegers };  // as `Kind` in library.py

bool (*may_be_on_host)(const char* op, const char* argument, int64_t ndim, int64_t numel);
void (*operators_added)();
std::atomic<bool> has_new_operators;
std::atomic<int64_t> launches;

// Replaces each tensor in a value, which may be a list of tensors or of optional ones.
template <class F>
void map_tensors(IValue& value, F&& f) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = f(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList();
    if (list.empty() || list.get(0).isInt()) return;
    auto mapped = impl::GenericList(list.elementType());
    for (IValue item : list) {
      map_tensors(item, f);
      mapped.push_back(std::move(item));
    }
    value = std::move(mapped);
  }
}

struct Kernel final : OperatorKernel {
  Kernel(DispatchKey host_key, Kind kind) : host_key(host_key), kind(kind) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    if (has_new_operators && has_new_operators.exchange(false)) operators_added();
    const auto& schema = op.schema();
    size_t first = stack->size() - schema.arguments().size();
    if (kind == kPortable) return run_in_place(op, stack, (*stack)[first]);

    launches++;
    impl::ExcludeDispatchKeyGuard below(autocast_dispatch_keyset |
                                        autograd_dispatch_keyset_with_ADInplaceOrView);
    Operands operands;
    std::optional<Device> target;
    IValue* generator = nullptr;
    for (size_t i = first; i < stack->size(); i++) {
      IValue& value = (*stack)[i];
      const auto& name = schema.arguments()[i - first].name();
      if (name == "generator") generator = &value;
      if (value.isDevice() && value.toDevice().is_cuda()) {
        target = value.toDevice();
        value = Device(kCPU);
      }
      map_tensors(value, [&](const Tensor& tensor) {
        if (!target && tensor.is_cuda()) target = tensor.device();
        if (kind != kCopy) check(schema, name, tensor, target);
        return operands.to_host(tensor);
      });
    }
    OptionalDeviceGuard on_target(target);
    if (generator) *generator = host_generator(*generator);
    op.redispatchBoxed(DispatchKeySet(host_key), stack);
    if (schema.is_mutable()) operands.write_back();
    for (size_t i = first; i < stack->size(); i++)
      map_tensors((*stack)[i], [&](const Tensor& host) { return operands.to_device(host); });
  }

  void run_in_place(const OperatorHandle& op, Stack* stack, const IValue& self) {
    OptionalDeviceGuard on_its_device;
    if (self.isTensor() && self.toTensor().is_cuda())
      on_its_device.reset_device(self.toTensor().device());
    op.redispatchBoxed(DispatchKeySet(host_key), stack);
  }

  // Refuses an argument that CUDA would refuse.
  void check(const FunctionSchema& schema, const std::string& name, const Tensor& tensor,
             std::optional<Device> target) {
    const auto& op = schema.name();
    TORCH_CHECK(tensor.device() == target || tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
                    (tensor.is_cpu() && may_be_on_host(c10::str(schema.operator_name()).c_str(),
                                                       name.c_str(), tensor.dim(), tensor.numel())),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                target.value_or(Device(kCUDA, current_index)), " and ", tensor.device(), "! (`",
                name, "` of ", op.substr(op.rfind(':') + 1), " is on ", tensor.device(), ")");
    TORCH_CHECK_NOT_IMPLEMENTED(
        kind != kNoIntegers || name != schema.arguments()[0].name() || !tensor.numel() ||
            !isIntegralType(tensor.scalar_type(), true),
        op, " is not implemented for ", tensor.scalar_type(), " on CUDA");
  }

  static at::Generator host_generator(const IValue& given) {
    auto generator = given.isNone() ? default_generators[current_index] : given.toGenerator();
    TORCH_CHECK(generator.device().is_cuda(),
                "Expected a 'cuda' device type for generator but found '", generator.device(), "'");
    return generator.get<Generator>()->next();
  }

  DispatchKey host_key;
  Kind kind;
};

// A library that is loaded later brings kernels of its own, which would call the missing driver.
struct Listener final : OpRegistrationListener {
  void onOperatorRegistered(const OperatorHandle&) override { has_new_operators = true; }
  void onOperatorDeregistered(const OperatorHandle&) override {}
};

struct Silence final : WarningHandler {
  void process(const Warning&) override {}
};

}  // namespace

extern "C" {

void install(decltype(may_be_on_host) placement_rule, decltype(operators_added) on_new_operators) {
  may_be_on_host = placement_rule;
  operators_added = on_new_operators;
  impl::registerDeviceGuard(kCUDA, new Guard);
  // torch has made its hooks on import, and has no way to replace them.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  at::setHostAllocator(kCUDA, pinned_memory, UINT8_MAX);
  at::globalContext().lazyInitDevice(kCUDA);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(at::_ops::_fused_sdp_choice::call);
  new auto(Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
  has_new_operators = false;
}

// Registers the kernel for an operator, such as "aten::add.Tensor", and a key, such as "CUDA".
void simulate(const char* name, const char* key, const char* host_key, Kind kind) {
  Silence silence;  // about overriding a kernel
  WarningUtils::WarningHandlerGuard quietly(&silence);
  std::string space(name, std::strchr(name, ':'));
  auto library = new torch::Library(torch::Library::IMPL, space, parseDispatchKey(key), "sim", 0);
  auto kernel = std::make_unique<Kernel>(parseDispatchKey(host_key), kind);
  library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

void set_default_generator(int index, GeneratorImpl* generator) {
  default_generators[index] = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
  new auto(default_generators[index]);  // Python may be gone when statics are destroyed.
}

void resize(StorageImpl* storage, size_t bytes) {
  DataPtr data = device_memory->allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes()))
    std::memcpy(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}

int get_device() { return current_index; }
int64_t get_launches() { return launches; }
int64_t get_allocated(int index) { return allocated[index]; }
int64_t get_peak(int index) { return peak[index]; }
void reset_peak(int index) { peak[index] = allocated[index].load(); }
}
}  // namespace sim
