// Which blocks of a parity group protect each other. Pure, and part of the disk format.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace ckpt::erasure {

inline constexpr int kMaxMembers = 255;

// A run of blocks in one object of one member.
struct Fragment {
  static constexpr int kNobody = -1;  // as a member: blocks of zeros, which are not stored
  static constexpr int kParity = -1;  // as an object: the member's parity

  int member = kNobody;
  int object = kParity;
  std::uint64_t block = 0;

  auto operator<=>(const Fragment&) const = default;
};

// Equally long fragments on distinct members: first the data, then the parity.
struct Stripe {
  std::uint64_t blocks = 0;
  std::vector<Fragment> fragments;
};

// The members' objects are laid end to end and wrapped into one column for each data fragment. No
// member is longer than a column, so none appears twice in a row, and those that a row lacks hold
// its parity.
class Stripes {
 public:
  // sizes[member][object] is in blocks. There must be more members than `parity`.
  Stripes(const std::vector<std::vector<std::uint64_t>>& sizes, int parity);

  struct Place {
    const Stripe* stripe = nullptr;
    std::size_t position = 0;  // among its fragments
    std::uint64_t row = 0;
  };
  // The block must exist.
  [[nodiscard]] Place find(const Fragment& block) const;

  [[nodiscard]] const std::vector<Stripe>& all() const { return stripes_; }
  [[nodiscard]] std::uint64_t parity_blocks(int member) const { return parity_blocks_[member]; }

 private:
  void add_parity(Stripe& stripe, int parity);

  std::vector<Stripe> stripes_;
  std::vector<std::uint64_t> parity_blocks_;
  std::map<Fragment, std::pair<std::size_t, std::size_t>> starts_;  // to stripe and position
};

}  // namespace ckpt::erasure
