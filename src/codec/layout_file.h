// The stored form of a layout.
#pragma once

#include <string>
#include <string_view>

#include "layout/layout.h"

namespace ckpt::codec {

// Equal layouts give equal bytes. A row of equal shards takes as much room as one.
std::string encode(const layout::Layout& layout);

// The result still has to pass layout::check_layout.
Result<layout::Layout> decode_layout(std::string_view bytes);

}  // namespace ckpt::codec
