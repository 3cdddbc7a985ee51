// Gathers what is wrong with tensors, for one error.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rules/naming.h"
#include "rules/scheme.h"
#include "rules/tensor.h"

namespace ckpt::rules {

class Problems {
 public:
  void add(std::string_view name, std::string_view why);
  // As identify(). It notes a tensor that matches no rule, or two.
  std::optional<Naming> identify(const Rules& rules, const Tensor& tensor, Side side);
  [[nodiscard]] Status status(const Scheme& scheme) const;

 private:
  std::vector<std::string> lines_;
  bool any_unmatched_ = false;
  bool any_positional_ = false;
};

}  // namespace ckpt::rules
