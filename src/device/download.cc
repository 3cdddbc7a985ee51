#include "device/download.h"

#include <set>

#include "base/status.h"

namespace ckpt::device {

// Batches end at multiples of their size, so no copy spans two registrations.
static_assert(kRegistrationBytes % Download::kBatchBytes == 0);

Download::Download(std::span<const Region> regions, std::uint64_t end, std::byte* slot,
                   Streams streams)
    : regions_(regions), end_(end), slot_(slot), streams_(std::move(streams)) {}

Status Download::queue_range(const Region& region, std::uint64_t begin, std::uint64_t end) {
  SideStream& stream = streams_.of(region.device);
  Status status;
  region.pattern.for_each(begin - region.offset, end - region.offset, [&](const Rows& rows) {
    if (status) status = stream.copy(Direction::kToHost, slot_ + region.offset, region.data, rows);
  });
  return status;
}

Status Download::queue_batch(std::uint64_t limit) {
  Batch batch{std::min({limit, end_, round_down(queued_, kBatchBytes) + kBatchBytes}), {}};
  std::set<int> devices;
  for (const Region& region : regions_from(regions_, queued_)) {
    if (region.offset >= batch.end) break;
    devices.insert(region.device);
    CKPT_TRY(
        queue_range(region, std::max(queued_, region.offset), std::min(batch.end, region.end())));
  }
  for (const int device : devices) {
    CKPT_LET(batch.events.emplace_back(), streams_.of(device).mark());
  }
  queued_ = batch.end;
  batches_.push_back(std::move(batch));
  return {};
}

Status Download::queue_until(std::uint64_t offset) {
  const std::lock_guard lock(mutex_);
  while (status_ && queued_ < std::min(offset, end_)) status_ = queue_batch(offset);
  return status_;
}

Status Download::top_up() {
  while (status_ && queued_ < end_ && batches_.size() < kBatchesInFlight) {
    status_ = queue_batch(end_);
  }
  return status_;
}

Result<std::uint64_t> Download::advance() {
  std::unique_lock lock(mutex_);
  CKPT_TRY(top_up());
  const Batch batch = std::move(batches_.front());
  batches_.pop_front();
  lock.unlock();
  for (const auto& event : batch.events) CKPT_TRY(event->wait());
  lock.lock();
  CKPT_TRY(top_up());  // now, as the caller goes on to wake other threads
  return batch.end;
}

}  // namespace ckpt::device
