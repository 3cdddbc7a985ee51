// The devices behind the test double: their memory, and streams that run late.
#pragma once

#include <cuda.h>

#include <array>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "hooks.h"

namespace cuda_double {

using Lock = std::unique_lock<std::mutex>;
struct Stream;

// The moment when a stream has done `count` pieces of work. Without a stream it has always passed.
struct Point {
  std::shared_ptr<Stream> stream;
  std::uint64_t count = 0;
  [[nodiscard]] bool passed() const;
};

struct Work {
  enum class Kind : std::uint8_t { kMarker, kKernel, kCopy, kHostFunction };
  Kind kind = Kind::kMarker;
  std::function<void()> run;
  std::vector<Point> after;
};

struct Stream {
  int device = 0;
  bool blocking = false;  // takes turns with the legacy stream
  std::deque<Work> queue;
  std::uint64_t queued = 0;
  std::uint64_t done = 0;
};

struct Event {
  int device = 0;
  Point point;
};

// The address that callers get is reserved without access, and the bytes are elsewhere.
struct Allocation {
  int device = 0;
  std::size_t bytes = 0;
  std::byte* backing = nullptr;
};

struct Registration {
  int device = 0;
  std::size_t bytes = 0;
  bool portable = false;
};

// `height` rows of `width` bytes, to or from a device.
struct Copy {
  bool to_host = false;
  std::uintptr_t device = 0;
  std::uintptr_t host = 0;
  std::size_t width = 0;
  std::size_t height = 1;
  std::size_t device_pitch = 0;
  std::size_t host_pitch = 0;
};

// Everything is guarded by `mutex`, device memory included: a missing fence gives wrong bytes, as
// on a GPU, and no undefined behaviour.
class Machine {
 public:
  static Machine& get();

  Point enqueue(const std::shared_ptr<Stream>& stream, Work work);
  void wait(Lock& lock, const Point& point);
  void synchronize(Lock& lock, int device);

  CUresult allocate(int device, std::size_t bytes, CUdeviceptr& address);
  CUresult release(Lock& lock, CUdeviceptr address);
  // Null unless the range lies in one allocation of that device.
  [[nodiscard]] std::byte* backing(int device, std::uintptr_t address, std::size_t bytes) const;
  CUresult pin(std::uintptr_t address, const Registration& registration);
  CUresult unpin(Lock& lock, std::uintptr_t address);
  CUresult copy(Lock& lock, const std::shared_ptr<Stream>& stream, const Copy& copy);

  std::mutex mutex;
  std::condition_variable changed;
  bool initialised = false;
  bool copies_held = false;
  Counts counts;
  std::set<std::string> failing;
  std::array<std::shared_ptr<Stream>, kDevices> legacy;
  std::map<CUstream, std::shared_ptr<Stream>> streams;
  std::map<CUevent, std::unique_ptr<Event>> events;

 private:
  enum class Pinned : std::uint8_t { kNo, kYes, kPartly };
  Machine();
  void serve(const std::shared_ptr<Stream>& stream);
  [[nodiscard]] Pinned pinned(int device, std::uintptr_t address, std::size_t bytes) const;

  std::set<std::shared_ptr<Stream>> busy_;  // destroyed streams too, until they are empty
  std::map<std::uintptr_t, Allocation> allocations_;
  std::map<std::uintptr_t, Registration> registrations_;
};

}  // namespace cuda_double
