#include "device/region.h"

#include <algorithm>
#include <vector>

#include "base/status.h"

namespace ckpt::device {
namespace {

constexpr std::uint64_t kHashBytes = 4 * kMiB;

void* trainer_stream(std::span<const Stream> trainer, int device) {
  const auto found = std::ranges::find(trainer, device, &Stream::device);
  return found == trainer.end() ? nullptr : found->handle;
}

}  // namespace

std::span<const Region> regions_from(std::span<const Region> regions, std::uint64_t offset) {
  return {std::ranges::upper_bound(regions, offset, {}, &Region::end), regions.end()};
}

Status Streams::add(int device) {
  if (device == kHost || streams_.contains(device)) return {};
  CKPT_LET(auto stream, open_side_stream(device));
  streams_.emplace(device, std::move(stream));
  return {};
}

Status Streams::follow(std::span<const Stream> trainer) const {
  for (const auto& [device, stream] : streams_) {
    CKPT_TRY(stream->follow(trainer_stream(trainer, device)));
  }
  return {};
}

Status Streams::lead(std::span<const Stream> trainer) const {
  for (const auto& [device, stream] : streams_) {
    CKPT_TRY(stream->lead(trainer_stream(trainer, device)));
  }
  return {};
}

Status Streams::give_way() const {
  for (const auto& [device, stream] : streams_) CKPT_TRY(stream->give_way());
  return {};
}

Status Streams::finish() const {
  Status first_failure;
  for (const auto& [device, stream] : streams_) {
    if (Status status = stream->finish(); first_failure) first_failure = std::move(status);
  }
  return first_failure;
}

Status Streams::finish_devices() const {
  for (const auto& [device, stream] : streams_) CKPT_TRY(stream->finish_device());
  return {};
}

Result<Hash> hash_region(const Region& region, const Streams& streams) {
  if (region.device == kHost && region.pattern.axes.empty()) {
    return hash_of({reinterpret_cast<const char*>(region.data), region.bytes});
  }
  Hasher hasher;
  std::vector<std::byte> packed(std::min(kHashBytes, region.bytes));
  for (std::uint64_t at = 0; at < region.bytes; at += kHashBytes) {
    const std::uint64_t bytes = std::min(kHashBytes, region.bytes - at);
    Status status;
    region.pattern.for_each(at, at + bytes, [&](Rows rows) {
      rows.to -= static_cast<std::int64_t>(at);
      if (region.device == kHost) {
        copy_rows(packed.data(), region.data, rows);
      } else if (status) {
        status =
            streams.of(region.device).copy(Direction::kToHost, packed.data(), region.data, rows);
      }
    });
    if (region.device != kHost) CKPT_TRY(streams.of(region.device).finish());
    CKPT_TRY(status);
    hasher.add(packed.data(), bytes);
  }
  return hasher.hash();
}

}  // namespace ckpt::device
