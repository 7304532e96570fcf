// A PrivateUse1 backend for torch that behaves as CUDA does where a DataLoader can tell.
//
// Its memory is ordinary memory. Arithmetic on its tensors waits for the queue, and then runs on the CPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <bit>
#include <deque>
#include <map>
#include <mutex>

extern "C" {
double device_clock();
double device_idle_at();
void device_wait_until(double moment);
}

namespace {

constexpr auto TYPE = c10::kPrivateUse1;
const c10::Device DEVICE(TYPE, 0);
constexpr size_t PAGE = 4096;
constexpr size_t INLINE_COPY = 1 << 16;  // bytes of pageable memory that CUDA sends without waiting for the queue

pid_t runtime_owner = 0;  // the process that first touched the runtime. Its forks cannot use the device
bool is_capturing = false, is_capture_broken = false;

bool in_bad_fork() { return runtime_owner && runtime_owner != getpid(); }

void use_runtime() {
  TORCH_CHECK(!in_bad_fork(), "Cannot re-initialize the simulated device in a forked subprocess");
  runtime_owner = getpid();
}

// Hands out blocks whose sizes are powers of two, and keeps the freed ones. Forks do not inherit them.
struct CachingAllocator : c10::Allocator {
  const c10::Device device;
  const c10::DeleterFnPtr deleter;
  std::mutex mutex;
  std::map<char*, size_t> sizes;
  std::multimap<size_t, char*> spare;
  long held = 0, mapped = 0;  // the bytes that it has now, and the blocks that it has ever asked the system for

  CachingAllocator(c10::Device device, c10::DeleterFnPtr deleter) : device(device), deleter(deleter) {}

  c10::DataPtr allocate(size_t bytes) override {
    use_runtime();
    is_capture_broken |= is_capturing && device.is_cpu();
    const size_t size = std::bit_ceil(std::max(bytes, PAGE));
    std::lock_guard lock(mutex);
    char* block;
    if (auto found = spare.find(size); found != spare.end()) {
      block = found->second;
      spare.erase(found);
    } else {
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (device.is_cpu() ? MAP_POPULATE : 0);
      block = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0));
      madvise(block, size, MADV_DONTFORK);
      sizes[block] = size;
      held += size;
      mapped++;
    }
    return {block, block, deleter, device};
  }

  void release(void* block) {
    if (in_bad_fork()) abort();
    std::lock_guard lock(mutex);
    spare.emplace(sizes[static_cast<char*>(block)], static_cast<char*>(block));
  }

  bool owns(const void* address) {
    char* byte = static_cast<char*>(const_cast<void*>(address));
    std::lock_guard lock(mutex);
    auto after = sizes.upper_bound(byte);
    return after != sizes.begin() && byte < std::prev(after)->first + std::prev(after)->second;
  }

  void empty_cache() {
    std::lock_guard lock(mutex);
    for (auto [size, block] : spare) {
      munmap(block, size);
      sizes.erase(block);
      held -= size;
    }
    spare.clear();
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

// Never destroyed, as tensors may outlive this library's statics.
CachingAllocator& pinned_memory = *new CachingAllocator(c10::kCPU, [](void* block) { pinned_memory.release(block); });
CachingAllocator& device_memory = *new CachingAllocator(DEVICE, [](void* block) { device_memory.release(block); });

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
}

// A copy from pinned memory. It reads its source as late as it may, so that a change in between shows.
struct QueuedCopy {
  at::Tensor from, to;
  double due;
};
auto& queued_copies = *new std::deque<QueuedCopy>;
std::recursive_mutex copying;

void finish_copies(double until) {
  std::lock_guard lock(copying);
  for (; !queued_copies.empty() && queued_copies.front().due <= until; queued_copies.pop_front()) {
    auto& [from, to, due] = queued_copies.front();
    // A real copy takes no CPU, so one that nothing can read any more is left out.
    if (to.storage().use_count() > 1) on_host(to).copy_(from);
  }
}

void synchronize() {
  use_runtime();
  device_wait_until(device_idle_at());
  finish_copies(device_clock());
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const bool may_queue = non_blocking && from.is_cpu();
  if (may_queue && pinned_memory.owns(from.const_data_ptr())) {
    std::lock_guard lock(copying);
    finish_copies(device_clock());
    queued_copies.push_back({from.detach(), at::native::view(to, to.sizes()), device_idle_at()});
    return to;
  }
  if (!may_queue || from.nbytes() > INLINE_COPY) synchronize();
  on_host(to).copy_(on_host(from));
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (from.sizes() != to.sizes()) to.set_data(from.new_empty(from.sizes(), to.options()));
  return copy_from(from, to, false);
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_generic(sizes, &device_memory, keys, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, keys, c10::dtype_or_default(type));
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes, std::optional<at::MemoryFormat>) {
  if (sizes != tensor.sizes()) tensor.set_data(tensor.new_empty(sizes));
  return tensor;
}

struct Generator : at::CPUGeneratorImpl {
  Generator() {
    device_ = DEVICE;
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

// Any other operator. As on CUDA, a generator must be the device's own.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (auto& argument : *stack) {
    if (!argument.isGenerator()) continue;
    at::Generator generator = argument.toGenerator();
    TORCH_CHECK(generator.device().type() == TYPE, "Expected a 'sim' device type for generator but found 'cpu'");
    argument = at::detail::createCPUGenerator(generator.get<Generator>()->random64());
  }
  at::native::cpu_fallback(op, stack);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override { return pinned_memory.owns(address); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
};

// One device with one stream. An event is the moment at which the work before it ends.
struct Guard : c10::impl::NoOpDeviceGuardImpl<TYPE> {
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(DEVICE); }
  bool queryStream(const c10::Stream&) const override { return device_idle_at() <= device_clock(); }
  void synchronizeStream(const c10::Stream&) const override { synchronize(); }
  void synchronizeDevice(const c10::DeviceIndex) const override { synchronize(); }

  static double& moment(void* event) { return *static_cast<double*>(event); }
  void record(void** event, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {
    use_runtime();
    if (!*event) *event = new double;
    moment(*event) = device_idle_at();
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override { return moment(event) <= device_clock(); }
  void synchronizeEvent(void* event) const override { device_wait_until(moment(event)); }
  double elapsedTime(void* first, void* second, const c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(first) && queryEvent(second), "Both events must be completed");
    return 1000 * (moment(second) - moment(first));
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override {
    if (in_bad_fork()) abort();
    delete static_cast<double*>(event);
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>()); }

extern "C" {

void backend_register() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::impl::registerDeviceGuard(TYPE, new Guard);
  c10::SetAllocator(TYPE, &device_memory);
}

void backend_touch_runtime() { runtime_owner = runtime_owner ? runtime_owner : getpid(); }
bool backend_in_bad_fork() { return in_bad_fork(); }
long backend_device_bytes() { return device_memory.held; }
long backend_pinned_bytes() { return pinned_memory.held; }
long backend_pinned_mappings() { return pinned_memory.mapped; }
void backend_empty_pinned_cache() { pinned_memory.empty_cache(); }
void backend_begin_capture() { is_capturing = true, is_capture_broken = false; }
bool backend_end_capture() { return is_capturing = false, !is_capture_broken; }
}
