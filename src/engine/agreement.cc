#include "engine/agreement.h"

namespace ckpt::engine {
namespace {

constexpr std::size_t kMaxProblems = 10000;

// Damage lets a restore go on to an older step, and a vanished step lets it look again. Anything
// else ends it, and so wins.
int severity(std::uint8_t code) {
  switch (static_cast<Code>(code)) {
    case Code::kOk:
      return 0;
    case Code::kNotFound:
      return 1;
    case Code::kDamaged:
      return 2;
    default:
      return 3;
  }
}

}  // namespace

void Agreement::vote(int rank, const wire::VoteT& vote, Time now, Effects& out) {
  voted_[rank] = vote.round;
  if (!since_ && vote.round > verdict_.round) {
    verdict_ = {.round = vote.round};
    problems_.clear();
    pooled_.clear();
    tally_.clear();
    votes_ = 0;
    since_ = now;
  }
  if (!since_ || vote.round != verdict_.round) {
    wire::VerdictT late = refusal_;
    late.round = vote.round;
    if (late.code == 0) {
      late.code = static_cast<std::uint8_t>(Code::kInvalid);
      late.problems = {"the ranks are not making the same calls"};
    }
    out.emplace_back(Send{rank, std::move(late)});
    return;
  }
  if (severity(vote.code) > severity(verdict_.code)) verdict_.code = vote.code;
  for (const std::string& problem : vote.problems) {
    if (problems_.size() < kMaxProblems && problems_.insert(problem).second) {
      verdict_.problems.push_back(problem);
    }
  }
  verdict_.flags.resize(std::max(verdict_.flags.size(), vote.flags.size()));
  for (std::size_t i = 0; i < vote.flags.size(); ++i) verdict_.flags[i] |= vote.flags[i];
  if (rank == 0) verdict_.texts = vote.texts;
  for (const std::string& text : vote.pooled) {
    if (pooled_.insert(hash_of(text)).second) verdict_.pooled.push_back(text);
  }
  for (const std::uint64_t item : vote.tally) {
    if (++tally_[item] == 2) verdict_.tally.push_back(item);
  }
  if (++votes_ == voted_.size()) close(out);
}

void Agreement::close(Effects& out) {
  since_.reset();
  for (const int rank :
       ranks_where(voted_.size(), [&](int r) { return voted_[r] == verdict_.round; })) {
    out.emplace_back(Send{rank, verdict_});
  }
}

void Agreement::refuse(const Error& error, Effects& out) {
  if (!since_) return;
  verdict_ = refusal_ = {.round = verdict_.round,
                         .code = static_cast<std::uint8_t>(error.code),
                         .problems = {error.message}};
  close(out);
}

void Agreement::expire(Time cutoff, Millis timeout, Effects& out) {
  if (!since_ || *since_ >= cutoff) return;
  const auto late = ranks_where(voted_.size(), [&](int r) { return voted_[r] < verdict_.round; });
  refuse(fail(Code::kTimeout, "{} did not take part within {}; every rank must make this call",
              ranks_text(late), duration_text(timeout)),
         out);
}

}  // namespace ckpt::engine
