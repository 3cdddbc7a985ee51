// Reed-Solomon over a Cauchy matrix, through ISA-L.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "erasure/stripes.h"

namespace ckpt::erasure {

// Computes one fragment of a stripe from others. Encoding and decoding are both this.
class Combination {
 public:
  // `inputs` are the positions of stored fragments: as many as the stripe has stored data
  // fragments.
  Combination(const Stripe& stripe, int parity, std::size_t wanted,
              std::span<const std::size_t> inputs);

  // The buffers are in the order of the inputs. `bytes` is under 2 GiB.
  void apply(std::span<const std::byte* const> buffers, std::byte* out, std::size_t bytes) const;

 private:
  std::vector<unsigned char> tables_;
};

// How many fragments it takes to compute another.
std::size_t inputs_needed(const Stripe& stripe, int parity);

}  // namespace ckpt::erasure
