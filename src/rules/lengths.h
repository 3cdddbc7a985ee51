// Arithmetic on the lengths of shares.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <span>

#include "base/sizes.h"
#include "ckpt/state.h"

namespace ckpt::rules {

inline std::int64_t sum_of(std::span<const std::int64_t> numbers) {
  return std::accumulate(numbers.begin(), numbers.end(), std::int64_t{0});
}

inline Dims starts_of(std::span<const std::int64_t> lengths) {
  Dims starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  return starts;
}

// The first get one more than the rest.
inline Dims spread_evenly(std::int64_t count, std::size_t holders) {
  const auto each = std::div(count, static_cast<std::int64_t>(holders));
  Dims lengths(holders, each.quot);
  std::fill_n(lengths.begin(), each.rem, each.quot + 1);
  return lengths;
}

// As torch.chunk: the last get less, or nothing.
inline Dims chunk_lengths(std::int64_t length, int ranks) {
  const auto each = static_cast<std::int64_t>(divide_up(length, ranks));
  Dims lengths;
  for (int rank = 0; rank < ranks; ++rank)
    lengths.push_back(std::clamp<std::int64_t>(length - rank * each, 0, each));
  return lengths;
}

}  // namespace ckpt::rules
