// The threads that serve bytes: to other agents, and to trainers that restore.
#pragma once

#include "commons.h"
#include "net/channel.h"

namespace ckpt::agent {

// Accepts the connections that wait, and serves each on a thread of its own.
void accept_peers(Commons& commons, int listener);

// Serves one connection of a restore on a thread, and keeps `token` until that ends. Refuses it if
// there are too many.
void serve_restore(Commons& commons, std::unique_ptr<net::Channel> channel, proto::OpenT request,
                   Descriptor window, std::shared_ptr<void> token);

}  // namespace ckpt::agent
