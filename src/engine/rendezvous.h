// How the ranks of a Checkpointer find each other, their run and their agents.
#pragma once

#include <memory>

#include "ckpt/checkpointer.h"
#include "engine/attempt.h"
#include "net/link.h"

namespace ckpt::sidecar {
class Tenant;
}

namespace ckpt::engine {

struct Meeting {
  std::shared_ptr<store::Store> store;
  Claim claim;
  std::unique_ptr<net::Link> link;          // null for a single rank
  std::shared_ptr<sidecar::Tenant> tenant;  // null when embedded
};

// Collective. Rank 0 claims the attempt and listens: on loopback if all ranks share one. Bad
// options or a failure on any rank make all ranks fail.
Result<Meeting> meet(const std::string& root, const Options& options);

}  // namespace ckpt::engine
