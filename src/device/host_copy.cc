#include "device/host_copy.h"

#include <cstring>

namespace ckpt::device {
namespace {

// Shorter runs are checksummed together after their copy, while the cache still has them.
constexpr std::int64_t kLongRunBytes = 1024;

std::uint32_t fill_block(std::span<const Region> regions, std::byte* slot, std::uint64_t begin,
                         std::uint64_t end) {
  std::uint32_t crc = 0;
  std::uint64_t summed = begin;
  std::uint64_t filled = begin;
  for (const Region& region : regions_from(regions, begin)) {
    if (region.offset >= end) break;
    const std::uint64_t first = std::max(begin, region.offset);
    std::memset(slot + filled, 0, first - filled);
    filled = std::min(end, region.end());
    if (region.device != kHost) continue;
    region.pattern.for_each(first - region.offset, filled - region.offset, [&](const Rows& rows) {
      if (rows.width < kLongRunBytes) return copy_rows(slot + region.offset, region.data, rows);
      const auto width = static_cast<std::uint64_t>(rows.width);
      std::uint64_t at = region.offset + static_cast<std::uint64_t>(rows.to);
      crc = crc32c(slot + summed, at - summed, crc);
      for (std::int64_t i = 0; i < rows.count; ++i, at += width) {
        crc =
            copy_and_crc32c(slot + at, region.data + rows.from + i * rows.from_stride, width, crc);
      }
      summed = at;
    });
  }
  std::memset(slot + filled, 0, end - filled);
  return crc32c(slot + summed, end - summed, crc);
}

}  // namespace

void fill_blocks(std::span<const Region> regions, std::byte* slot, std::uint64_t begin,
                 std::uint64_t end, std::span<std::uint32_t> checksums) {
  for (std::uint64_t at = begin; at < end; at += kBlockBytes) {
    checksums[at / kBlockBytes] = fill_block(regions, slot, at, std::min(end, at + kBlockBytes));
  }
  finish_copies();
}

}  // namespace ckpt::device
