// The part of the decider that turns one vote from every rank into one verdict for all. Pure.
// Opening and each stage of a restore end in a vote, so the ranks always take the same turn.
#pragma once

#include <optional>
#include <set>
#include <unordered_map>

#include "base/thread.h"
#include "engine/effects.h"

namespace ckpt::engine {

class Agreement {
 public:
  explicit Agreement(int world_size) : voted_(world_size) {}

  void vote(int rank, const wire::VoteT& vote, Time now, Effects& out);
  // Ends a round that has been open since before `cutoff`.
  void expire(Time cutoff, Millis timeout, Effects& out);
  // Ends the open round, if there is one. Ranks that vote in it later get the same error.
  void refuse(const Error& error, Effects& out);

 private:
  void close(Effects& out);

  std::vector<std::uint64_t> voted_;  // each rank's last round
  std::optional<Time> since_;         // set while a round is open
  std::size_t votes_ = 0;
  wire::VerdictT verdict_;
  std::set<std::string> problems_;
  std::set<Hash> pooled_;
  std::unordered_map<std::uint64_t, int> tally_;
  wire::VerdictT refusal_;
};

}  // namespace ckpt::engine
