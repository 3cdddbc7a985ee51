#pragma once

#include <cstdint>
#include <random>

namespace ckpt {

// From the system. For telling things apart, and not for secrets.
inline std::uint64_t random_number() {
  std::random_device random;
  return std::uint64_t{random()} << 32 | random();
}

}  // namespace ckpt
