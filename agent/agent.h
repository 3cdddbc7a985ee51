// The agent's main loop.
#pragma once

#include "ckpt/result.h"
#include "settings.h"

namespace ckpt::agent {

// Serves until SIGTERM or SIGINT, then drains. It fails if a save was left unsafe.
Status serve(Settings settings);

}  // namespace ckpt::agent
