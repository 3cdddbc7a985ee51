// The host memory of a rank's slots: taken once, faulted in ahead of use, and reused.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "base/pages.h"
#include "base/workers.h"
#include "device/region.h"

namespace ckpt::engine {

struct SlotMemory {
  Pages pages;
  std::unique_ptr<device::Registration> registration;  // last, so that it goes before the pages
};

// For one thread.
class Pool {
 public:
  explicit Pool(const Options& options);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  // Whether all slots could hold a snapshot of this size. Changes nothing.
  [[nodiscard]] Status admit(std::uint64_t bytes) const;
  // Memory for a slot that nothing uses any more, registered if there are devices. On first use
  // it also starts to prepare the other slots in the background.
  Result<std::shared_ptr<SlotMemory>> prepare(std::size_t slot, std::uint64_t bytes,
                                              const device::Streams& streams, Workers& workers);

 private:
  using Made = Result<std::shared_ptr<SlotMemory>>;
  struct Slot {
    std::shared_ptr<SlotMemory> memory;
    std::future<Made> coming;
    std::uint64_t bytes = 0;  // of either
  };
  [[nodiscard]] std::uint64_t with_room(std::uint64_t bytes) const;
  void prepare_spares(std::uint64_t bytes, int device);

  std::uint64_t budget_bytes_;
  Millis timeout_;
  std::vector<Slot> slots_;
  std::shared_ptr<std::atomic<bool>> stopping_ = std::make_shared<std::atomic<bool>>(false);
  std::vector<Thread> spares_;
};

}  // namespace ckpt::engine
