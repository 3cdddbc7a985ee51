#include "device/cuda_driver.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "base/status.h"

namespace ckpt::device {
namespace {

// The form that every driver since 11.3 exports under this name.
using GetProcAddress = CUresult (*)(const char*, void**, int, cuuint64_t);

template <typename Function>
Status resolve(GetProcAddress get, const char* name, int version, Function& function) {
  void* address = nullptr;
  if (get(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM) != CUDA_SUCCESS ||
      address == nullptr) {
    return fail(Code::kDevice, "the CUDA driver lacks {}", name);
  }
  function = reinterpret_cast<Function>(address);
  return {};
}

Result<Driver> load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return fail(Code::kDevice, "cannot load the CUDA driver: {}", dlerror());
  const auto get = reinterpret_cast<GetProcAddress>(dlsym(library, "cuGetProcAddress"));
  if (get == nullptr) return fail(Code::kDevice, "the CUDA driver is older than 11.3");
  Driver driver;
#define CKPT_CUDA_RESOLVE(name, version) CKPT_TRY(resolve(get, #name, version, driver.name));
  CKPT_CUDA_FUNCTIONS(CKPT_CUDA_RESOLVE)
#undef CKPT_CUDA_RESOLVE
  CKPT_TRY(driver.check(driver.cuInit(0), "start"));
  return driver;
}

}  // namespace

Status Driver::check(CUresult result, const char* doing) const {
  if (result == CUDA_SUCCESS) return {};
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  return fail(Code::kDevice, "CUDA cannot {}: {} ({})", doing, name == nullptr ? "error" : name,
              static_cast<int>(result));
}

Result<const Driver*> load_driver() {
  static const auto* const loaded = new Result<Driver>(load());
  if (!*loaded) return loaded->error();
  return &**loaded;
}

Result<Context> primary_context(int device) {
  CKPT_LET(const Driver* driver, load_driver());
  static std::mutex mutex;
  static auto* const contexts = new std::map<int, CUcontext>();
  const std::lock_guard lock(mutex);
  CUcontext& context = (*contexts)[device];
  if (context == nullptr) {
    const std::string doing = fmt::format("open device {}", device);
    CUdevice handle = 0;
    CKPT_TRY(driver->check(driver->cuDeviceGet(&handle, device), doing.c_str()));
    CKPT_TRY(driver->check(driver->cuDevicePrimaryCtxRetain(&context, handle), doing.c_str()));
  }
  return Context{driver, context};
}

// If the push fails, so does the call that follows it, and that reports why.
InContext::InContext(const Context& context)
    : driver_(*context.driver), pushed_(driver_.cuCtxPushCurrent(context.handle) == CUDA_SUCCESS) {
  driver_.cuThreadExchangeStreamCaptureMode(&mode_);
}

InContext::~InContext() {
  driver_.cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  if (pushed_) driver_.cuCtxPopCurrent(&popped);
}

}  // namespace ckpt::device
