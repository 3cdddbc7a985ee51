// Runs a plan's reads against a saved step, on several threads, checking every block.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "base/thread.h"
#include "codec/saved_step.h"
#include "layout/planner.h"

namespace ckpt::codec {

struct ReadLimits {
  int threads = 1;
  Millis timeout{0};  // without progress
  // Called now and then on the caller's thread, while reads are completing.
  std::function<void()> on_progress;
};

// Gets the checked bytes of a read, starting at its `begin`, or why they could not be had. An
// error that it returns ends the run. Calls come from several threads at once, and none is made
// or still running once read_blocks has returned, unless it is itself what hangs.
using Consume = std::function<Status(const layout::Read&, const Result<const std::byte*>&)>;

// Errors name the file and the tensors concerned.
Status read_blocks(std::shared_ptr<const SavedStep> step, std::vector<layout::Read> reads,
                   const ReadLimits& limits, Consume consume);

}  // namespace ckpt::codec
