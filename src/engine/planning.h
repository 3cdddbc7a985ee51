// The part of the decider that keeps the layout. Pure.
//
// A rank whose names or shapes changed describes its state and waits. Once every rank has reached
// that save, the layout is assembled anew. Ranks that did not describe are already copying, so
// their assignments stay.
#pragma once

#include <map>
#include <set>

#include "base/thread.h"
#include "engine/effects.h"
#include "layout/assemble.h"

namespace ckpt::engine {

class Planning {
 public:
  explicit Planning(int world_size);

  void describe(int rank, const wire::DescribeT& message, Time now, Effects& out);
  // The rank has begun this save. A failure there is passed to those who wait for a plan for it.
  void reach(int rank, Sequence sequence, const Status& status, Effects& out);
  // Refuses those who have waited since before `cutoff`.
  void expire(Time cutoff, Millis timeout, Effects& out);
  void refuse_all(const Error& error, Effects& out);

  // For the newest save that all ranks have reached. Null after a refusal.
  [[nodiscard]] const std::shared_ptr<const layout::Layout>& layout() const { return layout_; }
  // Whether every rank knows which of its items have replicas.
  [[nodiscard]] bool settled() const { return outdated_.empty(); }
  [[nodiscard]] std::string name_of(int rank, std::uint64_t replica_key) const;

 private:
  struct Waiting {
    Time since;
    std::size_t reached = 0;
    std::map<int, layout::Holdings> described;
  };
  void resolve(Sequence sequence, Waiting& waiting, Effects& out);
  static void refuse(Sequence sequence, const Waiting& waiting, const Error& error, Effects& out);

  std::vector<layout::RankPlan> ranks_;
  std::vector<Sequence> reached_;
  std::map<Sequence, Waiting> waiting_;  // a rank waits for one plan at most
  std::map<Sequence, Error> failures_;   // of the last few saves
  std::set<int> outdated_;
  std::shared_ptr<const layout::Layout> layout_;
};

}  // namespace ckpt::engine
