// Ordered, encrypted messages between rank 0 and each other rank, over ZeroMQ.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/thread.h"
#include "ckpt/result.h"

namespace ckpt::net {

// All that a rank needs to reach the hub and be let in. The keys are made for one Checkpointer.
// Plain bytes, to be sent through the trainer's process group.
struct Invitation {
  using Key = std::array<char, 41>;  // Z85, with its NUL
  std::array<char, 128> endpoint{};
  Key hub_public{};
  Key guest_public{};
  Key guest_secret{};
};

struct Arrival {
  int rank = 0;
  std::optional<std::string> bytes;  // none: the connection is gone for good
};

// For one thread at a time. Nothing is ever dropped in silence, and no call but poll waits.
class Link {
 public:
  virtual ~Link() = default;
  // False if the rank's connection is gone, or has stopped taking messages.
  virtual bool send(int rank, const std::string& bytes) = 0;
  // Waits until something arrives, the descriptor `wake` is readable or the time is up.
  virtual std::vector<Arrival> poll(int wake, Millis timeout) = 0;
};

struct Hub {
  std::unique_ptr<Link> link;
  Invitation invitation;
};

// For rank 0, on a free port of an IPv4 address. It learns of a lost rank by sending to it.
Result<Hub> listen(const std::string& address, int world_size);
// For the other ranks, which can send to rank 0 only.
Result<std::unique_ptr<Link>> connect(const Invitation& invitation, int rank);

}  // namespace ckpt::net
