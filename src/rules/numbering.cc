#include "rules/numbering.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "rules/lengths.h"

namespace ckpt::rules {
namespace {

Result<Numbering> number_all(const Scheme& scheme, const char* size, std::int64_t found,
                             int holders, int chunks_each, const Dims& counts) {
  constexpr std::int64_t kMost = 10'000'000;
  std::int64_t total = scheme.find(size).value_or(counts.empty() ? found : sum_of(counts));
  // With one chunk the count decides nothing, and a few layers may lie beyond the config's.
  if (holders * chunks_each == 1 || (scheme.is_lenient && counts.empty())) {
    total = std::max(total, found);
  }
  if (total < found || total > kMost) {
    return fail(Code::kMismatch, "there are {} {}, but the sizes give {}", found, size, total);
  }
  return Numbering::of(total, holders, chunks_each, counts);
}

}  // namespace

Result<Numbering> Numbering::of(std::int64_t total, int holders, int chunks_each, Dims counts) {
  const auto chunks = static_cast<std::size_t>(holders) * chunks_each;
  if (counts.empty() || chunks == 1) counts = spread_evenly(total, chunks);
  if (counts.size() != chunks || sum_of(counts) != total) {
    return fail(Code::kMismatch, "the stages have {} layers, but there are {} for {} stages",
                dims_text(counts), total, chunks);
  }
  Numbering numbering;
  numbering.holders_ = holders;
  numbering.starts_ = starts_of(counts);
  return numbering;
}

Numbering::Place Numbering::place(std::int64_t number) const {
  const std::int64_t chunk = std::ranges::upper_bound(starts_, number) - starts_.begin() - 1;
  const std::int64_t within = number - starts_[chunk];
  Place place{static_cast<int>(chunk % holders_), chunk / holders_, within, within};
  for (std::int64_t earlier = place.holder; earlier < chunk; earlier += holders_) {
    place.in_holder += starts_[earlier + 1] - starts_[earlier];
  }
  return place;
}

std::optional<std::int64_t> Numbering::number(int holder, std::optional<std::int64_t> chunk,
                                              std::int64_t local) const {
  for (std::int64_t at = holder + chunk.value_or(0) * holders_; at + 1 < std::ssize(starts_);
       at += holders_) {
    const std::int64_t count = starts_[at + 1] - starts_[at];
    if (local < count) return starts_[at] + local;
    if (chunk) break;
    local -= count;
  }
  return std::nullopt;
}

Division Numbering::division(std::size_t dim) const {
  Division division{dim, std::vector<Division::Share>(holders_)};
  for (std::size_t at = 0; at + 1 < starts_.size(); ++at) {
    division.shares[at % holders_].append(0, starts_[at], starts_[at + 1] - starts_[at]);
  }
  return division;
}

Result<Numbering> number_layers(const Scheme& scheme, std::int64_t found) {
  return number_all(scheme, "layers", found, scheme.mesh.size[kPp], scheme.mesh.vpp,
                    scheme.rules->stages.empty() ? scheme.stages : scheme.rules->stages);
}

Result<Numbering> number_experts(const Scheme& scheme, std::int64_t found) {
  return number_all(scheme, "experts", found, scheme.mesh.size[kEp], 1, {});
}

}  // namespace ckpt::rules
