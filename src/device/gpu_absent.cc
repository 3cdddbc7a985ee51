// Stands in for gpu_cuda.cc in a build without the CUDA headers.
#include "base/status.h"
#include "device/gpu.h"

namespace ckpt::device {
namespace {

Error host_only() {
  return fail(Code::kUnsupported,
              "this ckpt was built without the CUDA headers and handles host memory only; install "
              "the CUDA Toolkit, or set CUDA_HOME, and build it again");
}

}  // namespace

Result<std::shared_ptr<SideStream>> open_side_stream(int /*device*/) { return host_only(); }

Result<std::unique_ptr<Registration>> register_memory(int /*device*/, std::byte* /*data*/,
                                                      std::uint64_t /*bytes*/) {
  return host_only();
}

}  // namespace ckpt::device
