#include "engine/ledger.h"

#include "base/status.h"

namespace ckpt::engine {
namespace {

constexpr std::size_t kMaxFailures = 8192;

}  // namespace

std::shared_ptr<Fate> Ledger::open(Sequence sequence, Step step) {
  if (open_.size() >= prune_at_) {
    std::erase_if(open_, [](const auto& entry) { return entry.second.expired(); });
    prune_at_ = 2 * open_.size() + 64;
  }
  newest_ = std::make_shared<Fate>(Fate{sequence, step});
  open_[sequence] = newest_;
  if (const auto early = failures_.find(sequence); early != failures_.end()) {
    newest_->failure = early->second.error;
  }
  return newest_;
}

std::shared_ptr<Fate> Ledger::find(Sequence sequence) const {
  const auto found = open_.find(sequence);
  return found == open_.end() ? nullptr : found->second.lock();
}

void Ledger::skip(Sequence sequence) {
  if (const auto fate = find(sequence)) fate->skipped = true;
}

void Ledger::commit(Sequence sequence, Step step) {
  committed_ = step;
  while (!open_.empty() && open_.begin()->first <= sequence) {
    if (const auto fate = open_.extract(open_.begin()).mapped().lock()) {
      fate->committed = step;
      fate->skipped = fate->sequence != sequence && !fate->failure;
    }
  }
}

void Ledger::fail(Sequence sequence, Step step, const Error& error) {
  const Error worded = with_context(fmt::format("cannot save step {}", step), error);
  if (!failures_.try_emplace(sequence, Failure{worded}).second) return;
  if (const auto fate = find(sequence)) fate->failure = worded;
  if (failures_.size() > kMaxFailures) failures_.erase(failures_.begin());
}

void Ledger::end(const Error& reason) {
  if (ended_) return;
  ended_ = reason;
  if (newest_ && !newest_->committed) fail(newest_->sequence, newest_->step, reason);
}

bool Ledger::is_dead(Sequence sequence) const {
  return sequence <= exhausted_ || failures_.contains(sequence);
}

std::string Ledger::safety_text() const {
  if (!committed_) return "; earlier steps are unharmed";
  return fmt::format("; step {} is safe {}", *committed_, place_);
}

std::optional<Error> Ledger::report(Sequence sequence) {
  const auto found = failures_.find(sequence);
  if (found == failures_.end()) return std::nullopt;
  found->second.reported = true;
  return Error{found->second.error.code, found->second.error.message + safety_text()};
}

std::optional<Error> Ledger::report_until(Sequence last) {
  std::optional<Error> first;
  std::size_t more = 0;
  const auto end = failures_.upper_bound(last);
  for (auto at = failures_.begin(); at != end; ++at) {
    if (std::exchange(at->second.reported, true)) continue;
    if (first) {
      ++more;
    } else {
      first = at->second.error;
    }
  }
  if (!first) return std::nullopt;
  if (more > 0) first->message += fmt::format(" (and {} more of the saves since failed)", more);
  first->message += safety_text();
  return first;
}

std::optional<Result<Step>> Ledger::outcome(const Fate& fate) {
  if (fate.committed) return *fate.committed;
  if (fate.failure) return report(fate.sequence).value_or(*fate.failure);
  if (!is_exhausted()) return std::nullopt;
  // It was passed over for later saves, and none of those is left.
  if (const auto later = failures_.upper_bound(fate.sequence);
      later != failures_.end() && later->first <= newest_->sequence) {
    return report(later->first).value_or(later->second.error);
  }
  return ckpt::fail(Code::kSkipped, "step {} was skipped: a rank had no free slot{}", fate.step,
                    safety_text());
}

}  // namespace ckpt::engine
