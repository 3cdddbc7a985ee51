// Messages on standard error, for what happens where no caller can be told.
#pragma once

#include <string_view>

namespace ckpt {

void log_info(std::string_view message);
void log_warning(std::string_view message);
// "refused <what>: <why>". A flood of them is counted rather than written.
void log_refusal(std::string_view what, std::string_view why);

}  // namespace ckpt
