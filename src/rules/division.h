// How one dimension is shared out along one axis of the mesh.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "rules/scheme.h"

namespace ckpt::rules {

struct Division {
  struct Span {
    std::size_t member = 0;  // of fused tensors
    std::int64_t from = 0;   // in the logical tensor
    std::int64_t to = 0;     // in the rank's
    std::int64_t length = 0;
    bool is_copy = false;  // a lower rank has it too
  };
  struct Share {
    std::int64_t length = 0;  // what no span covers is padding
    std::vector<Span> spans;

    void append(std::size_t member, std::int64_t from, std::int64_t count, bool is_copy = false);
  };
  std::size_t dim = 0;
  std::vector<Share> shares;  // for each coordinate
};

// Along tp. `lengths` are those of the rule's logical tensors. `widths`, if any, are those that
// the ranks were found to have. Where nothing else decides, cuts fall on multiples of `block`.
Result<Division> divide(const Scheme& scheme, const Rule& rule,
                        std::span<const std::int64_t> lengths, std::span<const std::int64_t> widths,
                        std::int64_t block);
// For a tensor with one element for each `block`. Refuses a cut through a block.
Result<Division> in_blocks(Division division, std::int64_t block,
                           std::span<const std::int64_t> lengths);
// `total` in the proportions of the rule's parts.
Result<Dims> part_lengths(const Scheme& scheme, const Rule& rule, std::int64_t total);

}  // namespace ckpt::rules
