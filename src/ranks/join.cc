#include "ranks/join.h"

#include <algorithm>
#include <set>

#include "layout/flat.h"
#include "layout/path.h"
#include "ranks/parameter_lists.h"
#include "rules/infer.h"
#include "rules/problems.h"

namespace ckpt::ranks {
namespace {

using layout::Entry;
using layout::Piece;

// The pieces of a rank's tensor, as boxes of the shape that it had before ZeRO.
Result<std::vector<Piece>> unflattened(const Entry& own, const rules::Local& local) {
  if (!local.flat) return own.pieces;
  Entry whole{{.dtype = own.dtype, .shape = local.shape}};
  for (const Piece& piece : own.pieces) {
    if (piece.box.size[0] > 1 && piece.strides[0] != 1) {
      return fail(Code::kUnsupported, "it is flat, but not contiguous");
    }
    const std::int64_t begin = local.flat->begin + piece.box.start[0];
    layout::add_flat_pieces(whole, begin, begin + piece.box.size[0], piece.part, piece.offset);
  }
  return std::move(whole.pieces);
}

class Joiner {
 public:
  Joiner(const std::shared_ptr<const codec::Checkpoint>& source, const Record* record,
         const Wanted& is_wanted, const codec::ReadLimits& limits)
      : source_(source),
        record_(record),
        is_wanted_(is_wanted),
        limits_(limits),
        joined_(std::make_shared<Joined>(source)) {}

  Result<std::shared_ptr<Joined>> run(const rules::Scheme& scheme) {
    const std::span ranks = source_->opaque_ranks();
    if (ranks.size() != scheme.mesh.world()) {
      return fail(Code::kMismatch, "it has {} ranks, but the layout {} has {}", ranks.size(),
                  scheme.mesh.text(), scheme.mesh.world());
    }
    if (record_ != nullptr) kept_per_rank_ = record_->per_rank;
    for (const layout::Layout& rank : ranks) CKPT_TRY(look_at(rank, *scheme.rules));
    CKPT_LET(joined_->cut, record_ != nullptr ? rules::Cut::of(scheme, record_->tensors)
                                              : rules::infer_cut(scheme, seen_));
    logical_.resize(cut().tensors().size());
    for (std::uint32_t rank = 0; rank < ranks.size(); ++rank) take_rank(rank);
    CKPT_TRY(problems_.status(scheme));
    CKPT_TRY(add_tensors());
    add_values();
    joined_->about().identity = hash_of(source_->about().identity.hex() + scheme.text());
    joined_->about().world_size = scheme.mesh.world();
    return joined_;
  }

 private:
  struct Logical {
    Entry entry;
    std::vector<Contribution> contributions;
    std::vector<Joined::Copy> copies;
    bool may_be_tied = false;
    bool is_seen = false;
  };
  struct Shared {
    EntryInfo info;
    std::vector<std::pair<std::uint32_t, Value>> by_rank;
  };

  [[nodiscard]] const rules::Cut& cut() const { return *joined_->cut; }

  Status look_at(const layout::Layout& rank, const rules::Rules& rules) {
    rules::RankTensors seen{static_cast<std::uint32_t>(seen_.size())};
    std::vector<Value>& values = values_.emplace_back(rank.entries.size());
    std::vector<const EntryInfo*> entries;
    for (const Entry& entry : rank.entries) {
      if (!entry.is_tensor) {
        CKPT_LET(values[entries.size()],
                 codec::read_value(source_, entry, entry.pieces[0], limits_.timeout));
      }
      seen.tensors.push_back({entry.name, entry.dtype, entry.shape, !entry.is_tensor});
      entries.push_back(&entry);
    }
    name_positions(rules, rules::Side::kLocal, seen.tensors, values, entries);
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (record_ != nullptr || !entries[i]->is_tensor || is_wanted_(entries[i]->name)) continue;
      const auto naming = rules::identify(rules, seen.tensors[i].name, rules::Side::kLocal);
      if (!naming || *naming) continue;
      // Unwanted and without a rule, it stays as it is. The rules pass over such values.
      seen.tensors[i].is_value = true;
      kept_per_rank_.insert(entries[i]->name);
    }
    seen_.push_back(std::move(seen));
    return {};
  }

  void take_rank(std::uint32_t rank) {
    const rules::Coordinates at = cut().scheme().mesh.coordinates(rank);
    std::vector<rules::Local> locals = cut().locals(rank);
    std::unordered_map<std::string, rules::Local*> expected;
    Successors successors;
    for (rules::Local& local : locals) {
      const rules::Unit& unit = cut().units()[local.unit];
      const std::string& name =
          expected.emplace(cut().local_name(local.unit, at), &local).first->first;
      std::vector<std::string> names;
      names.reserve(unit.members.size());
      for (const std::size_t member : unit.members) names.push_back(cut().tensors()[member].name);
      if (unit.naming.role == rules::Role::kWeight) successors.add(name, std::move(names));
    }
    const std::vector<Entry>& entries = source_->opaque_ranks()[rank].entries;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      const std::string& name = seen_[rank].tensors[i].name;
      const auto node = expected.extract(name);
      rules::Local* local = node ? node.mapped() : nullptr;
      if (local != nullptr && is_sliced(*local)) place_slice(at, entries[i], *local);
      const Status status =
          entries[i].is_tensor
              ? take_tensor(rank, entries[i], local)
              : take_value(rank, entries[i], local, successors.rewrite(name, values_[rank][i]));
      if (!status) problems_.add(name, fmt::format("on rank {}, {}", rank, status.error().message));
    }
    for (const auto& [name, local] : std::map(expected.begin(), expected.end())) {
      const rules::Unit& unit = cut().units()[local->unit];
      const bool may_lack = unit.copies == Copies::kPerRank || is_sliced(*local);
      if (layout::element_count(local->kept_shape()) > 0 && !may_lack) {
        problems_.add(name, fmt::format("rank {} lacks it", rank));
      }
    }
  }

  [[nodiscard]] bool is_sliced(const rules::Local& local) const {
    return local.flat && cut().scheme().mesh.zero < 3;
  }

  // Where ZeRO-1 and 2 cut depends on an order that the files do not record. So each slice is taken
  // to follow that of the dp rank before, and together they must fill the tensor.
  void place_slice(rules::Coordinates at, const Entry& own, rules::Local& local) {
    at[rules::kDp] = 0;
    std::int64_t& filled = filled_[{at, local.unit}];
    const std::int64_t end =
        std::min(filled + layout::element_count(own.shape), layout::element_count(local.shape));
    local.flat = {std::exchange(filled, end), end};
  }

  Status take_value(std::uint32_t rank, const Entry& own, const rules::Local* local,
                    const Value& value) {
    std::vector<std::string> names;
    if (local == nullptr) {
      names = {own.name};
    } else {
      for (const std::size_t member : cut().units()[local->unit].members) {
        if (!cut().tensors()[member].is_value) return fail(Code::kMismatch, "it is no tensor");
        names.push_back(cut().tensors()[member].name);
      }
    }
    for (const std::string& name : names) {
      const auto [at, fresh] = shared_by_name_.emplace(name, shared_.size());
      if (fresh) CKPT_TRY(layout::rename(shared_.emplace_back(Shared{own}).info, name));
      shared_[at->second].by_rank.emplace_back(rank, value);
    }
    return {};
  }

  Status take_per_rank(std::uint32_t rank, const Entry& own, const std::string& name) {
    if (own.pieces.size() > 1) return fail(Code::kUnsupported, "it is per-rank, but in pieces");
    std::vector<Entry>& kinds = per_rank_[name];
    auto kind = std::ranges::find_if(kinds, [&](const Entry& other) {
      return other.dtype == own.dtype && other.shape == own.shape;
    });
    if (kind == kinds.end()) {
      kind = kinds.insert(kind, Entry{static_cast<const EntryInfo&>(own)});
      kind->placement = Placement::kPerRank;
      kind->tied_to.clear();
      CKPT_TRY(layout::rename(*kind, name));
    }
    kind->pieces.push_back(own.pieces.empty() ? Piece{layout::Box::whole(own.shape),
                                                      layout::c_order_strides(own.shape)}
                                              : own.pieces[0]);
    kind->pieces.back().owner = static_cast<std::int32_t>(rank);
    return {};
  }

  Status take_tensor(std::uint32_t rank, const Entry& own, const rules::Local* local) {
    if (kept_per_rank_.contains(own.name)) return take_per_rank(rank, own, own.name);
    if (local == nullptr) return fail(Code::kMismatch, "the rules give the rank no such tensor");
    const rules::Unit& unit = cut().units()[local->unit];
    const rules::Tensor& first = cut().tensors()[unit.members[0]];
    if (unit.copies == Copies::kPerRank && record_ == nullptr)
      return take_per_rank(rank, own, first.name);
    if (first.is_value || own.dtype != first.dtype || own.shape != local->kept_shape()) {
      return fail(Code::kMismatch, "it is {} {}, where the rules give {} {}", dtype_name(own.dtype),
                  dims_text(own.shape), dtype_name(first.dtype), dims_text(local->kept_shape()));
    }
    for (const std::size_t member : unit.members) {
      Logical& logical = logical_[member];
      logical.may_be_tied = logical.may_be_tied || !own.tied_to.empty();
      if (std::exchange(logical.is_seen, true)) continue;
      logical.entry = {static_cast<const EntryInfo&>(own)};
      logical.entry.shape = cut().tensors()[member].shape;
      logical.entry.tied_to.clear();
      CKPT_TRY(layout::rename(logical.entry, cut().tensors()[member].name));
    }
    CKPT_LET(const std::vector<Piece> pieces, unflattened(own, *local));
    for (const rules::Segment& segment : local->segments) {
      for (const Piece& whole : pieces) {
        std::optional<Piece> piece = layout::crop(whole, {segment.at, segment.box.size}, own.dtype);
        if (!piece) continue;
        for (std::size_t dim = 0; dim < segment.at.size(); ++dim) {
          piece->box.start[dim] += segment.box.start[dim] - segment.at[dim];
        }
        piece->owner = static_cast<std::int32_t>(rank);
        take_piece(unit, segment, *std::move(piece));
      }
    }
    return {};
  }

  void take_piece(const rules::Unit& unit, const rules::Segment& segment, Piece piece) {
    Logical& logical = logical_[segment.tensor];
    const std::uint32_t rank = piece.rank();
    // Our own files hold equal copies, of what was a mean already.
    if (unit.copies == Copies::kAveraged && record_ == nullptr) {
      const rules::Coordinates at = cut().scheme().mesh.coordinates(rank);
      const std::int64_t weight =
          unit.mean_of ? layout::element_count(cut().local(*unit.mean_of, at).shape) : 1;
      logical.contributions.push_back({std::move(piece), static_cast<double>(weight)});
    } else if (segment.is_copy) {
      logical.copies.push_back({0, std::move(piece), rank});
    } else {
      logical.entry.pieces.push_back(std::move(piece));
    }
  }

  Status add_tensors() {
    std::vector<Entry>& entries = joined_->entries();
    for (std::size_t index = 0; index < logical_.size(); ++index) {
      Logical& logical = logical_[index];
      const rules::Tensor& tensor = cut().tensors()[index];
      if (!logical.is_seen) {
        if (tensor.is_value || per_rank_.contains(tensor.name)) continue;
        return fail(Code::kMismatch, "no rank has {}", in_quotes(tensor.name));
      }
      Entry& entry = logical.entry;
      if (!logical.contributions.empty()) {
        CKPT_TRY(joined_->keep_mean(entry, logical.contributions, limits_));
      }
      if (const Status tiled = layout::check_tiling(entry); !tiled) {
        return with_context(in_quotes(entry.name), tiled.error());
      }
      entry.placement = entry.pieces.size() > 1 ? Placement::kSharded : Placement::kReplicated;
      if (logical.may_be_tied) tie(logical);
      if (!is_wanted_(entry.name)) logical.copies.clear();
      for (Joined::Copy& copy : logical.copies) {
        copy.entry = entries.size();
        joined_->copies.push_back(std::move(copy));
      }
      entries.push_back(std::move(entry));
    }
    for (auto& [name, kinds] : per_rank_) std::ranges::move(kinds, std::back_inserter(entries));
    return {};
  }

  // To an earlier entry, if each piece of that is one of this entry's or of its copies.
  void tie(Logical& logical) const {
    Entry& entry = logical.entry;
    const auto is_held = [&](const Piece& piece) {
      return std::ranges::find(entry.pieces, piece) != entry.pieces.end() ||
             std::ranges::find(logical.copies, piece, &Joined::Copy::piece) != logical.copies.end();
    };
    for (const Entry& other : joined_->entries()) {
      if (other.dtype != entry.dtype || other.shape != entry.shape || other.pieces.empty() ||
          !other.tied_to.empty() || !std::ranges::all_of(other.pieces, is_held)) {
        continue;
      }
      for (const Piece& piece : std::exchange(entry.pieces, other.pieces)) {
        if (std::ranges::find(other.pieces, piece) == other.pieces.end())
          logical.copies.push_back({0, piece, piece.rank()});
      }
      entry.tied_to = other.name;
      return;
    }
  }

  // Values that differ stay with their ranks.
  void add_values() {
    for (Shared& shared : shared_) {
      Entry& entry = joined_->entries().emplace_back(Entry{shared.info});
      std::optional<Value> merged;
      if (!kept_per_rank_.contains(entry.name)) merged = shared.by_rank[0].second;
      for (const auto& [rank, value] : shared.by_rank) {
        if (merged) merged = merge_values(entry.name, *merged, value);
      }
      entry.placement = merged ? Placement::kReplicated : Placement::kPerRank;
      if (merged) shared.by_rank = {{0, *std::move(merged)}};
      for (auto& [rank, value] : shared.by_rank) {
        entry.pieces.push_back(joined_->keep(std::move(value)));
        entry.pieces.back().owner = static_cast<std::int32_t>(rank);
      }
    }
  }

  const std::shared_ptr<const codec::Checkpoint>& source_;
  const Record* record_;
  const Wanted& is_wanted_;
  const codec::ReadLimits& limits_;
  std::shared_ptr<Joined> joined_;
  rules::Problems problems_;
  std::set<std::string> kept_per_rank_;
  // For each rank, and each of its entries.
  std::vector<rules::RankTensors> seen_;
  std::vector<std::vector<Value>> values_;
  std::vector<Logical> logical_;  // for each of the cut's tensors
  std::map<std::string, std::vector<Entry>> per_rank_;
  std::map<std::pair<rules::Coordinates, std::size_t>, std::int64_t> filled_;
  std::vector<Shared> shared_;
  std::unordered_map<std::string, std::size_t> shared_by_name_;
};

}  // namespace

Result<std::shared_ptr<Joined>> join(const std::shared_ptr<const codec::Checkpoint>& source,
                                     const rules::Scheme& scheme, const Record* record,
                                     const Wanted& is_wanted, const codec::ReadLimits& limits) {
  Result<std::shared_ptr<Joined>> joined = Joiner(source, record, is_wanted, limits).run(scheme);
  return joined ? joined : with_context(printable(source->about().path), joined.error());
}

codec::Opened average_ranks(const std::shared_ptr<const codec::Checkpoint>& source,
                            const rules::Rules& rules, const codec::ReadLimits& limits) {
  const auto joined = std::make_shared<Joined>(source);
  joined->entries() = source->layout().entries;
  std::set<std::string> averaged;
  for (Entry& entry : joined->entries()) {
    if (!entry.is_tensor || entry.placement != Placement::kPerRank) continue;
    CKPT_LET(const auto naming, rules::identify(rules, entry.name, rules::Side::kLogical));
    if (!naming || naming->rule->copies != Copies::kAveraged) continue;
    if (!averaged.insert(entry.name).second) {
      return fail(Code::kMismatch, "{} cannot be averaged, as its shape differs among the ranks",
                  in_quotes(entry.name));
    }
    std::vector<Contribution> contributions;
    contributions.reserve(entry.pieces.size());
    for (const Piece& piece : entry.pieces) contributions.push_back({piece});
    CKPT_TRY(joined->keep_mean(entry, contributions, limits));
  }
  if (averaged.empty()) return source;
  return {joined};
}

}  // namespace ckpt::ranks
