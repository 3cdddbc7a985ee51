#include "rules/division.h"

#include <algorithm>
#include <numeric>

#include "base/sizes.h"
#include "base/status.h"
#include "base/text.h"
#include "rules/lengths.h"

namespace ckpt::rules {
namespace {

// Each is a span of its own.
constexpr std::int64_t kMaxInterleaved = 1 << 17;

struct Part {
  std::size_t member = 0;
  std::int64_t start = 0;
  std::int64_t length = 0;
};

Result<Dims> in_proportion(std::int64_t total, Dims weights, const char* key) {
  const std::int64_t divisor = std::reduce(weights.begin(), weights.end(), std::int64_t{0},
                                           [](auto a, auto b) { return std::gcd(a, b); });
  if (divisor == 0 || total % (sum_of(weights) / divisor) != 0) {
    return fail(Code::kMismatch, "{} cannot be divided in the proportions of {} = {}", total, key,
                dims_text(weights));
  }
  const std::int64_t unit = total / (sum_of(weights) / divisor);
  for (std::int64_t& weight : weights) weight = weight / divisor * unit;
  return weights;
}

Result<Dims> by_shares(const Rule& rule, std::int64_t count, std::size_t ranks) {
  if (rule.shares.size() != ranks) {
    return fail(Code::kMismatch, "its rule has {} shares, but tp is {}", rule.shares.size(), ranks);
  }
  return in_proportion(count, rule.shares, "shares");
}

Result<std::vector<Part>> parts_of(const Scheme& scheme, const Rule& rule,
                                   std::span<const std::int64_t> lengths) {
  const bool are_known = std::ranges::all_of(
      rule.parts, [&](const Amount& part) { return scheme.find(part).has_value(); });
  Dims sizes(lengths.begin(), lengths.end());
  if (are_known || !scheme.is_lenient) {
    CKPT_LET(sizes, part_lengths(scheme, rule, sum_of(lengths)));
  }
  if (lengths.size() > 1 && !std::ranges::equal(sizes, lengths)) {
    return fail(Code::kMismatch, "the fused tensors have the lengths {}, but parts gives {}",
                dims_text(lengths), dims_text(sizes));
  }
  std::vector<Part> parts;
  const Dims starts = starts_of(sizes);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    parts.push_back(lengths.size() > 1 ? Part{i, 0, sizes[i]} : Part{0, starts[i], sizes[i]});
  }
  return parts;
}

// Ranks of these widths hold the tensor one after another, and then padding.
void cut_in_turn(const Part& part, std::span<const std::int64_t> widths, bool pads,
                 Division& division) {
  std::int64_t at = 0;
  for (std::size_t rank = 0; rank < widths.size(); ++rank) {
    const std::int64_t length = std::min(widths[rank], part.length - at);
    division.shares[rank].append(part.member, part.start + at, length);
    if (pads) division.shares[rank].length = widths[rank];
    at += length;
  }
}

// As Megatron does: the group's parts lie end to end, and its ranks each take a run of that.
Status cut_through_parts(std::span<const Part> parts, std::int64_t groups, Division& division) {
  const std::int64_t peers = std::ssize(division.shares) / groups;
  std::int64_t total = 0;
  for (const Part& part : parts) total += part.length / groups;
  if (total % peers != 0) {
    return fail(Code::kMismatch, "a group of {} cannot be divided among {} ranks", total, peers);
  }
  for (std::int64_t rank = 0; rank < std::ssize(division.shares); ++rank) {
    std::int64_t begin = rank % peers * (total / peers);  // from the start of the next part
    for (const Part& part : parts) {
      const std::int64_t width = part.length / groups;
      const std::int64_t from = std::clamp<std::int64_t>(begin, 0, width);
      const std::int64_t to = std::clamp<std::int64_t>(begin + total / peers, 0, width);
      division.shares[rank].append(part.member, part.start + rank / peers * width + from,
                                   to - from);
      begin -= width;
    }
  }
  return {};
}

// With fewer groups than ranks, the ranks of a group each take a slice of it, or repeat it.
Status cut_few_groups(const Rule& rule, std::span<const Part> parts, std::int64_t groups,
                      Division& division) {
  if (rule.interleave && std::ranges::count(rule.repeat, true) == 0)
    return cut_through_parts(parts, groups, division);
  const std::int64_t peers = std::ssize(division.shares) / groups;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const std::int64_t width = parts[i].length / groups;
    if (!rule.repeat[i] && width % peers != 0) {
      return fail(Code::kMismatch, "a group of {} cannot be divided among {} ranks", width, peers);
    }
    const std::int64_t slice = rule.repeat[i] ? width : width / peers;
    for (std::int64_t rank = 0; rank < std::ssize(division.shares); ++rank) {
      const std::int64_t from = rule.repeat[i] ? rank / peers * width : rank * slice;
      division.shares[rank].append(parts[i].member, parts[i].start + from, slice,
                                   rule.repeat[i] && rank % peers != 0);
    }
  }
  return {};
}

Status cut_groups(const Scheme& scheme, const Rule& rule, std::span<const Part> parts,
                  Division& division) {
  CKPT_LET(const std::int64_t groups, scheme.need(*rule.groups));
  const auto ranks = std::ssize(division.shares);
  for (const Part& part : parts) {
    if (part.length % groups == 0 && part.length > 0) continue;
    return fail(Code::kMismatch, "its length of {} cannot be {} groups", part.length, groups);
  }
  if (rule.interleave && groups > kMaxInterleaved / std::ssize(parts)) {
    return fail(Code::kMismatch,
                "{} groups of {} parts are more than the {} that can be interleaved", groups,
                parts.size(), kMaxInterleaved);
  }
  Dims counts = spread_evenly(groups, ranks);
  if (!rule.shares.empty() && ranks > 1) {
    CKPT_LET(counts, by_shares(rule, groups, ranks));
  } else if (groups < ranks) {
    Division few = division;
    Status status =
        ranks % groups == 0
            ? cut_few_groups(rule, parts, groups, few)
            : fail(Code::kMismatch, "its {} groups cannot be shared by {} ranks", groups, ranks);
    if (status) division = std::move(few);
    if (status || !scheme.is_lenient) return status;
  }
  const Dims starts = starts_of(counts);
  for (std::int64_t rank = 0; rank < ranks; ++rank) {
    const std::int64_t step = rule.interleave ? 1 : counts[rank];
    for (std::int64_t group = starts[rank]; group < starts[rank + 1]; group += step) {
      for (const Part& part : parts) {
        const std::int64_t width = part.length / groups;
        division.shares[rank].append(part.member, part.start + group * width, step * width);
      }
    }
  }
  return {};
}

}  // namespace

void Division::Share::append(std::size_t member, std::int64_t from, std::int64_t count,
                             bool is_copy) {
  if (count > 0) spans.push_back({member, from, length, count, is_copy});
  length += count;
}

Result<Dims> part_lengths(const Scheme& scheme, const Rule& rule, std::int64_t total) {
  if (rule.parts.empty()) return Dims{total};
  Dims weights;
  for (const Amount& part : rule.parts) {
    CKPT_LET(weights.emplace_back(), scheme.need(part));
  }
  return in_proportion(total, std::move(weights), "parts");
}

Result<Division> divide(const Scheme& scheme, const Rule& rule,
                        std::span<const std::int64_t> lengths, std::span<const std::int64_t> widths,
                        std::int64_t block) {
  const auto ranks = static_cast<std::size_t>(scheme.mesh.size[kTp]);
  Division division{*rule.tp, std::vector<Division::Share>(ranks)};
  if (!widths.empty()) {
    cut_in_turn({0, 0, lengths[0]}, widths, true, division);
    return division;
  }
  if (ranks == 1 && !rule.interleave && rule.pad == 0) {
    for (std::size_t i = 0; i < lengths.size(); ++i) division.shares[0].append(i, 0, lengths[i]);
    return division;
  }
  CKPT_LET(const std::vector<Part> parts, parts_of(scheme, rule, lengths));
  if (rule.groups && (scheme.find(*rule.groups) || !scheme.is_lenient)) {
    CKPT_TRY(cut_groups(scheme, rule, parts, division));
    return division;
  }
  for (const Part& part : parts) {
    // As torch.chunk: the last ranks get less, or nothing.
    const std::int64_t unit = std::max(rule.pad, block);
    Dims each(ranks, static_cast<std::int64_t>(round_up(divide_up(part.length, ranks), unit)));
    if (!rule.shares.empty() && ranks > 1) {
      CKPT_LET(each, by_shares(rule, part.length, ranks));
    }
    cut_in_turn(part, each, rule.pad > 0, division);
  }
  return division;
}

Result<Division> in_blocks(Division division, std::int64_t block,
                           std::span<const std::int64_t> lengths) {
  const auto blocks = [block](std::int64_t length) {
    return static_cast<std::int64_t>(divide_up(length, block));
  };
  for (Division::Share& share : division.shares) {
    share.length = blocks(share.length);
    for (Division::Span& span : share.spans) {
      const bool ends_whole =
          span.length % block == 0 || span.from + span.length == lengths[span.member];
      if (span.from % block != 0 || span.to % block != 0 || !ends_whole) {
        return fail(Code::kMismatch, "the shard {}:{} of its weight cuts through a block of {}",
                    span.from, span.from + span.length, block);
      }
      span = {span.member, span.from / block, span.to / block, blocks(span.length), span.is_copy};
    }
  }
  return division;
}

}  // namespace ckpt::rules
