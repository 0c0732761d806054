// What torch expects of a CUDA runtime: devices, streams, events, generators and pinned memory.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <chrono>
#include <cstring>
#include <map>

namespace sim {
using namespace c10;

constexpr DeviceIndex kDevices = DEVICES;
inline thread_local DeviceIndex current_index = 0;
inline thread_local StreamId current_streams[kDevices] = {};

inline DeviceIndex resolve(DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "CUDA error: invalid device ordinal");
  return index < 0 ? current_index : index;
}

// All work is done when its call returns, so a stream is only a name and an event only a time.
struct Guard final : impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;
  static Clock::time_point* time_of(void* event) { return static_cast<Clock::time_point*>(event); }
  static Stream stream(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, Device(kCUDA, resolve(device.index())), id);
  }

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kCUDA, current_index}; }
  void setDevice(Device device) const override { current_index = resolve(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(current_index, resolve(device.index()))};
  }
  Stream getStream(Device device) const override {
    return stream(device, current_streams[resolve(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> last = 0;
    return stream(device, ++last);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    if (!*event) *event = new Clock::time_point;
    *time_of(*event) = Clock::now();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete time_of(event); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*time_of(end) - *time_of(start)).count();
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

// Its state is a seed and an offset, as that of CUDA's generator is.
struct Generator final : GeneratorImpl {
  explicit Generator(DeviceIndex index) : GeneratorImpl(Device(kCUDA, index), DispatchKeySet()) {}

  // Returns a host generator for one operator's draws, and advances the offset.
  at::Generator next() {
    std::lock_guard lock(mutex_);
    uint64_t mixed = state[0] + 0x9e3779b97f4a7c15 * (state[1] += 4);  // SplitMix64
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return at::detail::createCPUGenerator(mixed ^ mixed >> 31);
  }

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state[0];
  }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(&state, bytes.data(), sizeof state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override {
    auto copy = new Generator(device_.index());
    copy->state = state;
    return copy;
  }

  std::array<uint64_t, 2> state = {default_rng_seed_val, 0};
};

inline at::Generator default_generators[kDevices];

// Pinned memory is host memory whose address is remembered.
struct PinnedAllocator final : at::HostAllocator {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::map<const void*, size_t>;  // Tensors outlive statics.

  static bool holds(const void* address) {
    std::lock_guard lock(mutex);
    auto block = blocks.upper_bound(address);
    if (block == blocks.begin()) return false;
    --block;
    return address < static_cast<const char*>(block->first) + block->second;
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(data);
    free_cpu(data);
  }
  DataPtr allocate(size_t bytes) override {
    void* data = alloc_cpu(bytes);
    std::lock_guard lock(mutex);
    if (data) blocks[data] = bytes;
    return {data, data, release, kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool record_event(void*, void*, Stream) override { return true; }
  at::HostStats get_stats() override { return {}; }
  void empty_cache() override {}
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};
inline auto pinned_memory = new PinnedAllocator;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }  // Autograd needs this to take it for a GPU.
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  void deviceSynchronize(DeviceIndex) const override {}
  std::string showConfig() const override { return "  - CUDA is simulated by gradharness\n"; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[resolve(index)];
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
};
}  // namespace sim
