#include "erasure/combination.h"

#include <isa-l/erasure_code.h>

#include <algorithm>
#include <cstdlib>

namespace ckpt::erasure {

std::size_t inputs_needed(const Stripe& stripe, int parity) {
  const auto zeros = std::ranges::count(stripe.fragments, Fragment::kNobody, &Fragment::member);
  return stripe.fragments.size() - parity - static_cast<std::size_t>(zeros);
}

Combination::Combination(const Stripe& stripe, int parity, std::size_t wanted,
                         std::span<const std::size_t> inputs)
    : tables_(32 * inputs.size()) {
  const std::size_t rows = stripe.fragments.size();
  const std::size_t columns = rows - parity;
  std::vector<unsigned char> generator(rows * columns);
  gf_gen_cauchy1_matrix(generator.data(), static_cast<int>(rows), static_cast<int>(columns));

  // Columns of zeros come last and add nothing, so the matrix is cut to the others.
  const std::size_t used = inputs.size();
  std::vector<unsigned char> known;
  for (const std::size_t position : inputs) {
    std::copy_n(&generator[position * columns], used, std::back_inserter(known));
  }
  std::vector<unsigned char> inverse(used * used);
  // Every square part of a Cauchy matrix has an inverse, so only a repeated input gets here.
  if (gf_invert_matrix(known.data(), inverse.data(), static_cast<int>(used)) != 0) std::abort();

  std::vector<unsigned char> factors(used);
  for (std::size_t input = 0; input < used; ++input) {
    for (std::size_t column = 0; column < used; ++column) {
      factors[input] ^=
          gf_mul(generator[wanted * columns + column], inverse[column * used + input]);
    }
  }
  ec_init_tables(static_cast<int>(used), 1, factors.data(), tables_.data());
}

void Combination::apply(std::span<const std::byte* const> buffers, std::byte* out,
                        std::size_t bytes) const {
  auto* target = reinterpret_cast<unsigned char*>(out);
  ec_encode_data(static_cast<int>(bytes), static_cast<int>(buffers.size()), 1,
                 const_cast<unsigned char*>(tables_.data()),
                 reinterpret_cast<unsigned char**>(const_cast<std::byte**>(buffers.data())),
                 &target);
}

}  // namespace ckpt::erasure
