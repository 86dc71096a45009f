// The stand-in GPU: a torch device whose memory is the host's, and whose kernels are the CPU's.
// Everything runs at once, so it shows where tensors lie and where the host would wait, but no race between streams.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <chrono>
#include <map>
#include <mutex>
#include <set>

// Python sets and reads these through ctypes.
extern "C" {
int64_t stand_in_count = 0, stand_in_capacity = 0, stand_in_has_float64 = 1;
int64_t stand_in_streams = 0, stand_in_contexts = 0;  // The second has a bit for each device that was used.
void (*stand_in_on_wait)(bool drains) = nullptr;
}

namespace torch::autograd {
int get_current_graph_task_id();  // Its header would double the time to compile.
}

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IValue;
using c10::Stream;

constexpr auto KIND = c10::DeviceType::PrivateUse1;

thread_local DeviceIndex current_index = 0;
thread_local c10::StreamId current_stream = 0;

bool on_device(const Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == KIND;
}

std::mutex books;

void use_device(DeviceIndex index) {
  stand_in_contexts |= int64_t(1) << index;
}

// Queues. A point in them has, for each stream, the number of its last event that the point comes after. Under BACKWARD
// it has that of the last kernel of a backward pass. A wait drains the device if no such kernel is left behind it.

using Point = std::map<c10::StreamId, int64_t>;
constexpr c10::StreamId BACKWARD = INT64_MIN;
auto& ends = *new std::map<c10::StreamId, Point>;  // of each stream
auto& done = *new Point;                           // as far as the host has waited, which is all that it can know

Point end_of(c10::StreamId stream) {
  std::lock_guard lock(books);
  return ends[stream];
}

void come_after(Point& point, const Point& earlier) {
  for (auto [stream, number] : earlier) {
    point[stream] = std::max(point[stream], number);
  }
}

void note_kernel() {
  if (current_stream == 0 && torch::autograd::get_current_graph_task_id() >= 0) {
    std::lock_guard lock(books);
    ends[0][BACKWARD]++;
  }
}

void host_waits(Point until = end_of(current_stream)) {
  {
    std::lock_guard lock(books);
    come_after(done, until);
  }
  if (stand_in_on_wait) {
    stand_in_on_wait(until[BACKWARD] == end_of(0)[BACKWARD]);
  }
}

// Memory

auto& device_blocks = *new std::map<void*, size_t>;  // Never destroyed: tensors are freed after static objects are.
auto& pinned_blocks = *new std::map<const void*, size_t>;
int64_t held = 0, peak = 0;

struct DeviceMemory : c10::DeviceAllocator {
  at::DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(books);
    TORCH_CHECK_WITH(OutOfMemoryError, held + int64_t(bytes) <= stand_in_capacity,
                     "Stand-in out of memory. Tried to allocate ", bytes, " bytes. GPU ", int(current_index),
                     " has a total capacity of ", stand_in_capacity, " bytes. See the documentation.");
    use_device(current_index);
    void* block = c10::alloc_cpu(bytes);
    if (block) {
      device_blocks[block] = bytes;
      peak = std::max(peak, held += bytes);
    }
    return {block, block, release, Device(KIND, current_index)};
  }
  static void release(void* block) {
    std::lock_guard lock(books);
    held -= device_blocks.extract(block).mapped();
    c10::free_cpu(block);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const at::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = held;
    stats.allocated_bytes[0].peak = peak;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { peak = held; }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override { return {stand_in_capacity - held, stand_in_capacity}; }
} device_memory;

struct PinnedMemory : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(books);
    void* block = c10::alloc_cpu(bytes);
    pinned_blocks[block] = bytes;
    return {block, block, release, at::kCPU};
  }
  static void release(void* block) {
    std::lock_guard lock(books);
    pinned_blocks.erase(block);
    c10::free_cpu(block);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_memory;

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  auto block = device_memory.allocate(bytes);
  std::copy_n(static_cast<const char*>(storage.data()), std::min(bytes, storage.nbytes()), static_cast<char*>(block.get()));
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(bytes);
}

// Devices, streams and events

struct Runtime : c10::impl::DeviceGuardImplInterface {
  struct Event {
    std::chrono::steady_clock::time_point moment;
    c10::StreamId stream;
    Point point;
  };
  static Event& as_event(void* event) { return *static_cast<Event*>(event); }

  c10::DeviceType type() const override { return KIND; }
  DeviceIndex deviceCount() const noexcept override { return stand_in_count; }
  Device getDevice() const override { return Device(KIND, current_index); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < stand_in_count, "invalid device ordinal ", int(device.index()));
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Device indexed(Device device) const { return device.has_index() ? device : getDevice(); }
  Stream getStream(Device device) const override { return Stream(Stream::UNSAFE, indexed(device), current_stream); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, indexed(device)); }
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, indexed(device), ++stand_in_streams);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getDefaultStream(device); }
  Stream exchangeStream(Stream stream) const override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_stream, stream.id()));
  }
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    destroyEvent(*event, 0);
    std::lock_guard lock(books);
    ends[stream.id()][stream.id()]++;
    *event = new Event{std::chrono::steady_clock::now(), stream.id(), ends[stream.id()]};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  double elapsedTime(void* first, void* second, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(as_event(second).moment - as_event(first).moment).count();
  }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard lock(books);
    come_after(ends[stream.id()], as_event(event).point);
  }
  bool queryEvent(void* event) const override {
    std::lock_guard lock(books);
    return done[as_event(event).stream] >= as_event(event).point[as_event(event).stream];
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void* event) const override {
    if (!queryEvent(event)) {
      host_waits(as_event(event).point);
    }
  }
  void synchronizeStream(const Stream& stream) const override {
    use_device(stream.device_index());
    host_waits(end_of(stream.id()));
  }
  void synchronizeDevice(DeviceIndex index) const override {
    use_device(index < 0 ? current_index : index);
    Point all;
    {
      std::lock_guard lock(books);
      for (auto& [_, end] : ends) {
        come_after(all, end);
      }
    }
    host_waits(all);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Runtime);

// The device has a generator of its own, which starts from a seed that no run can know.
at::Generator& generator() {
  static at::Generator own = at::detail::createCPUGenerator(c10::detail::getNonDeterministicRandom());
  return own;
}

void swap_generators() {
  at::Generator hosts = at::detail::getDefaultCPUGenerator();
  Tensor state = hosts.get_state();
  hosts.set_state(generator().get_state());
  generator().set_state(state);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return stand_in_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return generator(); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* block) const override {
    std::lock_guard lock(books);
    return pinned_blocks.contains(block);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override { resize_storage(storage, bytes); }
};

const bool registered = [] {
  c10::SetAllocator(KIND, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

// Making and copying tensors

// A CPU tensor on the same bytes. A kernel that enlarges it gets new ones, which `run_on_host` copies back.
Tensor host_view(const Tensor& tensor) {
  if (!on_device(tensor)) {
    return tensor;
  }
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(storage.nbytes() || !tensor.numel(), "an illegal memory access: the tensor's storage has been freed");
  at::DataPtr bytes(storage.mutable_data(), new c10::Storage(storage),
                    [](void* kept) { delete static_cast<c10::Storage*>(kept); }, at::kCPU);
  c10::Storage shared({}, storage.nbytes(), std::move(bytes), c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(shared), c10::DispatchKey::CPU, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  TORCH_CHECK_TYPE(stand_in_has_float64 || type != at::kDouble, "this device has no float64");
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, keys, c10::dtype_or_default(type));
}

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout> layout,
             std::optional<Device> device, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  Tensor form = at::detail::empty_meta(sizes, at::kByte, format);
  return empty_strided(sizes, form.strides(), type, layout, device, pinned);
}

const Tensor& resize_in_place(const Tensor& tensor, c10::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes || format) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(format.value_or(at::MemoryFormat::Contiguous));
  }
  size_t needed = at::detail::computeStorageNbytes(sizes, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), needed);
  }
  return tensor;
}

Tensor copy_values(const Tensor& from, const Tensor& to, bool non_blocking) {
  note_kernel();
  if (on_device(from) != on_device(to) && !non_blocking && to.numel()) {
    host_waits();
  }
  host_view(to).copy_(host_view(from));
  return to;
}

// All other kernels

template <typename Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) {
    return change(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& each : value.toListRef()) {
    changed.push_back(map_tensors(each, change));
  }
  return changed;
}

// Those that torch.use_deterministic_algorithms lists as refused on CUDA, as far as classifiers meet them.
const std::set<std::string> NOT_DETERMINISTIC = {
    "aten::_adaptive_avg_pool2d_backward", "aten::_adaptive_avg_pool3d_backward", "aten::adaptive_max_pool2d_backward",
    "aten::avg_pool3d_backward",           "aten::grid_sampler_2d_backward",      "aten::nll_loss2d_forward",
};

// CUDA takes a CPU tensor in two places only: as one number that is read, and as an index.
Device common_device(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> values) {
  std::optional<Device> found;
  for (size_t place = 0; place < values.size(); place++) {
    const c10::Argument& argument = schema.arguments()[place];
    bool indexes = argument.name() == "indices" && values[place].isList();
    map_tensors(values[place], [&](const Tensor& tensor) {
      if (tensor.defined() && (on_device(tensor) || !(indexes || (tensor.dim() == 0 && !argument.alias_info())))) {
        found = found.value_or(tensor.device());
        TORCH_CHECK(tensor.device() == *found, "Expected all tensors to be on the same device, but ", schema.name(),
                    " got ", argument.name(), " on ", tensor.device(), " and others on ", *found);
      }
      if (indexes && tensor.defined() && (!on_device(tensor) || tensor.scalar_type() == at::kBool)) {
        host_waits();
      }
      return tensor;
    });
  }
  return found.value_or(Device(KIND, current_index));
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  std::vector<IValue> given = torch::jit::pop(*stack, schema.arguments().size()), views;
  Device device = common_device(schema, given);
  note_kernel();
  if (NOT_DETERMINISTIC.contains(schema.name())) {
    at::globalContext().alertNotDeterministic(schema.name());
  }
  bool shaped_by_values = op.hasTag(at::Tag::dynamic_output_shape) && schema.name() != "aten::index";
  if (shaped_by_values || op.hasTag(at::Tag::data_dependent_output)) {
    host_waits();
  }
  for (const IValue& value : given) {
    views.push_back(value.isDevice() ? IValue(Device(at::kCPU)) : map_tensors(value, host_view));
  }

  torch::jit::Stack call = views;
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) {
    swap_generators();
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &call);
  if (draws) {
    swap_generators();
  }

  for (size_t place = 0; place < given.size(); place++) {
    if (schema.arguments()[place].alias_info() && given[place].isTensor() && on_device(given[place].toTensor())) {
      const Tensor &written = given[place].toTensor(), &view = views[place].toTensor();
      if (view.sizes() != written.sizes() || view.strides() != written.strides()) {
        copy_values(view.clone(), resize_in_place(written, view.sizes(), {}), true);
      }
    }
  }
  for (const IValue& result : call) {
    stack->push_back(map_tensors(result, [&](const Tensor& tensor) -> Tensor {
      for (size_t place = 0; place < given.size(); place++) {
        if (schema.arguments()[place].alias_info() && views[place].isTensor() && views[place].toTensor().is_same(tensor)) {
          return given[place].toTensor();
        }
      }
      return tensor.defined() ? tensor.to(device, tensor.scalar_type(), /*non_blocking=*/true) : tensor;
    }));
  }
}

// These only describe memory, so the CPU's kernels can take the device's tensors as they are.
void run_as_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace

TORCH_LIBRARY(stand_in, library) {
  library.def("host_view", host_view);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_in_place);
  library.impl("_copy_from", copy_values);
  library.impl("_has_compatible_shallow_copy_type", [](const Tensor& first, const Tensor& second) {
    return !first.is_meta() && !second.is_meta();  // As with CUDA, `weight.data = ...` may change the device.
  });
  library.impl("record_stream", [](Tensor&, Stream) {});
  for (const char* name : {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
                           "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_as_view>());
  }
  // torch has generic forms of these, which either ask the device for a kernel of its own or round in another way.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

// Autocast follows the lists that torch's header gives for CUDA.

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

namespace at::autocast {
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define IN_HALF(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define IN_FLOAT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define IN_FLOAT_UNLESS_TOLD(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define IN_THE_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(IN_HALF)
  AT_FORALL_FP32(IN_FLOAT)
  AT_FORALL_FP32_SET_OPT_DTYPE(IN_FLOAT_UNLESS_TOLD)
  AT_FORALL_PROMOTE(IN_THE_WIDEST)
}
}  // namespace at::autocast
