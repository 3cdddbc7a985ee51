#include "device/upload.h"

#include <algorithm>

#include "base/status.h"

namespace ckpt::device {
namespace {

constexpr std::uint64_t kBufferBytes = 4 * kMiB;

// The host rearranges bytes much faster than a copy engine, so they are packed in the device's
// order. Gives the pattern from there to the device.
Pattern pack(std::byte* packed, const std::byte* from, const Pattern& pattern) {
  Pattern gather = Pattern::of(pattern.axes, pattern.run_bytes, Pattern::Lead::kTo);
  std::vector<Axis> send = gather.axes;
  std::int64_t stride = gather.run_bytes;
  for (std::size_t i = send.size(); i-- > 0; stride *= send[i].count) {
    gather.axes[i].to_stride = send[i].from_stride = stride;
  }
  gather.for_each(0, gather.bytes(), [&](const Rows& rows) { copy_rows(packed, from, rows); });
  finish_copies();
  return Pattern::of(std::move(send), gather.run_bytes, Pattern::Lead::kTo);
}

}  // namespace

Result<std::unique_ptr<Upload::Buffer>> Upload::take(std::uint64_t bytes) {
  std::unique_ptr<Buffer> buffer;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    buffer = std::move(idle_.back());
    idle_.pop_back();
  }
  if (buffer && buffer->pages.size() >= bytes) return buffer;
  buffer = std::make_unique<Buffer>();
  CKPT_LET(buffer->pages, Pages::map(std::max(bytes, kBufferBytes)));
  // Unpinned, it is only slower.
  if (buffer->pages.size() <= kRegistrationBytes) {
    auto pinned =
        register_memory(streams_.any_device(), buffer->pages.data(), buffer->pages.size());
    if (pinned) buffer->registration = *std::move(pinned);
  }
  return buffer;
}

Status Upload::queue_all(std::span<const Copy> copies, const Pages& buffer) const {
  std::uint64_t used = 0;
  Status status;
  for (const Copy& copy : copies) {
    const std::uint64_t bytes = copy.pattern->bytes();
    if (used + bytes > buffer.size()) {
      CKPT_TRY(streams_.finish());
      used = 0;
    }
    std::byte* packed = buffer.data() + std::exchange(used, used + bytes);
    SideStream& stream = streams_.of(copy.device);
    pack(packed, copy.from, *copy.pattern).for_each(0, bytes, [&](const Rows& rows) {
      if (status) status = stream.copy(Direction::kToDevice, copy.to, packed, rows);
    });
    CKPT_TRY(status);
  }
  return {};
}

Status Upload::send(std::span<const Copy> copies) {
  if (copies.empty()) return {};
  std::uint64_t largest = 0;
  for (const Copy& copy : copies) largest = std::max(largest, copy.pattern->bytes());
  CKPT_LET(std::unique_ptr<Buffer> buffer, take(largest));
  const Status queued = queue_all(copies, buffer->pages);
  const Status finished = streams_.finish();
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(buffer));
  return queued ? finished : queued;
}

}  // namespace ckpt::device
