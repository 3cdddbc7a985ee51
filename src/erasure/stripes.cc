#include "erasure/stripes.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/sizes.h"

namespace ckpt::erasure {

Stripes::Stripes(const std::vector<std::vector<std::uint64_t>>& sizes, int parity)
    : parity_blocks_(sizes.size()) {
  const std::size_t columns = sizes.size() - parity;
  std::map<std::uint64_t, Fragment> line;  // by where each object begins
  std::uint64_t total = 0;
  std::uint64_t height = 0;
  for (int member = 0; member < static_cast<int>(sizes.size()); ++member) {
    const std::uint64_t begin = total;
    for (int object = 0; object < static_cast<int>(sizes[member].size()); ++object) {
      line[total] = {member, object};
      total += sizes[member][object];
    }
    height = std::max(height, total - begin);
  }
  line[total] = {};
  height = std::max(height, divide_up(total, columns));
  if (height == 0) return;

  std::set<std::uint64_t> cuts = {height};
  for (const auto& [begin, fragment] : line) cuts.insert(begin % height);
  for (auto cut = cuts.begin(); *cut < height; ++cut) {
    Stripe stripe{.blocks = *std::next(cut) - *cut};
    for (std::size_t column = 0; column < columns; ++column) {
      const std::uint64_t at = column * height + *cut;
      const auto& [begin, object] = *std::prev(line.upper_bound(at));
      stripe.fragments.push_back(at < total ? Fragment{object.member, object.object, at - begin}
                                            : Fragment());
    }
    add_parity(stripe, parity);
    for (std::size_t position = 0; position < stripe.fragments.size(); ++position) {
      starts_[stripe.fragments[position]] = {stripes_.size(), position};
    }
    stripes_.push_back(std::move(stripe));
  }
}

// On the members outside the stripe that have the least parity so far.
void Stripes::add_parity(Stripe& stripe, int parity) {
  std::vector<int> others(parity_blocks_.size());
  std::iota(others.begin(), others.end(), 0);
  for (const Fragment& fragment : stripe.fragments) std::erase(others, fragment.member);
  std::ranges::sort(others, {}, [&](int m) { return std::pair(parity_blocks_[m], m); });
  others.resize(parity);
  for (const int member : others) {
    stripe.fragments.push_back({member, Fragment::kParity, parity_blocks_[member]});
    parity_blocks_[member] += stripe.blocks;
  }
}

Stripes::Place Stripes::find(const Fragment& block) const {
  const auto& [start, where] = *std::prev(starts_.upper_bound(block));
  return {&stripes_[where.first], where.second, block.block - start.block};
}

}  // namespace ckpt::erasure
