#include "layout/assemble.h"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>
#include <unordered_map>

#include "base/sizes.h"
#include "base/status.h"
#include "base/text.h"

namespace ckpt::layout {
namespace {

struct Ref {
  std::uint32_t rank = 0;
  std::uint32_t item = 0;
};

// Bytes that are stored once: a box and all its replicas.
struct Unit {
  std::span<const Ref> holders;
  std::uint64_t bytes = 0;
  Ref writer;
};

// All items of one name.
struct Group {
  std::vector<Ref> refs;
  bool tied = false;
  std::size_t first_unit = 0;
  std::size_t end_unit = 0;
};

std::string kind_text(const Item& item) {
  const char* scope = item.placement == Placement::kPerRank  ? "per-rank "
                      : item.placement == Placement::kBuffer ? "buffer "
                                                             : "";
  if (!item.is_tensor) return fmt::format("a {}value", scope);
  return fmt::format("a {}{} tensor of shape {}", scope, dtype_name(item.dtype),
                     dims_text(item.shape));
}

bool agree(const Item& a, const Item& b) {
  if (is_rank_local(a.placement) || is_rank_local(b.placement)) return a.placement == b.placement;
  return a.is_tensor == b.is_tensor && a.dtype == b.dtype && a.shape == b.shape;
}

bool on_device(Section section) { return section <= Section::kDeviceLazy; }

class Assembler {
 public:
  explicit Assembler(std::span<const RankPlan> ranks) : ranks_(ranks), unit_of_(ranks.size()) {
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      const std::size_t count = ranks[rank].items.size();
      Assignment& assignment = out_.assignments.emplace_back(
          ranks[rank].fixed.value_or(Assignment{std::vector(count, kNotWritten), {}, 0}));
      assignment.comparisons.assign(count, Comparison::kNone);
      unit_of_[rank].resize(count);
    }
  }

  Result<Assembly> run() {
    CKPT_TRY(group_by_name());
    for (Group& group : groups_) group.tied = is_tied(group);
    for (Group& group : groups_) CKPT_TRY(make_units(group));
    if (units_.size() > kMaxPieces) {
      return fail(Code::kInvalid, "the state has {} shards, and the format allows {}",
                  units_.size(), kMaxPieces);
    }
    CKPT_TRY(choose_writers());
    for (std::uint32_t rank = 0; rank < ranks_.size(); ++rank) {
      if (!ranks_[rank].fixed) lay_out_part(rank);
    }
    for (const Group& group : groups_) CKPT_TRY(add_entries(group));
    return std::move(out_);
  }

 private:
  [[nodiscard]] const Item& item(Ref ref) const { return ranks_[ref.rank].items[ref.item]; }
  [[nodiscard]] Ref tie_of(Ref ref) const {
    return {ref.rank, static_cast<std::uint32_t>(item(ref).tied_item)};
  }
  std::int64_t& offset(Ref ref) { return out_.assignments[ref.rank].offsets[ref.item]; }

  Status group_by_name() {
    for (std::uint32_t rank = 0; rank < ranks_.size(); ++rank) {
      for (std::uint32_t index = 0; index < ranks_[rank].items.size(); ++index) {
        const Item& mine = item({rank, index});
        const auto [named, fresh] = group_of_.emplace(mine.name, groups_.size());
        if (fresh) groups_.emplace_back();
        std::vector<Ref>& refs = groups_[named->second].refs;
        if (!fresh && !agree(item(refs[0]), mine)) {
          return fail(Code::kMismatch,
                      "{} is {} on rank {}, but {} on rank {}; mark it as sharded or per-rank if "
                      "the ranks are meant to differ",
                      in_quotes(mine.name), kind_text(item(refs[0])), refs[0].rank, kind_text(mine),
                      rank);
        }
        refs.push_back({rank, index});
      }
    }
    return {};
  }

  // A tie counts if it holds wherever either name has bytes.
  [[nodiscard]] bool is_tied(const Group& group) const {
    const auto has_bytes = [this](Ref ref) { return item(ref).bytes() > 0; };
    const auto first = std::ranges::find_if(group.refs, has_bytes);
    if (first == group.refs.end() || item(*first).tied_item == kUntied) return false;
    const std::string& target = item(tie_of(*first)).name;
    const auto follows = [&](Ref ref) {
      if (item(ref).tied_item != kUntied) return item(tie_of(ref)).name == target;
      return !has_bytes(ref) && !is_rank_local(item(ref).placement);
    };
    return std::ranges::all_of(group.refs, follows) &&
           std::ranges::count_if(group.refs, has_bytes) ==
               std::ranges::count_if(groups_[group_of_.at(target)].refs, has_bytes);
  }

  Status make_units(Group& group) {
    const bool local = is_rank_local(item(group.refs[0]).placement);
    const auto box = [this](Ref ref) -> const Box& { return item(ref).box; };
    if (!local) std::ranges::stable_sort(group.refs, {}, box);
    group.first_unit = units_.size();
    for (auto begin = group.refs.begin(), end = begin; begin != group.refs.end(); begin = end) {
      for (++end; !local && end != group.refs.end() && box(*end) == box(*begin);) ++end;
      const Item& first = item(*begin);
      if (!local && first.is_tensor && first.bytes() == 0) continue;
      if (const auto twice = std::ranges::adjacent_find(begin, end, {}, &Ref::rank); twice != end) {
        return fail(Code::kMismatch, "{}: rank {} gives the shard {} twice", in_quotes(first.name),
                    twice->rank, first.box.text());
      }
      for (const Ref ref : std::span(begin, end)) unit_of_[ref.rank][ref.item] = units_.size();
      units_.push_back({{begin, end}, first.bytes(), *begin});
      if (!group.tied) {
        stored_.push_back(units_.size() - 1);
        mark_replicas(units_.back());
      }
    }
    group.end_unit = units_.size();
    return {};
  }

  void mark_replicas(const Unit& unit) {
    if (unit.holders.size() == 1) return;
    const bool one_order = std::ranges::all_of(
        unit.holders, [&](Ref ref) { return item(ref).strides == item(unit.holders[0]).strides; });
    for (const Ref ref : unit.holders) {
      out_.assignments[ref.rank].comparisons[ref.item] =
          one_order ? Comparison::kAsStored : Comparison::kInCOrder;
    }
  }

  Status choose_writers() {
    std::vector<std::uint64_t> load(ranks_.size());
    // What has no choice first, then the largest.
    std::ranges::stable_sort(stored_, {}, [this](std::size_t index) {
      return std::pair(units_[index].holders.size() > 1, ~units_[index].bytes);
    });
    for (const std::size_t index : stored_) {
      Unit& unit = units_[index];
      // A rank that already copies it is best, and one that can no longer start to is worst.
      unit.writer = std::ranges::min(unit.holders, {}, [&](Ref ref) {
        const int order = !ranks_[ref.rank].fixed ? 1 : offset(ref) == kNotWritten ? 2 : 0;
        return std::pair(order, unit.bytes == 0 ? 0 : load[ref.rank]);
      });
      if (!ranks_[unit.writer.rank].fixed) {
        offset(unit.writer) = 0;
      } else if (offset(unit.writer) == kNotWritten) {
        return fail(Code::kMismatch,
                    "{} changed or went away on the rank that stored it, but not on rank {}, which "
                    "had not copied it; save again",
                    in_quotes(item(unit.writer).name), unit.writer.rank);
      }
      load[unit.writer.rank] += unit.bytes;
    }
    return {};
  }

  void lay_out_part(std::uint32_t rank) {
    Assignment& assignment = out_.assignments[rank];
    const Holdings& items = ranks_[rank].items;
    std::vector<std::size_t> tensors;
    std::int64_t values = 0;
    for (std::size_t index = 0; index < items.size(); ++index) {
      if (assignment.offsets[index] == kNotWritten) continue;
      if (!items[index].is_tensor) {
        assignment.offsets[index] = values++;
      } else if (items[index].bytes() > 0) {
        tensors.push_back(index);
      }
    }
    // Replicas go last, so that even shards get the same offset on every rank.
    std::ranges::stable_sort(tensors, {}, [&](std::size_t index) {
      return std::pair(items[index].section, assignment.comparisons[index] != Comparison::kNone);
    });
    bool after_device = false;
    for (const std::size_t index : tensors) {
      const std::uint64_t bytes = items[index].bytes();
      const bool device = on_device(items[index].section);
      // A block is filled by a device or by the host, never by both.
      const std::uint64_t unit =
          after_device && !device ? kBlockBytes : std::min<std::uint64_t>(std::bit_ceil(bytes), 64);
      assignment.bytes = round_up(assignment.bytes, unit);
      assignment.offsets[index] = static_cast<std::int64_t>(assignment.bytes);
      assignment.bytes += bytes;
      after_device = device;
    }
  }

  Status add_entries(const Group& group) {
    std::vector<Entry>& entries = out_.layout.entries;
    std::map<std::tuple<bool, Dtype, Dims>, std::size_t> variants;
    const auto entry_for = [&](const Item& like) -> Entry& {
      const auto [at, fresh] =
          variants.try_emplace({like.is_tensor, like.dtype, like.shape}, entries.size());
      if (fresh) {
        entries.push_back({{like.name, like.path, like.is_tensor, like.dtype, like.shape,
                            like.placement, like.origin, ""},
                           {}});
      }
      return entries[at->second];
    };
    const bool local = is_rank_local(item(group.refs[0]).placement);
    Entry* entry = &entry_for(item(group.refs[0]));
    for (std::size_t index = group.first_unit; index < group.end_unit; ++index) {
      const Item& held = item(units_[index].holders[0]);
      if (local) entry = &entry_for(held);
      Ref writer = units_[index].writer;
      if (group.tied) {
        const Ref target = tie_of(units_[index].holders[0]);
        entry->tied_to = item(target).name;
        writer = units_[unit_of_[target.rank][target.item]].writer;
      }
      entry->pieces.push_back({held.box, item(writer).strides, writer.rank,
                               static_cast<std::uint64_t>(offset(writer))});
    }
    if (local) return {};
    if (Status status = check_tiling(*entry); !status) {
      return with_context(in_quotes(entry->name), status.error());
    }
    return {};
  }

  std::span<const RankPlan> ranks_;
  std::unordered_map<std::string_view, std::size_t> group_of_;
  std::vector<Group> groups_;
  std::vector<Unit> units_;
  std::vector<std::size_t> stored_;                // the units that are not ties
  std::vector<std::vector<std::size_t>> unit_of_;  // by rank and item
  Assembly out_;
};

}  // namespace

Result<Assembly> assemble(std::span<const RankPlan> ranks) { return Assembler(ranks).run(); }

}  // namespace ckpt::layout
