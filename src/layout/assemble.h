// Joins all ranks' holdings into one layout, and says which rank writes what. Pure.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "layout/holdings.h"
#include "layout/layout.h"

namespace ckpt::layout {

// How an item is hashed to compare it with its replicas.
enum class Comparison : std::uint8_t {
  kNone,      // it has no replica
  kAsStored,  // all replicas have one memory order
  kInCOrder,
};

inline constexpr std::int64_t kNotWritten = -1;

// For each of one rank's items.
struct Assignment {
  std::vector<std::int64_t> offsets;  // in its part, or among its values; or kNotWritten
  std::vector<Comparison> comparisons;
  std::uint64_t bytes = 0;  // of its part

  bool operator==(const Assignment&) const = default;
};

struct RankPlan {
  Holdings items;
  // Set if the rank is already copying by this assignment, whose offsets must then stay.
  std::optional<Assignment> fixed;
};

struct Assembly {
  Layout layout;
  std::vector<Assignment> assignments;
};

// Replicas are written once, by the holder with the least to write. Refuses ranks that disagree
// on an entry, and shards with gaps or overlaps. Deterministic.
Result<Assembly> assemble(std::span<const RankPlan> ranks);

}  // namespace ckpt::layout
