// All runs of replica groups on one coordinator: their callers, and their stored records.
#pragma once

#include <unordered_map>

#include "../common/effects.h"
#include "chronicle.h"

namespace ckpt::coordinator::replicas {

// Work for the medium that outlives a leader. The next comes only after this one's answer.
struct Errand {
  Term term;
  std::optional<std::string> keep;  // without it, what was kept is asked for
};

// Same events and times, same effects. No I/O, clocks or threads. A standby knows nothing.
class Desk {
 public:
  struct Outcome : Effects {
    std::optional<Errand> errand;
  };

  explicit Desk(Millis silence) : silence_(silence) {}

  // An error is the reason for refusing the message.
  Status receive(const Caller& caller, replica::Message message, Time now);
  void hang_up(const Caller& caller, Time now);
  // The answer to the last errand: the bytes that were kept, or "" if there are none.
  void finish_errand(const Result<std::string>& answer, Time now);
  // Acts on what has happened since the last tick.
  [[nodiscard]] Outcome tick(std::optional<Term> term, Time now);
  // Has the next tick bring every run up to date, after which `overview` may be called.
  void review() { reviewing_ = true; }
  [[nodiscard]] quorum::OverviewT overview();

 private:
  struct Run {
    Chronicle chronicle;
    Time attended;  // when it last had a group
    bool changed = true;
    Time rest_until;
    Time next_round;
  };
  struct Seat {
    std::string run;
    Id group = 0;
    std::uint32_t rank = 0;
  };
  Status enter(const Caller& caller, quorum::JoinT join, Time now);
  Run& open_run(const std::string& name, std::optional<quorum::EpochRecordT> record, Time now);
  // All are null if the caller is no rank.
  std::tuple<Run*, Group*, Rank*> find(const Caller& caller);
  void recall(const std::string& bytes, Time now);
  void advance(Run& run, Time now);
  void tell(Run& run);
  void plan_errand(Time now);
  void send(const Caller& caller, const replica::Message& message);

  Millis silence_;
  std::optional<Term> term_;
  bool recalled_ = false;
  std::map<std::string, Run> runs_;
  std::unordered_map<Caller, Seat> seats_;
  std::uint64_t runs_made_ = 0;
  std::optional<Time> last_tick_;

  std::optional<Errand> errand_;
  bool stale_errand_ = false;          // the lead has changed since it was given
  std::map<std::string, Id> storing_;  // the epoch of each run
  std::map<std::string, Id> stored_;
  Time next_errand_;
  std::string trouble_;
  std::vector<Caller> querying_;
  bool reviewing_ = false;
  Outcome out_;
};

}  // namespace ckpt::coordinator::replicas
