// Copies between two strided views of the same elements, reduced to as few long runs as possible.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace ckpt {

// Strides are in bytes.
struct Axis {
  std::int64_t count = 0;
  std::int64_t from_stride = 0;
  std::int64_t to_stride = 0;
};

// `count` runs of `width` bytes. Offsets are from the views' first elements.
struct Rows {
  std::int64_t from = 0;
  std::int64_t to = 0;
  std::int64_t width = 0;
  std::int64_t count = 1;
  std::int64_t from_stride = 0;
  std::int64_t to_stride = 0;
};

struct Pattern {
  std::int64_t run_bytes = 0;  // contiguous on both sides
  std::vector<Axis> axes;      // outermost first

  // Which side's addresses the copy walks in order.
  enum class Lead : std::uint8_t { kFrom, kTo };
  // Strides are in elements here.
  static Pattern of(std::span<const std::int64_t> size, std::span<const std::int64_t> from_strides,
                    std::span<const std::int64_t> to_strides, std::size_t element_bytes, Lead lead);
  // The same from axes in any order.
  static Pattern of(std::vector<Axis> axes, std::int64_t run_bytes, Lead lead);

  [[nodiscard]] std::uint64_t bytes() const;

  // Calls visit(Rows) for the bytes from `begin` to `end`, counted in the order of the walk.
  template <typename Visit>
  void for_each(std::uint64_t begin, std::uint64_t end, Visit visit) const {
    auto at = static_cast<std::int64_t>(begin);
    const auto stop = static_cast<std::int64_t>(end);
    while (at < stop) {
      const std::int64_t within = at % run_bytes;
      Rows rows{.from = within, .to = within, .width = std::min(run_bytes - within, stop - at)};
      std::int64_t run = at / run_bytes;
      if (!axes.empty() && rows.width == run_bytes) {
        const Axis& inner = axes.back();
        rows.count = std::min(inner.count - run % inner.count, (stop - at) / run_bytes);
        rows.from_stride = inner.from_stride;
        rows.to_stride = inner.to_stride;
      }
      for (std::size_t i = axes.size(); i-- > 0; run /= axes[i].count) {
        rows.from += run % axes[i].count * axes[i].from_stride;
        rows.to += run % axes[i].count * axes[i].to_stride;
      }
      visit(rows);
      at += rows.width * rows.count;
    }
  }
};

// For host memory. See finish_copies().
void copy_rows(std::byte* to, const std::byte* from, const Rows& rows);

}  // namespace ckpt
