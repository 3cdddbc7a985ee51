#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <tuple>
#include <vector>

#include "base/pages.h"
#include "device/region.h"

namespace ckpt::device {

// Copies host bytes to devices, on the side streams. Thread-safe.
//
// The driver takes unpinned memory at one core's speed, however many threads call it. So each
// caller packs its bytes into a pinned buffer. Those are used in turn, so that nobody has to sleep
// while the engine keeps up.
class Upload {
 public:
  struct Copy {
    int device = 0;
    std::byte* to = nullptr;
    const std::byte* from = nullptr;
    const Pattern* pattern = nullptr;
  };

  explicit Upload(Streams streams) : streams_(std::move(streams)) {}

  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  ~Upload() { std::ignore = finish(); }

  // Returns when `from` is no longer needed.
  Status send(std::span<const Copy> copies);
  // Waits until all has arrived. Even if it fails, no copy is left running.
  Status finish() const { return streams_.finish(); }

 private:
  struct Buffer {
    Pages pages;
    std::unique_ptr<Registration> registration;  // after the pages, so that it goes before them
    std::vector<std::unique_ptr<Event>> sent;    // one for each device that reads it
  };
  Result<std::unique_ptr<Buffer>> take(std::uint64_t bytes);
  Status send_through(Buffer& buffer, std::span<const Copy> copies) const;

  Streams streams_;
  std::mutex mutex_;
  std::deque<std::unique_ptr<Buffer>> used_;  // the oldest first
};

}  // namespace ckpt::device
