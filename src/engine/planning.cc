#include "engine/planning.h"

#include <algorithm>

namespace ckpt::engine {
namespace {

constexpr std::size_t kRememberedFailures = 64;

}  // namespace

Planning::Planning(int world_size) : ranks_(world_size), reached_(world_size) {}

void Planning::describe(int rank, const wire::DescribeT& message, Time now, Effects& out) {
  const auto [at, fresh] = waiting_.try_emplace(message.sequence, Waiting{now});
  if (fresh) {
    at->second.reached = static_cast<std::size_t>(std::ranges::count_if(
        reached_, [&](Sequence reached) { return reached >= message.sequence; }));
  }
  Result<layout::Holdings> holdings = net::decode_holdings(message.holdings);
  const Status status = holdings ? Status() : holdings.error();
  at->second.described[rank] = holdings ? *std::move(holdings) : layout::Holdings();
  reach(rank, message.sequence, status, out);
}

void Planning::reach(int rank, Sequence sequence, const Status& status, Effects& out) {
  if (!status) failures_.emplace(sequence, status.error());
  if (failures_.size() > kRememberedFailures) failures_.erase(failures_.begin());
  for (auto at = waiting_.upper_bound(reached_[rank]);
       at != waiting_.end() && at->first <= sequence; ++at) {
    ++at->second.reached;
  }
  reached_[rank] = std::max(reached_[rank], sequence);
  while (!waiting_.empty() && waiting_.begin()->second.reached == ranks_.size()) {
    auto ready = waiting_.extract(waiting_.begin());
    resolve(ready.key(), ready.mapped(), out);
  }
}

void Planning::resolve(Sequence sequence, Waiting& waiting, Effects& out) {
  if (const auto failed = failures_.find(sequence); failed != failures_.end()) {
    return refuse(sequence, waiting, failed->second, out);
  }
  for (auto& [rank, holdings] : waiting.described) {
    ranks_[rank] = {std::move(holdings), std::nullopt};
    outdated_.erase(rank);
  }
  Result<layout::Assembly> assembly = layout::assemble(ranks_);
  if (!assembly) {
    layout_ = nullptr;
    out.emplace_back(Send{kEveryone, wire::ReplanT()});
    return refuse(sequence, waiting, assembly.error(), out);
  }
  layout_ = std::make_shared<const layout::Layout>(std::move(assembly->layout));
  for (int rank = 0; rank < static_cast<int>(ranks_.size()); ++rank) {
    layout::Assignment& assignment = assembly->assignments[rank];
    if (waiting.described.contains(rank)) {
      wire::AssignT message{
          .sequence = sequence, .offsets = assignment.offsets, .bytes = assignment.bytes};
      for (const layout::Comparison how : assignment.comparisons) {
        message.comparisons.push_back(static_cast<std::uint8_t>(how));
      }
      out.emplace_back(Send{rank, std::move(message)});
      ranks_[rank].fixed = std::move(assignment);
    } else if (ranks_[rank].fixed != assignment && outdated_.insert(rank).second) {
      out.emplace_back(Send{rank, wire::ReplanT()});
    }
  }
}

void Planning::refuse(Sequence sequence, const Waiting& waiting, const Error& error, Effects& out) {
  for (const auto& [rank, holdings] : waiting.described) {
    out.emplace_back(Send{rank, net::with_status(wire::AssignT{.sequence = sequence}, error)});
  }
}

void Planning::expire(Time cutoff, Millis timeout, Effects& out) {
  std::erase_if(waiting_, [&](const auto& entry) {
    if (entry.second.since >= cutoff) return false;
    const auto late = ranks_where(ranks_.size(), [&](int r) { return reached_[r] < entry.first; });
    refuse(entry.first, entry.second,
           fail(Code::kTimeout, "{} did not call save within {}; every rank must make every save",
                ranks_text(late), duration_text(timeout)),
           out);
    return true;
  });
}

void Planning::refuse_all(const Error& error, Effects& out) {
  for (const auto& [sequence, waiting] : waiting_) refuse(sequence, waiting, error, out);
  waiting_.clear();
}

std::string Planning::name_of(int rank, std::uint64_t replica_key) const {
  const auto& items = ranks_[rank].items;
  const auto found = std::ranges::find(items, replica_key, &layout::Item::replica_key);
  return found == items.end() ? "an entry" : in_quotes(found->name);
}

}  // namespace ckpt::engine
