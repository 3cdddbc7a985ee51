#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "device/region.h"

namespace ckpt::device {

// Copies device regions into the start of a registered slot, on the side streams.
//
// Copies in one direction share an engine that knows no priorities, so a long queue would stall
// the trainer's own small copies, such as that of the loss. Hence only two batches are queued at
// a time, and the stream gives way between them, until the trainer is to wait for the rest anyway.
class Download {
 public:
  static constexpr std::uint64_t kBatchBytes = 32 * kMiB;
  static constexpr std::size_t kBatchesInFlight = 2;

  // `regions` are in the order of their offsets, and outlive this. Only those before `end` count.
  Download(std::span<const Region> regions, std::uint64_t end, std::byte* slot, Streams streams);

  // Queues what is not yet queued before `offset`. Does not wait. Thread-safe.
  Status queue_until(std::uint64_t offset);
  // Tops up the batches in flight, waits for the oldest, and gives the offset up to which
  // the slot is now filled. For one thread.
  Result<std::uint64_t> advance();

 private:
  struct Batch {
    std::uint64_t end = 0;
    std::vector<std::unique_ptr<Event>> events;  // one for each device
  };
  std::size_t in_flight();
  Status top_up();
  Status queue_batch(std::uint64_t limit, std::uint64_t bytes);
  Status queue_range(const Region& region, std::uint64_t begin, std::uint64_t end);

  std::span<const Region> regions_;
  std::uint64_t end_;
  std::byte* slot_;
  Streams streams_;

  std::mutex queuing_;  // held while the driver may block
  std::uint64_t queued_ = 0;
  Status status_;  // the first failure stands

  std::mutex mutex_;
  std::deque<Batch> batches_;
};

}  // namespace ckpt::device
