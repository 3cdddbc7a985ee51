// All of the coordinator's logic: the membership, and a Ladder for each run.
#pragma once

#include <optional>

#include "cluster/ages.h"
#include "dispatcher.h"
#include "intake.h"
#include "membership.h"

namespace ckpt::coordinator {

struct Policy {
  int parity = 1;
  int group_size = 8;
  Millis node_timeout{5000};
  std::size_t paced_as = 0;  // a smaller cluster keeps the pace of this many nodes
};

// What is counted of a run, for metrics.
struct Annals {
  cluster::Ages ages;
  std::array<std::uint64_t, 2> repairs{};      // begun, in memory and on disk
  std::array<std::uint64_t, 2> last_repair{};  // the id of its first task
};

// Same events and times, same effects. No I/O, clocks or threads. A standby takes the same reports
// as the leader, and gives no orders.
class Council {
 public:
  Council(const Policy& policy, Time now);

  // An error is the reason for refusing the message. `bytes` must be 8-byte aligned.
  Status receive_encoded(const Caller& caller, std::string_view bytes, Time now);
  Status receive(const Caller& caller, cluster::Message message, Time now);
  void hang_up(const Caller& caller, Time now);
  // Acts on what has been received since the last tick.
  [[nodiscard]] Effects tick(std::optional<Term> term, Time now);
  // When a tick is next worth its cost, if nothing else arrives. An earlier one does no harm.
  [[nodiscard]] Time next_tick() const;
  [[nodiscard]] proto::PulseT pulse() const;

  // For metrics. Call them only straight after a tick.
  [[nodiscard]] const engine::Roster& roster() const { return membership_->roster(); }
  [[nodiscard]] std::uint64_t nodes_lost() const { return nodes_lost_; }
  [[nodiscard]] std::vector<std::pair<std::shared_ptr<proto::RunStatusT>, Annals>> runs() const;

 private:
  struct Run {
    // What is decided lasts for one term.
    struct Office {
      Office(const engine::Scene& seen, std::uint64_t seed)
          : ladder(seen, seed), dispatcher(seen) {}
      engine::Ladder ladder;
      Dispatcher dispatcher;
    };
    Run(const engine::Roster& roster, const Policy& policy)
        : scene(roster, policy.parity, policy.group_size) {}

    engine::Scene scene;
    std::optional<Office> office;
    Time attended;
    std::optional<Annals> annals;  // from its first office on
  };
  Status take(const Caller& caller, const proto::Report& report, Time now);
  void hear(const Caller& caller, Time now);
  void note_lost(const engine::Site& site);
  void tend(Run& run, Time now);
  [[nodiscard]] std::size_t nodes_expected(Time now) const;
  void answer(const Caller& caller, const proto::LocateT& question);
  void answer(const Caller& caller);
  void send(const Caller& caller, const cluster::Message& message);

  Policy policy_;
  Time warm_at_;
  std::unique_ptr<Membership> membership_;  // the scenes refer to it, even if this is moved
  Intake intake_;
  std::map<std::string, Run, std::less<>> runs_;
  std::vector<std::size_t> runs_known_;    // by node: in how many it has an account
  std::vector<engine::Account> accounts_;  // of the report that is being read
  std::uint64_t runs_made_ = 0;
  std::uint64_t nodes_lost_ = 0;
  std::optional<Term> term_;
  std::string peers_lacking_;
  std::vector<std::pair<Caller, proto::LocateT>> locating_;
  std::vector<Caller> querying_;
  cluster::Pace pace_;
  Time ticked_;
  bool has_news_ = true;
  bool owes_orders_ = false;
  Effects out_;
};

}  // namespace ckpt::coordinator
