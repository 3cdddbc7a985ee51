// Matches logical tensors with rules, and works out how each is divided. Pure.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "rules/naming.h"
#include "rules/numbering.h"
#include "rules/tensor.h"

namespace ckpt::rules {

// The logical tensors that make up one tensor of a rank: one, unless they are fused.
struct Unit {
  Naming naming;
  std::vector<std::size_t> members;
  std::array<std::optional<Division>, kAxes.size()> divisions;  // along tp, ep and pp
  std::optional<std::size_t> fsdp_dim;
  std::int64_t fsdp_block = 1;
  bool is_flat = false;  // ZeRO partitions it
  Copies copies = Copies::kEqual;
  // Of a mean over a dimension that is cut: the unit whose shares weigh the ranks' copies.
  std::optional<std::size_t> mean_of;
};

struct Units {
  std::vector<Unit> list;
  Numbering layers;
  Numbering experts;
};

// One error lists every tensor that no rule matches, that two match, or that cannot be cut.
Result<Units> find_units(const Scheme& scheme, std::span<const Tensor> tensors);

}  // namespace ckpt::rules
