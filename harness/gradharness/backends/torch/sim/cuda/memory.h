// Device memory is host memory under another name. This converts tensors between the two.
#pragma once
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include "runtime.h"

namespace sim {
using at::Tensor;

// The bytes in use on each device, now and at most.
inline std::atomic<int64_t> allocated[kDevices], peak[kDevices];

// Returns device memory that is the memory of a host storage, and keeps that alive.
inline DataPtr adopt(const Storage& host, DeviceIndex index) {
  struct Block {
    Storage host;
    DeviceIndex index;
    int64_t bytes;
    ~Block() { allocated[index] -= bytes; }
  };
  int64_t bytes = (host.nbytes() + 511) / 512 * 512;  // as CUDA's allocator rounds
  peak[index] = std::max(peak[index].load(), allocated[index] += bytes);
  auto release = [](void* block) { delete static_cast<Block*>(block); };
  return {host.mutable_data(), new Block{host, index, bytes}, release, Device(kCUDA, index)};
}

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    return adopt(Storage({}, bytes, GetDefaultCPUAllocator()), current_index);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
inline auto device_memory = new DeviceMemory;

// Converts one call's arguments to host tensors, and its results to tensors on the current device.
class Operands {
 public:
  Tensor to_host(const Tensor& tensor) {
    for (size_t i = 0; i < std::min(tensors.size(), kSearched); i++)
      if (tensors[i].device.is_same(tensor)) return tensors[i].host;
    auto host = tensor.is_cuda() ? convert(tensor, Device(kCPU)) : tensor;
    return tensors.emplace_back(tensor, std::move(host)).host;
  }

  Tensor to_device(const Tensor& host) {
    for (auto& pair : tensors)
      if (pair.host.is_same(host)) return pair.device;
    return convert(host, Device(kCUDA, current_index));
  }

  // Passes on to the arguments what the kernel has done to their size and storage.
  void write_back() {
    for (auto& [device, host] : storages) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(adopt(host, device.device().index()));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors)
      if (device.is_cuda() && !device.is_nested()) assign(device, host);
  }

 private:
  template <class T>
  struct Pair {
    T device, host;
    Pair(T device, T host) : device(std::move(device)), host(std::move(host)) {}
  };
  // Kernels ask whether two arguments are the same, but long lists must not take quadratic time.
  static constexpr size_t kSearched = 16;
  SmallVector<Pair<Tensor>, 4> tensors;
  SmallVector<Pair<Storage>, 4> storages;

  Storage convert(const Storage& from, Device to) {
    for (auto& [device, host] : storages) {
      if (device.is_alias_of(from)) return host;
      if (host.is_alias_of(from)) return device;
    }
    if (to.is_cuda()) {
      Storage device({}, from.nbytes(), adopt(from, to.index()), device_memory, true);
      return storages.emplace_back(device, from).device;
    }
    auto release = [](void* storage) { delete static_cast<Storage*>(storage); };
    DataPtr data(from.mutable_data(), new Storage(from), release, to);
    Storage host({}, from.nbytes(), std::move(data), GetDefaultCPUAllocator(), from.resizable());
    return storages.emplace_back(from, host).host;
  }

  Tensor convert(const Tensor& from, Device to) {
    using at::detail::make_tensor;
    TORCH_CHECK_NOT_IMPLEMENTED(!from.is_quantized(), "quantized tensors are not simulated");
    DispatchKeySet keys(from.options().device(to).computeDispatchKey());
    Tensor tensor;
    if (from.is_nested()) {
      auto nested = at::native::get_nested_tensor_impl(from);
      return make_tensor<at::native::NestedTensorImpl>(
          convert(nested->get_unsafe_storage_as_tensor(), to), nested->get_nested_sizes(),
          nested->get_nested_strides(), nested->get_storage_offsets());
    } else if (from.is_sparse()) {
      tensor = make_tensor<at::SparseTensorImpl>(keys, from.dtype());
    } else if (from.layout() != kStrided) {
      tensor = make_tensor<at::SparseCsrTensorImpl>(keys, to, from.layout(), from.dtype());
    } else {
      tensor = make_tensor<TensorImpl>(convert(from.storage(), to), keys, from.dtype());
    }
    assign(tensor, from);
    if (from.is_conj()) tensor._set_conj(true);
    if (from.is_neg()) tensor._set_neg(true);
    return tensor;
  }

  // Gives a tensor the shape and the memory of its counterpart.
  void assign(const Tensor& tensor, const Tensor& from) {
    TensorImpl *target = tensor.unsafeGetTensorImpl(), *source = from.unsafeGetTensorImpl();
    Device to = tensor.device();
    bool allowed = target->allow_tensor_metadata_change();
    target->set_allow_tensor_metadata_change(true);
    if (from.is_sparse()) {
      auto a = static_cast<at::SparseTensorImpl*>(target), b = static_cast<decltype(a)>(source);
      a->raw_resize_(b->sparse_dim(), b->dense_dim(), from.sizes());
      a->set_indices_and_values_unsafe(convert(b->indices(), to), convert(b->values(), to));
      a->set_coalesced(b->coalesced());
    } else if (from.layout() != kStrided) {
      auto a = static_cast<at::SparseCsrTensorImpl*>(target), b = static_cast<decltype(a)>(source);
      a->set_member_tensors(convert(b->compressed_indices(), to), convert(b->plain_indices(), to),
                            convert(b->values(), to), from.sizes());
    } else {
      target->set_storage_keep_dtype(convert(from.storage(), to));
      target->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
    }
    target->set_allow_tensor_metadata_change(allowed);
  }
};
}  // namespace sim
