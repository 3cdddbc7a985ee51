// The control thread of each rank. It carries messages between the rank's Keeper and the decider,
// and on rank 0 it runs the decider.
#pragma once

#include <memory>

#include "engine/keeper.h"
#include "engine/mailbox.h"
#include "engine/rendezvous.h"

namespace ckpt::engine {

// The thread ends once this rank has sent Bye.
Thread start_control(Meeting meeting, const Options& options, std::shared_ptr<Mailbox> mailbox,
                     std::shared_ptr<Keeper> keeper);

}  // namespace ckpt::engine
