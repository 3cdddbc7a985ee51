#include "device/download.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/status.h"

namespace ckpt::device {

// Batches end at multiples of their size, so no copy spans two registrations.
static_assert(std::has_single_bit(kRegistrationBytes) &&
              std::has_single_bit(Download::kBatchBytes));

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

Status Download::queue_batch(std::uint64_t limit, std::uint64_t bytes) {
  Batch batch{std::min(limit, round_down(queued_, bytes) + bytes), {}};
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
  const std::lock_guard lock(mutex_);
  batches_.push_back(std::move(batch));
  return {};
}

// The driver's queue has room for about a thousand entries, and then blocks. So the batches are
// large at first, and small at the end, which leaves little to checksum once the last has landed.
Status Download::queue_until(std::uint64_t offset) {
  const std::uint64_t limit = std::min(offset, end_);
  const std::lock_guard lock(queuing_);
  while (status_ && queued_ < limit) {
    const std::uint64_t share = std::bit_floor((limit - queued_) / 4);
    status_ = queue_batch(limit, std::clamp(share, kBatchBytes, kRegistrationBytes));
  }
  return status_;
}

std::size_t Download::in_flight() {
  const std::lock_guard lock(mutex_);
  return batches_.size();
}

Status Download::top_up() {
  std::unique_lock lock(queuing_, std::try_to_lock);
  if (!lock && in_flight() > 0) return {};  // a fence is at it, and may be for long
  if (!lock) lock.lock();
  while (status_ && queued_ < end_ && in_flight() < kBatchesInFlight) {
    if (in_flight() > 0) status_ = streams_.give_way();
    if (status_) status_ = queue_batch(end_, kBatchBytes);
  }
  return status_;
}

Result<std::uint64_t> Download::advance() {
  CKPT_TRY(top_up());
  std::unique_lock lock(mutex_);
  const Batch batch = std::move(batches_.front());
  batches_.pop_front();
  lock.unlock();
  for (const auto& event : batch.events) CKPT_TRY(event->wait());
  // Now, as the caller goes on to wake other threads.
  CKPT_TRY(top_up());
  return batch.end;
}

}  // namespace ckpt::device
