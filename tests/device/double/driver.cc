// A test double of libcuda.so.1: the entry points, and the rules that each one enforces. Where the
// real driver would forgive or crash, as with a destroyed handle, this one refuses.
#include <cudaTypedefs.h>

#include <cstdio>
#include <cstring>
#include <limits>
#include <string_view>
#include <utility>

#include "machine.h"

namespace cuda_double {
namespace {

constexpr std::size_t kMaxPitch = std::numeric_limits<std::int32_t>::max();
constexpr CUresult kInjected = CUDA_ERROR_LAUNCH_FAILED;

// A context's handle is the address of its device's element here.
std::array<char, kDevices> contexts;

// Trivially destructible, since calls also come from the destructors that run as a thread ends.
struct ThreadState {
  std::array<int, 16> devices{};  // the stack of current contexts
  std::size_t depth = 0;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};
thread_local ThreadState caller;

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(&contexts.at(device)); }

// One call into the driver.
struct Call {
  Machine& machine = Machine::get();
  Lock lock{machine.mutex};
  int device = caller.depth == 0 ? -1 : caller.devices.at(caller.depth - 1);

  // Null if it is not a live stream of the current context.
  [[nodiscard]] std::shared_ptr<Stream> stream(CUstream handle) const {
    if (handle == nullptr) return machine.legacy.at(device);
    const auto found = machine.streams.find(handle);
    return found == machine.streams.end() || found->second->device != device ? nullptr
                                                                             : found->second;
  }
  [[nodiscard]] Event* event(CUevent handle) const {
    const auto found = machine.events.find(handle);
    return found == machine.events.end() ? nullptr : found->second.get();
  }
};

enum class Needs : std::uint8_t { kInit, kContext };

template <typename Body>
CUresult enter(const char* name, Needs needs, Body body) {
  Call call;
  if (call.machine.failing.erase(name) > 0) {
    ++call.machine.counts.injected_failures;
    return kInjected;
  }
  CUresult result = CUDA_ERROR_NOT_INITIALIZED;
  if (call.machine.initialised) {
    result = needs == Needs::kContext && call.device < 0 ? CUDA_ERROR_INVALID_CONTEXT : body(call);
  }
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) {
    ++call.machine.counts.refusals;
    std::fprintf(stderr, "libcuda double: %s refused with error %d\n", name, result);
  }
  return result;
}

template <typename Body>
CUresult on_stream(const char* name, CUstream handle, Body body) {
  return enter(name, Needs::kContext, [&](Call& call) {
    const std::shared_ptr<Stream> stream = call.stream(handle);
    return stream ? body(call, stream) : CUDA_ERROR_INVALID_HANDLE;
  });
}

using StreamRef = const std::shared_ptr<Stream>&;

// ---- Devices and contexts ----

CUresult init(unsigned flags) {
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  Call().machine.initialised = true;
  return CUDA_SUCCESS;
}

CUresult error_name(CUresult error, const char** name) {
  switch (error) {
    case kInjected:
      *name = "CUDA_ERROR_LAUNCH_FAILED";
      return CUDA_SUCCESS;
    case CUDA_ERROR_INVALID_DEVICE:
      *name = "CUDA_ERROR_INVALID_DEVICE";
      return CUDA_SUCCESS;
    default:
      *name = nullptr;
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult device_count(int* count) {
  return enter("cuDeviceGetCount", Needs::kInit, [&](Call&) {
    *count = kDevices;
    return CUDA_SUCCESS;
  });
}

CUresult device_get(CUdevice* device, int ordinal) {
  return enter("cuDeviceGet", Needs::kInit, [&](Call&) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
  });
}

CUresult retain_context(CUcontext* context, CUdevice device) {
  return enter("cuDevicePrimaryCtxRetain", Needs::kInit, [&](Call&) {
    if (device < 0 || device >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
    *context = context_of(device);
    return CUDA_SUCCESS;
  });
}

CUresult push_context(CUcontext context) {
  return enter("cuCtxPushCurrent", Needs::kInit, [&](Call&) {
    for (int device = 0; device < kDevices; ++device) {
      if (context != context_of(device)) continue;
      caller.devices.at(caller.depth++) = device;
      return CUDA_SUCCESS;
    }
    return CUDA_ERROR_INVALID_CONTEXT;
  });
}

CUresult pop_context(CUcontext* context) {
  return enter("cuCtxPopCurrent", Needs::kContext, [&](Call& call) {
    if (context != nullptr) *context = context_of(call.device);
    --caller.depth;
    return CUDA_SUCCESS;
  });
}

CUresult current_context(CUcontext* context) {
  return enter("cuCtxGetCurrent", Needs::kInit, [&](Call& call) {
    *context = call.device < 0 ? nullptr : context_of(call.device);
    return CUDA_SUCCESS;
  });
}

CUresult synchronize_context() {
  return enter("cuCtxSynchronize", Needs::kContext, [](Call& call) {
    call.machine.synchronize(call.lock, call.device);
    return CUDA_SUCCESS;
  });
}

CUresult exchange_capture_mode(CUstreamCaptureMode* mode) {
  std::swap(*mode, caller.capture_mode);
  return CUDA_SUCCESS;
}

// ---- Streams and events ----

CUresult create_stream(CUstream* handle, unsigned flags) {
  return enter("cuStreamCreate", Needs::kContext, [&](Call& call) {
    auto stream = std::make_shared<Stream>(
        Stream{.device = call.device, .blocking = (flags & CU_STREAM_NON_BLOCKING) == 0});
    *handle = reinterpret_cast<CUstream>(stream.get());
    call.machine.streams[*handle] = std::move(stream);
    return CUDA_SUCCESS;
  });
}

CUresult destroy_stream(CUstream handle) {
  return on_stream("cuStreamDestroy", handle, [&](Call& call, StreamRef) {
    return call.machine.streams.erase(handle) > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
  });
}

CUresult query_stream(CUstream handle) {
  return on_stream("cuStreamQuery", handle, [](Call&, StreamRef stream) {
    return stream->done == stream->queued ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult synchronize_stream(CUstream handle) {
  return on_stream("cuStreamSynchronize", handle, [](Call& call, StreamRef stream) {
    call.machine.wait(call.lock, {stream, stream->queued});
    return CUDA_SUCCESS;
  });
}

// It waits for what the event holds now, which is nothing if it was never recorded.
CUresult stream_wait(CUstream handle, CUevent awaited, unsigned /*flags*/) {
  return on_stream("cuStreamWaitEvent", handle, [&](Call& call, StreamRef stream) {
    const Event* event = call.event(awaited);
    if (event == nullptr) return CUDA_ERROR_INVALID_HANDLE;
    call.machine.enqueue(stream, {.after = {event->point}});
    return CUDA_SUCCESS;
  });
}

CUresult launch_host_function(CUstream handle, CUhostFn function, void* data) {
  return on_stream("cuLaunchHostFunc", handle, [&](Call& call, StreamRef stream) {
    call.machine.enqueue(stream, {Work::Kind::kHostFunction, [=] { function(data); }, {}});
    return CUDA_SUCCESS;
  });
}

CUresult create_event(CUevent* handle, unsigned flags) {
  return enter("cuEventCreate", Needs::kContext, [&](Call& call) {
    if ((flags & CU_EVENT_BLOCKING_SYNC) != 0) ++call.machine.counts.blocking_events;
    auto event = std::make_unique<Event>(Event{.device = call.device});
    *handle = reinterpret_cast<CUevent>(event.get());
    call.machine.events[*handle] = std::move(event);
    return CUDA_SUCCESS;
  });
}

CUresult record_event(CUevent recorded, CUstream handle) {
  return on_stream("cuEventRecord", handle, [&](Call& call, StreamRef stream) {
    Event* event = call.event(recorded);
    if (event == nullptr || event->device != stream->device) return CUDA_ERROR_INVALID_HANDLE;
    event->point = call.machine.enqueue(stream, {});
    return CUDA_SUCCESS;
  });
}

CUresult query_event(CUevent handle) {
  return enter("cuEventQuery", Needs::kContext, [&](Call& call) {
    const Event* event = call.event(handle);
    if (event == nullptr) return CUDA_ERROR_INVALID_HANDLE;
    return event->point.passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult destroy_event(CUevent handle) {
  return enter("cuEventDestroy", Needs::kContext, [&](Call& call) {
    return call.machine.events.erase(handle) > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
  });
}

// ---- Memory ----

std::uintptr_t address_of(const void* host) { return reinterpret_cast<std::uintptr_t>(host); }

CUresult allocate(CUdeviceptr* address, std::size_t bytes) {
  return enter("cuMemAlloc", Needs::kContext,
               [&](Call& call) { return call.machine.allocate(call.device, bytes, *address); });
}

CUresult release(CUdeviceptr address) {
  return enter("cuMemFree", Needs::kContext,
               [&](Call& call) { return call.machine.release(call.lock, address); });
}

CUresult pin(void* host, std::size_t bytes, unsigned flags) {
  return enter("cuMemHostRegister", Needs::kContext, [&](Call& call) {
    return call.machine.pin(address_of(host),
                            {call.device, bytes, (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0});
  });
}

CUresult unpin(void* host) {
  return enter("cuMemHostUnregister", Needs::kContext,
               [&](Call& call) { return call.machine.unpin(call.lock, address_of(host)); });
}

CUresult set_bytes(CUdeviceptr address, unsigned char value, std::size_t bytes, CUstream handle) {
  return on_stream("cuMemsetD8Async", handle, [&](Call& call, StreamRef stream) {
    std::byte* backing = call.machine.backing(stream->device, address, bytes);
    if (backing == nullptr) return CUDA_ERROR_INVALID_VALUE;
    call.machine.enqueue(stream,
                         {Work::Kind::kKernel, [=] { std::memset(backing, value, bytes); }, {}});
    return CUDA_SUCCESS;
  });
}

CUresult copy_to_host(void* host, CUdeviceptr device, std::size_t bytes, CUstream handle) {
  return on_stream("cuMemcpyDtoHAsync", handle, [&](Call& call, StreamRef stream) {
    return call.machine.copy(call.lock, stream, {true, device, address_of(host), bytes});
  });
}

CUresult copy_to_device(CUdeviceptr device, const void* host, std::size_t bytes, CUstream handle) {
  return on_stream("cuMemcpyHtoDAsync", handle, [&](Call& call, StreamRef stream) {
    return call.machine.copy(call.lock, stream, {false, device, address_of(host), bytes});
  });
}

CUresult copy_2d(const CUDA_MEMCPY2D* given, CUstream handle) {
  return on_stream("cuMemcpy2DAsync", handle, [&](Call& call, StreamRef stream) {
    const CUDA_MEMCPY2D& c = *given;
    if (c.srcPitch < c.WidthInBytes + c.srcXInBytes || c.srcPitch > kMaxPitch ||
        c.dstPitch < c.WidthInBytes + c.dstXInBytes || c.dstPitch > kMaxPitch) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    const std::size_t from = c.srcY * c.srcPitch + c.srcXInBytes;
    const std::size_t to = c.dstY * c.dstPitch + c.dstXInBytes;
    if (c.srcMemoryType == CU_MEMORYTYPE_DEVICE && c.dstMemoryType == CU_MEMORYTYPE_HOST) {
      return call.machine.copy(call.lock, stream,
                               {true, c.srcDevice + from, address_of(c.dstHost) + to,
                                c.WidthInBytes, c.Height, c.srcPitch, c.dstPitch});
    }
    if (c.srcMemoryType == CU_MEMORYTYPE_HOST && c.dstMemoryType == CU_MEMORYTYPE_DEVICE) {
      return call.machine.copy(call.lock, stream,
                               {false, c.dstDevice + to, address_of(c.srcHost) + from,
                                c.WidthInBytes, c.Height, c.dstPitch, c.srcPitch});
    }
    return CUDA_ERROR_NOT_SUPPORTED;
  });
}

// ---- Look-up ----

// Another version could mean another signature, so only the one implemented here is given out. The
// cast has the compiler check that signature against NVIDIA's.
void* find(std::string_view wanted, int wanted_version) {
#define OFFER(name, version, function)                                              \
  if (wanted == #name && wanted_version == (version)) {                             \
    return reinterpret_cast<void*>(static_cast<PFN_##name##_v##version>(function)); \
  }
  OFFER(cuInit, 2000, init)
  OFFER(cuGetErrorName, 6000, error_name)
  OFFER(cuDeviceGetCount, 2000, device_count)
  OFFER(cuDeviceGet, 2000, device_get)
  OFFER(cuDevicePrimaryCtxRetain, 7000, retain_context)
  OFFER(cuCtxPushCurrent, 4000, push_context)
  OFFER(cuCtxPopCurrent, 4000, pop_context)
  OFFER(cuCtxGetCurrent, 4000, current_context)
  OFFER(cuCtxSynchronize, 2000, synchronize_context)
  OFFER(cuThreadExchangeStreamCaptureMode, 10010, exchange_capture_mode)
  OFFER(cuStreamCreate, 2000, create_stream)
  OFFER(cuStreamDestroy, 4000, destroy_stream)
  OFFER(cuStreamQuery, 2000, query_stream)
  OFFER(cuStreamSynchronize, 2000, synchronize_stream)
  OFFER(cuStreamWaitEvent, 3020, stream_wait)
  OFFER(cuLaunchHostFunc, 10000, launch_host_function)
  OFFER(cuEventCreate, 2000, create_event)
  OFFER(cuEventRecord, 2000, record_event)
  OFFER(cuEventQuery, 2000, query_event)
  OFFER(cuEventDestroy, 4000, destroy_event)
  OFFER(cuMemAlloc, 3020, allocate)
  OFFER(cuMemFree, 3020, release)
  OFFER(cuMemHostRegister, 6050, pin)
  OFFER(cuMemHostUnregister, 4000, unpin)
  OFFER(cuMemsetD8Async, 3020, set_bytes)
  OFFER(cuMemcpyDtoHAsync, 3020, copy_to_host)
  OFFER(cuMemcpyHtoDAsync, 3020, copy_to_device)
  OFFER(cuMemcpy2DAsync, 3020, copy_2d)
#undef OFFER
  return nullptr;
}

Counts counts() {
  const Call call;
  Counts counts = call.machine.counts;
  counts.live_handles = call.machine.streams.size() + call.machine.events.size();
  return counts;
}

void fail_next(const char* function) { Call().machine.failing.insert(function); }

void hold_copies(bool held) {
  const Call call;
  call.machine.copies_held = held;
  call.machine.changed.notify_all();
}

}  // namespace
}  // namespace cuda_double

// cuda.h gives this name to the newer form with five arguments.
#undef cuGetProcAddress
#pragma GCC visibility push(default)
extern "C" {

// Like the real one, it can succeed and give null.
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
  if (flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) return CUDA_ERROR_NOT_SUPPORTED;
  *function = cuda_double::find(name, version);
  return CUDA_SUCCESS;
}

extern const cuda_double::Hooks cuda_double_hooks;
const cuda_double::Hooks cuda_double_hooks = {cuda_double::counts, cuda_double::fail_next,
                                              cuda_double::hold_copies};
}
#pragma GCC visibility pop
