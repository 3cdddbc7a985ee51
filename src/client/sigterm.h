// Draining on SIGTERM. The work is done by a thread of ours, so it happens even while the trainer
// is stuck in a collective.
//
// If the program had a handler, that is called at once and decides what follows. If it had none,
// the process dies of the signal when the drain is over.
#pragma once

#include <memory>

#include "engine/session.h"

namespace ckpt::client {

void watch_sigterm(const std::shared_ptr<engine::Session>& session);
// Puts the earlier handler back once no session is left.
void unwatch_sigterm(const engine::Session& session);
// Does not return while the process is draining to its end, so that the trainer cannot cut the
// drain short by exiting over an error that the drain caused.
void stay_if_ending();

}  // namespace ckpt::client
