// The few things ckpt asks of CUDA. The driver is loaded on first use, so one binary serves
// machines with and without it. Every call works on any thread, in the device's primary context.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/pattern.h"
#include "base/sizes.h"
#include "ckpt/result.h"

namespace ckpt::device {

// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  // Sleeps until the stream has passed it.
  virtual Status wait() = 0;
};

enum class Direction : std::uint8_t { kToHost, kToDevice };

// A stream of our own, which runs beside the trainer's. Thread-safe.
class SideStream {
 public:
  virtual ~SideStream() = default;
  // The host side of one copy must not span two registrations.
  virtual Status copy(Direction direction, std::byte* to, const std::byte* from,
                      const Rows& rows) = 0;
  virtual Result<std::unique_ptr<Event>> mark() = 0;
  // What is queued here from now on runs after what `stream` holds now.
  virtual Status follow(void* stream) = 0;
  // What is queued on `stream` from now on runs after what this one holds now.
  virtual Status lead(void* stream) = 0;
  // At this point, other streams' copies get their turn. Only a few may be pending.
  virtual Status give_way() = 0;
  // Sleeps until this stream is empty. Even if it fails, no copy is left running.
  virtual Status finish() = 0;
  // Sleeps until every stream of the device is empty.
  virtual Status finish_device() = 0;
};

Result<std::shared_ptr<SideStream>> open_side_stream(int device);

// Host memory that all devices can copy to without blocking the caller, until this is destroyed.
class Registration {
 public:
  virtual ~Registration() = default;
};

// Memory is registered in pieces of this size, counted from its start.
inline constexpr std::uint64_t kRegistrationBytes = 256 * kMiB;

Result<std::unique_ptr<Registration>> register_memory(int device, std::byte* data,
                                                      std::uint64_t bytes);

}  // namespace ckpt::device
