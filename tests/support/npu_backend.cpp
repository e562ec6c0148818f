// What fake_npu.py needs of torch's C++: cards and streams that belong to a thread, pinned memory, and tensors.

#include <ATen/core/TensorBase.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <map>
#include <mutex>

struct _object;                                    // PyObject
_object* THPVariable_Wrap(const at::TensorBase&);  // its header would take a minute to compile

namespace {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kCards = 2;
thread_local c10::DeviceIndex card = 0;
thread_local c10::StreamId streams[kCards] = {};

c10::DeviceIndex index_of(c10::Device device) { return device.has_index() ? device.index() : card; }

// Kernels run at once, so events have nothing to wait for.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return kCards; }
  c10::Device getDevice() const override { return {kNpu, card}; }
  c10::Device exchangeDevice(c10::Device device) const override { return {kNpu, std::exchange(card, index_of(device))}; }
  void setDevice(c10::Device device) const override { card = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { card = index_of(device); }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, {kNpu, index_of(device)}, streams[index_of(device)]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    const c10::Stream before = getStream(stream.device());
    streams[index_of(stream.device())] = stream.id();
    return before;
  }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

std::mutex pinning;
auto& pinned = *new std::map<const char*, size_t>();  // it outlives the tensors that are freed at exit

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = std::malloc(size + 1);
    const std::lock_guard<std::mutex> lock(pinning);
    pinned[static_cast<const char*>(data)] = size;
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
  static void release(void* data) {
    const std::lock_guard<std::mutex> lock(pinning);
    pinned.erase(static_cast<const char*>(data));
    std::free(data);
  }
};

// Only some releases of torch have isBuilt and isAvailable, so they are not marked as overrides.
struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator();
    return allocator;
  }
  bool isPinnedPtr(const void* data) const override {
    const std::lock_guard<std::mutex> lock(pinning);
    return pinned.count(static_cast<const char*>(data));
  }
};

}  // namespace

extern "C" void register_device() {
  c10::impl::DeviceGuardImplRegistrar(kNpu, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
}

extern "C" int current_card() { return card; }
extern "C" void set_card(int index) { card = index; }
extern "C" int current_stream(int index) { return streams[index]; }
extern "C" void set_stream(int index, int id) { streams[index] = id; }

// An empty tensor on a card, with the dtype of the host tensor that is given.
extern "C" _object* empty_like(const c10::TensorImpl* host, int index) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, c10::Device(kNpu, index)));
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return THPVariable_Wrap(at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys, host->dtype()));
}
