// What fake_npu.py needs of a device, for the releases of torch that cannot be given it from Python.

#include <ATen/core/TensorBase.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

struct _object;                                    // PyObject
_object* THPVariable_Wrap(const at::TensorBase&);  // its header would take a minute to compile

namespace {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kNpu, 0);
const c10::Stream kStream(c10::Stream::DEFAULT, kDevice);

// One device with one stream, on which everything has always finished.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const noexcept override { return kStream; }
  c10::Stream getDefaultStream(c10::Device) const override { return kStream; }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return kStream; }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

}  // namespace

extern "C" void register_device() {
  c10::impl::DeviceGuardImplRegistrar(kNpu, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
}

// An empty tensor on the device, with the dtype of the host tensor that is given.
extern "C" _object* empty_like(const c10::TensorImpl* host) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, kDevice));
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return THPVariable_Wrap(at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys, host->dtype()));
}
