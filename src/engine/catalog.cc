#include "engine/catalog.h"

#include <algorithm>

#include "device/upload.h"
#include "layout/holdings.h"

namespace ckpt::engine {
namespace {

using Targets = std::vector<Match::Target>;

bool same_memory(const TensorView& a, const TensorView& b) {
  return a.data == b.data && a.device == b.device && a.dtype == b.dtype && a.shape == b.shape &&
         layout::strides_of(a) == layout::strides_of(b);
}

// Calls repeat(first, again) for each target with the memory of an earlier one, and gives the rest.
template <typename Repeat>
Targets distinct(const Targets& targets, Repeat repeat) {
  Targets out;
  std::unordered_multimap<const void*, const Match::Target*> seen;
  seen.reserve(targets.size());
  for (const Match::Target& target : targets) {
    if (layout::element_count(target.view->shape) == 0) continue;
    const auto [begin, end] = seen.equal_range(target.view->data);
    const auto first = std::find_if(begin, end, [&](const auto& other) {
      return same_memory(*other.second->view, *target.view);
    });
    if (first != end) {
      repeat(*first->second, target);
    } else {
      seen.emplace(target.view->data, &target);
      out.push_back(target);
    }
  }
  return out;
}

std::optional<std::string> disagreement(const TensorView& view, const layout::Entry& entry) {
  if (const Status status = layout::check_view(view); !status) return status.error().message;
  if (!entry.is_tensor) {
    return fmt::format("{} is a tensor in the state, but a plain value in the checkpoint",
                       in_quotes(view.name));
  }
  const Dims& shape = layout::logical_shape_of(view);
  if (view.dtype == entry.dtype && shape == entry.shape) return std::nullopt;
  return fmt::format("{} is {} {} in the state, but {} {} in the checkpoint", in_quotes(view.name),
                     dtype_name(view.dtype), dims_text(shape), dtype_name(entry.dtype),
                     dims_text(entry.shape));
}

struct Destination {
  std::byte* data = nullptr;
  int device = kHost;
};

Status scatter(const layout::Read& read, const std::byte* bytes,
               const std::vector<Destination>& destinations, device::Upload& upload) {
  std::vector<device::Upload::Copy> copies;
  for (const layout::Transfer& transfer : read.transfers) {
    const Destination& destination = destinations[transfer.want];
    if (destination.device == kHost) {
      layout::copy(read, bytes, transfer, destination.data);
    } else {
      copies.push_back({destination.device, destination.data + transfer.to,
                        bytes + (transfer.from - read.begin), &transfer.pattern});
    }
  }
  finish_copies();
  return upload.send(copies);
}

}  // namespace

Catalog::Catalog(std::shared_ptr<const codec::Checkpoint> source, std::optional<std::uint32_t> rank,
                 codec::ReadLimits limits)
    : source_(std::move(source)), limits_(std::move(limits)) {
  const std::vector<layout::Entry>& entries = source_->layout().entries;
  by_name_.reserve(entries.size());
  for (std::size_t key = 0; key < entries.size(); ++key) {
    const layout::Entry& entry = entries[key];
    Listing listing{&entry, entry.pieces, key};
    bool own = false;
    if (layout::is_rank_local(entry.placement)) {
      const auto piece =
          std::ranges::lower_bound(entry.pieces, rank.value_or(0), {}, &layout::Piece::rank);
      own = rank && piece != entry.pieces.end() && piece->rank() == *rank;
      if (rank && !own && entry.placement == Placement::kPerRank) continue;
      listing.pieces = {own ? piece : entry.pieces.begin(), 1};
    }
    // Entries of one name are in the order of their lowest ranks.
    const auto [at, fresh] = by_name_.emplace(entry.name, listings_.size());
    if (fresh) {
      listings_.push_back(listing);
    } else if (own) {
      listing.key = listings_[at->second].key;
      listings_[at->second] = listing;
    }
  }
}

std::optional<std::size_t> Catalog::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? std::nullopt : std::optional(found->second);
}

Result<Value> Catalog::value(std::size_t index) const {
  if (index >= listings_.size() || listings_[index].entry->is_tensor) {
    return fail(Code::kInvalid, "entry {} is not a plain value", index);
  }
  const Listing& listing = listings_[index];
  return codec::read_value(source_, *listing.entry, listing.pieces[0], limits_.timeout);
}

Result<std::vector<std::uint8_t>> Catalog::keys_used_by(const Binding& binding) const {
  std::vector<std::uint8_t> used(key_count());
  for (const TensorView& view : binding.tensors) {
    if (const auto index = find(view.name)) used[listings_[*index].key] = 1;
  }
  for (const auto* indexes : {&binding.values, &binding.taken}) {
    for (const std::size_t index : *indexes) {
      if (index >= listings_.size())
        return fail(Code::kInvalid, "the binding names an entry that the source lacks");
      used[listings_[index].key] = 1;
    }
  }
  return used;
}

Match Catalog::match(std::span<const TensorView> views) const {
  Match match;
  for (const TensorView& view : views) {
    const std::optional<std::size_t> index = find(view.name);
    if (!index) {
      if (match.missing.empty() || match.missing.back() != view.name)
        match.missing.push_back(view.name);
    } else if (std::optional<std::string> problem = disagreement(view, *listings_[*index].entry)) {
      match.problems.push_back(*std::move(problem));
    } else {
      match.targets.push_back({&view, *index});
    }
  }
  return match;
}

std::vector<layout::Read> Catalog::plan(std::span<const Match::Target> targets) const {
  std::vector<layout::Want> wants;
  wants.reserve(targets.size());
  for (const auto& [view, entry] : targets) {
    wants.push_back(
        {listings_[entry].pieces, view->dtype, layout::box_of(*view), layout::strides_of(*view)});
  }
  return layout::plan_reads(wants);
}

Result<std::string> Catalog::read_packed(const Match::Target& target) const {
  TensorView view = *target.view;
  std::string bytes(layout::bytes_of(view.shape, view.dtype), '\0');
  view.data = bytes.data();
  view.strides.clear();
  view.device = kHost;
  CKPT_TRY(fill({.targets = {{&view, target.entry}}}));
  return bytes;
}

Result<std::vector<std::string>> Catalog::find_broken_ties(const Match& match) const {
  std::vector<std::pair<Match::Target, Match::Target>> pairs;
  distinct(match.targets, [&](const Match::Target& first, const Match::Target& again) {
    if (!std::ranges::equal(listings_[first.entry].pieces, listings_[again.entry].pieces) ||
        layout::box_of(*first.view) != layout::box_of(*again.view)) {
      pairs.emplace_back(first, again);
    }
  });
  std::vector<std::string> problems;
  for (const auto& [first, again] : pairs) {
    CKPT_LET(const std::string one, read_packed(first));
    CKPT_LET(const std::string other, read_packed(again));
    if (one == other) continue;
    problems.push_back(
        fmt::format("{} and {} are one tensor in the state, but differ in the checkpoint",
                    in_quotes(first.view->name), in_quotes(again.view->name)));
  }
  return problems;
}

Status Catalog::rehearse(const Match& match) const {
  return source_->read(plan(match.targets), limits_,
                       [](const layout::Read&, const Result<const std::byte*>& bytes) {
                         return bytes ? Status() : bytes.error();
                       });
}

Status Catalog::fill(const Match& match) const {
  const Targets targets = distinct(match.targets, [](const auto&, const auto&) {});
  std::vector<Destination> destinations;
  device::Streams streams;
  for (const Match::Target& target : targets) {
    destinations.push_back({static_cast<std::byte*>(target.view->data), target.view->device});
    if (const Status added = streams.add(target.view->device); !added) {
      return with_context("tensor " + in_quotes(target.view->name), added.error());
    }
  }
  if (!streams.empty()) {
    CKPT_TRY(with_deadline(limits_.timeout, "the device's earlier work",
                           [streams] { return streams.finish_devices(); }));
  }
  const auto upload = std::make_shared<device::Upload>(streams);
  Status filled =
      source_->read(plan(targets), limits_,
                    [destinations = std::move(destinations), upload](
                        const layout::Read& read, const Result<const std::byte*>& bytes) {
                      return bytes ? scatter(read, *bytes, destinations, *upload) : bytes.error();
                    });
  if (streams.empty()) return filled;
  // After a failure too: a late copy would overwrite what is restored instead.
  CKPT_TRY(with_deadline(limits_.timeout, "the copies to the device",
                         [upload] { return upload->finish(); }));
  return filled;
}

}  // namespace ckpt::engine
