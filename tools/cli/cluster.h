// Asking a coordinator.
#pragma once

#include "cluster/messages.h"
#include "commands.h"

namespace ckpt::cli {

// The leader's answer, or a standby's if none leads. `address` gets the one who gave it.
Result<proto::OverviewT> ask_coordinators(const Arguments& arguments, Millis patience,
                                          std::string& address);

}  // namespace ckpt::cli
