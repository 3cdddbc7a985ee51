// Who leads, as the coordinators and their nodes both name it.
#pragma once

#include <cstdint>

#include "base/thread.h"

namespace ckpt::cluster {

// The right to lead. Epochs rise within a realm, which is one etcd or one state folder.
struct Term {
  std::uint64_t realm = 0;
  std::uint64_t epoch = 0;

  bool operator==(const Term&) const = default;
};

template <typename Message>
Term term_of(const Message& message) {
  return {message.realm, message.epoch};
}

// Agents whose last leader vanished without a word have redialled within this.
inline constexpr Millis kRedialledWithin{8000};

}  // namespace ckpt::cluster
