#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/pages.h"
#include "device/region.h"

namespace ckpt::device {

// Copies host bytes to devices, on the side streams. Thread-safe.
//
// The driver takes unpinned memory at one core's speed, however many threads call it. So each
// caller packs its bytes into a pinned buffer of its own, which is kept for the next.
class Upload {
 public:
  struct Copy {
    int device = 0;
    std::byte* to = nullptr;
    const std::byte* from = nullptr;
    const Pattern* pattern = nullptr;
  };

  explicit Upload(Streams streams) : streams_(std::move(streams)) {}

  // Returns when the bytes have arrived. Even if it fails, no copy is left running.
  Status send(std::span<const Copy> copies);

 private:
  struct Buffer {
    Pages pages;
    std::unique_ptr<Registration> registration;  // last, so that it goes before the pages
  };
  Result<std::unique_ptr<Buffer>> take(std::uint64_t bytes);
  Status queue_all(std::span<const Copy> copies, const Pages& buffer) const;

  Streams streams_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Buffer>> idle_;
};

}  // namespace ckpt::device
