#include "device/upload.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/status.h"

namespace ckpt::device {
namespace {

constexpr std::uint64_t kBufferBytes = 2 * kMiB;
constexpr std::size_t kBuffersInFlight = 3;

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
  if (const std::lock_guard lock(mutex_); used_.size() >= kBuffersInFlight) {
    buffer = std::move(used_.front());
    used_.pop_front();
  }
  if (buffer) {
    for (const auto& event : std::exchange(buffer->sent, {})) {
      if (const Status sent = event->wait(); !sent) {
        std::ignore = finish();  // before the buffer goes
        return sent.error();
      }
    }
    if (buffer->pages.size() >= bytes) return buffer;
  }
  buffer = std::make_unique<Buffer>();
  CKPT_LET(buffer->pages, Pages::map(std::max(bytes, kBufferBytes)));
  const Pages& pages = buffer->pages;
  if (pages.size() > kRegistrationBytes) return buffer;  // unpinned, it is only slower
  if (auto pinned = register_memory(streams_.any_device(), pages.data(), pages.size())) {
    buffer->registration = *std::move(pinned);
  }
  return buffer;
}

Status Upload::send_through(Buffer& buffer, std::span<const Copy> copies) const {
  std::byte* packed = buffer.pages.data();
  std::set<int> devices;
  Status status;
  for (const Copy& copy : copies) {
    devices.insert(copy.device);
    SideStream& stream = streams_.of(copy.device);
    const std::uint64_t bytes = copy.pattern->bytes();
    pack(packed, copy.from, *copy.pattern).for_each(0, bytes, [&](const Rows& rows) {
      if (status) status = stream.copy(Direction::kToDevice, copy.to, packed, rows);
    });
    CKPT_TRY(status);
    packed += bytes;
  }
  for (const int device : devices) {
    CKPT_LET(buffer.sent.emplace_back(), streams_.of(device).mark());
  }
  return {};
}

Status Upload::send(std::span<const Copy> copies) {
  while (!copies.empty()) {
    std::uint64_t bytes = copies[0].pattern->bytes();
    CKPT_LET(std::unique_ptr<Buffer> buffer, take(bytes));
    std::size_t count = 1;
    for (; count < copies.size(); ++count) {
      bytes += copies[count].pattern->bytes();
      if (bytes > buffer->pages.size()) break;
    }
    if (Status queued = send_through(*buffer, copies.first(count)); !queued) {
      std::ignore = finish();  // before the buffer goes
      return queued;
    }
    copies = copies.subspan(count);
    const std::lock_guard lock(mutex_);
    used_.push_back(std::move(buffer));
  }
  return {};
}

}  // namespace ckpt::device
