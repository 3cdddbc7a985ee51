// Messages on standard error, for what happens where no caller can be told.
#pragma once

#include <string_view>

namespace ckpt {

void log_info(std::string_view message);
void log_warning(std::string_view message);

}  // namespace ckpt
