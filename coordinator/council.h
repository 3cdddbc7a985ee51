// All of the coordinator's logic: the membership, and a Ladder for each run.
#pragma once

#include <optional>

#include "engine/ladder.h"
#include "membership.h"

namespace ckpt::coordinator {

// The right to lead. Epochs rise within a realm, which is one etcd or one state folder.
struct Term {
  std::uint64_t realm = 0;
  std::uint64_t epoch = 0;

  bool operator==(const Term&) const = default;
};

struct Policy {
  int parity = 1;
  int group_size = 8;
  Millis node_timeout{5000};
};

struct Effects {
  struct Send {
    Caller caller;
    std::string bytes;
  };
  std::vector<Send> sends;
  std::vector<std::string> news;  // for the log
};

// Same events and times, same effects. No I/O, clocks or threads. A standby takes the same reports
// as the leader, and gives no orders.
class Council {
 public:
  Council(const Policy& policy, Time now);

  // An error is the reason for refusing the message.
  Status receive(const Caller& caller, cluster::Message message, Time now);
  void hang_up(const Caller& caller, Time now);
  // Acts on what has been received since the last tick.
  [[nodiscard]] Effects tick(std::optional<Term> term, Time now);
  [[nodiscard]] proto::PulseT pulse() const;

 private:
  struct Run {
    engine::Ladder ladder;
    engine::Scene scene;                      // valid during a tick
    std::map<std::string, Hash> last_orders;  // by node
    Time reported;
  };
  void note_lost(const std::vector<std::string>& nodes);
  void set_scenes(Time now);
  void give_orders(Run& run);
  void answer(const Caller& caller, const proto::LocateT& question);
  void answer(const Caller& caller);
  void send(const Caller& caller, const cluster::Message& message);

  Policy policy_;
  Time warm_at_;
  Membership membership_;
  std::map<std::string, Run> runs_;
  std::uint64_t runs_made_ = 0;
  std::optional<Term> term_;
  std::string peers_lacking_;
  std::vector<std::pair<Caller, proto::LocateT>> locating_;
  std::vector<Caller> querying_;
  Effects out_;
};

}  // namespace ckpt::coordinator
