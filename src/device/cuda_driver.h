// libcuda, loaded at run time.
#pragma once

#include <cudaTypedefs.h>

#include "ckpt/result.h"

// Each function with the version of its signature, which is what the driver must be asked for.
#define CKPT_CUDA_FUNCTIONS(X)                \
  X(cuInit, 2000)                             \
  X(cuGetErrorName, 6000)                     \
  X(cuDeviceGet, 2000)                        \
  X(cuDevicePrimaryCtxRetain, 7000)           \
  X(cuCtxPushCurrent, 4000)                   \
  X(cuCtxPopCurrent, 4000)                    \
  X(cuCtxSynchronize, 2000)                   \
  X(cuThreadExchangeStreamCaptureMode, 10010) \
  X(cuStreamCreate, 2000)                     \
  X(cuStreamDestroy, 4000)                    \
  X(cuStreamSynchronize, 2000)                \
  X(cuStreamWaitEvent, 3020)                  \
  X(cuEventCreate, 2000)                      \
  X(cuEventRecord, 2000)                      \
  X(cuEventQuery, 2000)                       \
  X(cuEventDestroy, 4000)                     \
  X(cuMemHostRegister, 6050)                  \
  X(cuMemHostUnregister, 4000)                \
  X(cuMemcpyDtoHAsync, 3020)                  \
  X(cuMemcpyHtoDAsync, 3020)                  \
  X(cuMemcpy2DAsync, 3020)

namespace ckpt::device {

// cuda.h renames some functions by macro. Members are renamed alike wherever they are used.
struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CKPT_CUDA_MEMBER(name, version) PFN_##name##_v##version name = nullptr;
  CKPT_CUDA_FUNCTIONS(CKPT_CUDA_MEMBER)
#undef CKPT_CUDA_MEMBER

  [[nodiscard]] Status check(CUresult result, const char* doing) const;
};

// Loaded once, and never unloaded.
Result<const Driver*> load_driver();

struct Context {
  const Driver* driver = nullptr;
  CUcontext handle = nullptr;
};

// Retained for the life of the process, as the CUDA runtime does.
Result<Context> primary_context(int device);

// Makes a context current, and this thread's calls harmless to another's graph capture.
class InContext {
 public:
  explicit InContext(const Context& context);
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool pushed_;
};

}  // namespace ckpt::device
