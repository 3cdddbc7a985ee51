#pragma once

#include <memory>
#include <string>
#include <vector>

#include "codec/block_reader.h"

namespace ckpt::codec {

// Reads every stored byte of the step, and gives a line for each damaged place. An error means
// that it could not find out.
Result<std::vector<std::string>> find_damage(const std::shared_ptr<const SavedStep>& step,
                                             const ReadLimits& limits);

}  // namespace ckpt::codec
