#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>
#include <vector>

#include "base/status.h"
#include "device/cuda_driver.h"
#include "device/gpu.h"

namespace ckpt::device {
namespace {

constexpr std::chrono::microseconds kShortestNap{10};
constexpr std::chrono::microseconds kLongestNap{250};

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(const Context& context) : context_(context), cuda_(*context.driver) {}
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  // Waits that streams have queued on it stay in force.
  ~CudaEvent() override {
    const InContext current(context_);
    if (event_ != nullptr) cuda_.cuEventDestroy(event_);
  }

  // The context must be current for these two.
  Status record(CUstream stream, unsigned flags = 0) {
    CKPT_TRY(cuda_.check(cuda_.cuEventCreate(&event_, flags | CU_EVENT_DISABLE_TIMING),
                         "create an event"));
    return cuda_.check(cuda_.cuEventRecord(event_, stream), "record an event");
  }
  Status hold_back(CUstream stream) {
    return cuda_.check(cuda_.cuStreamWaitEvent(stream, event_, 0), "order two streams");
  }

  // The driver's own wait spins, unless the event is a blocking one. But it takes under 60 of
  // those before it makes whoever records the next, such as a fence, wait for the device.
  Status wait() override {
    const InContext current(context_);
    for (auto nap = kShortestNap;; nap = std::min(nap + kShortestNap, kLongestNap)) {
      const CUresult result = cuda_.cuEventQuery(event_);
      if (result != CUDA_ERROR_NOT_READY) return cuda_.check(result, "finish a copy");
      std::this_thread::sleep_for(nap);
    }
  }

 private:
  Context context_;
  const Driver& cuda_;
  CUevent event_ = nullptr;
};

CUdeviceptr on_device(const std::byte* address) { return reinterpret_cast<CUdeviceptr>(address); }

class CudaStream final : public SideStream {
 public:
  explicit CudaStream(const Context& context) : context_(context), cuda_(*context.driver) {}
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override {
    const InContext current(context_);
    for (CUstream stream : {stream_, detour_}) {
      if (stream != nullptr) cuda_.cuStreamDestroy(stream);
    }
  }

  Status open() {
    const InContext current(context_);
    for (CUstream* stream : {&stream_, &detour_}) {
      // Without the flag, the legacy default stream would wait for every copy.
      CKPT_TRY(
          cuda_.check(cuda_.cuStreamCreate(stream, CU_STREAM_NON_BLOCKING), "create a stream"));
    }
    return {};
  }

  Status copy(Direction direction, std::byte* to, const std::byte* from,
              const Rows& rows) override {
    const InContext current(context_);
    to += rows.to;
    from += rows.from;
    if (rows.count > 1 && std::min(rows.from_stride, rows.to_stride) >= rows.width &&
        std::max(rows.from_stride, rows.to_stride) <= std::numeric_limits<std::int32_t>::max()) {
      return copy_2d(direction, to, from, rows);
    }
    const auto width = static_cast<std::size_t>(rows.width);
    for (std::int64_t i = 0; i < rows.count; ++i) {
      std::byte* target = to + i * rows.to_stride;
      const std::byte* source = from + i * rows.from_stride;
      CKPT_TRY(cuda_.check(direction == Direction::kToHost
                               ? cuda_.cuMemcpyDtoHAsync(target, on_device(source), width, stream_)
                               : cuda_.cuMemcpyHtoDAsync(on_device(target), source, width, stream_),
                           "queue a copy"));
    }
    return {};
  }

  Result<std::unique_ptr<Event>> mark() override {
    const InContext current(context_);
    auto event = std::make_unique<CudaEvent>(context_);
    CKPT_TRY(event->record(stream_));
    return std::unique_ptr<Event>(std::move(event));
  }

  Status follow(void* stream) override { return order(static_cast<CUstream>(stream), stream_); }
  Status lead(void* stream) override { return order(stream_, static_cast<CUstream>(stream)); }

  // The engine leaves a stream only when that is empty or has to wait for another. With plain
  // events, a detour through an idle stream has no such effect.
  Status give_way() override {
    CKPT_TRY(order(stream_, detour_, CU_EVENT_BLOCKING_SYNC));
    return order(detour_, stream_, CU_EVENT_BLOCKING_SYNC);
  }

  Status finish() override {
    const Result<std::unique_ptr<Event>> end = mark();
    Status status = end ? (*end)->wait() : end.error();
    if (!status) {
      // Copies may still be running. This spins, but needs no event.
      const InContext current(context_);
      cuda_.cuStreamSynchronize(stream_);
    }
    return status;
  }

  Status finish_device() override {
    const InContext current(context_);
    return cuda_.check(cuda_.cuCtxSynchronize(), "finish the device's work");
  }

 private:
  Status order(CUstream first, CUstream second, unsigned flags = 0) {
    const InContext current(context_);
    CudaEvent event(context_);
    CKPT_TRY(event.record(first, flags));
    return event.hold_back(second);
  }

  Status copy_2d(Direction direction, std::byte* to, const std::byte* from, const Rows& rows) {
    CUDA_MEMCPY2D copy{};
    if (direction == Direction::kToHost) {
      copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
      copy.srcDevice = on_device(from);
      copy.dstMemoryType = CU_MEMORYTYPE_HOST;
      copy.dstHost = to;
    } else {
      copy.srcMemoryType = CU_MEMORYTYPE_HOST;
      copy.srcHost = from;
      copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
      copy.dstDevice = on_device(to);
    }
    copy.srcPitch = static_cast<std::size_t>(rows.from_stride);
    copy.dstPitch = static_cast<std::size_t>(rows.to_stride);
    copy.WidthInBytes = static_cast<std::size_t>(rows.width);
    copy.Height = static_cast<std::size_t>(rows.count);
    return cuda_.check(cuda_.cuMemcpy2DAsync(&copy, stream_), "queue a strided copy");
  }

  Context context_;
  const Driver& cuda_;
  CUstream stream_ = nullptr;
  CUstream detour_ = nullptr;
};

class CudaRegistration final : public Registration {
 public:
  explicit CudaRegistration(const Context& context) : context_(context) {}
  CudaRegistration(const CudaRegistration&) = delete;
  CudaRegistration& operator=(const CudaRegistration&) = delete;
  ~CudaRegistration() override {
    const InContext current(context_);
    for (std::byte* piece : pieces_) context_.driver->cuMemHostUnregister(piece);
  }

  Status add(std::byte* piece, std::uint64_t bytes) {
    const InContext current(context_);
    CKPT_TRY(context_.driver->check(
        context_.driver->cuMemHostRegister(piece, bytes, CU_MEMHOSTREGISTER_PORTABLE),
        "pin host memory"));
    pieces_.push_back(piece);
    return {};
  }

 private:
  Context context_;
  std::vector<std::byte*> pieces_;
};

}  // namespace

Result<std::shared_ptr<SideStream>> open_side_stream(int device) {
  CKPT_LET(const Context context, primary_context(device));
  const auto stream = std::make_shared<CudaStream>(context);
  CKPT_TRY(stream->open());
  return std::shared_ptr<SideStream>(stream);
}

Result<std::unique_ptr<Registration>> register_memory(int device, std::byte* data,
                                                      std::uint64_t bytes) {
  CKPT_LET(const Context context, primary_context(device));
  auto registration = std::make_unique<CudaRegistration>(context);
  for (std::uint64_t at = 0; at < bytes; at += kRegistrationBytes) {
    CKPT_TRY(registration->add(data + at, std::min(kRegistrationBytes, bytes - at)));
  }
  return std::unique_ptr<Registration>(std::move(registration));
}

}  // namespace ckpt::device
