// All that the rules know of a tensor.
#pragma once

#include <string>

#include "ckpt/state.h"

namespace ckpt::rules {

struct Tensor {
  std::string name;
  Dtype dtype = Dtype::kUint8;
  Dims shape;
  // A plain value counts as a scalar, and is left out unless a rule of the list matches it.
  bool is_value = false;
  Dims widths;  // optional: of each tp rank's share, where they were seen rather than worked out
};

}  // namespace ckpt::rules
