// The commit state machine above the memory level: which save of a run goes to the peers, the
// disks and the store next, when it is committed there, and what is repaired. The coordinator
// hosts it. docs/architecture.md describes it.
#pragma once

#include <array>

#include "base/thread.h"
#include "engine/campaign.h"

namespace ckpt::engine {

// Same scenes and times, same orders. No I/O, clocks or threads. It keeps nothing that a new one
// could not learn from the agents' reports, or decide again.
class Ladder {
 public:
  // Task ids follow `seed`, which must differ from that of any earlier Ladder of the run.
  Ladder(const Scene& scene, std::uint64_t seed) : scene_(scene), last_task_(seed) {}

  // Takes in what has changed in the scene, and so must see every tick. A standby does only this.
  void observe();
  // Follows observe, in every tick or in none.
  void decide(Time now);

  // For each node that knows the run or has a task in it: all but the term and the tasks.
  [[nodiscard]] proto::OrdersT common_orders() const;
  // Those under way, until the next tick.
  [[nodiscard]] std::vector<const Campaign*> campaigns() const;
  [[nodiscard]] const std::shared_ptr<proto::RunT>& run() const { return run_; }
  [[nodiscard]] const std::shared_ptr<proto::StandingT>& standing() const { return standing_; }

 private:
  using Generation = codec::Generation;
  static constexpr Millis kRestAfterFailure{1000};
  // All that decides whether a repair can be planned.
  struct Grounds {
    std::uint64_t stock = 0;
    std::uint64_t roster = 0;
    bool has_peers = false;
    bool none_absent = false;
    bool spares = false;

    bool operator==(const Grounds&) const = default;
  };
  struct Stage {
    std::optional<Campaign> campaign;
    Generation wanted;
    std::optional<Time> started;         // its last campaign
    Time rest_until;                     // after a campaign that did not succeed
    Time retry_failed_at;                // for the save that failed
    std::optional<Time> troubled_since;  // campaigns have been losing nodes
    std::optional<Time> hopeless_since;  // nothing can meet the wish
    std::string trouble;

    std::optional<Campaign> repair;
    std::optional<Time> degraded_since;
    Time repair_rest_until;
    std::string repair_trouble;
    std::optional<Grounds> beyond_repair;
  };

  [[nodiscard]] proto::RungT& rung(Level level) const { return cluster::rung(*standing_, level); }
  Stage& stage(Level level) { return stages_[cluster::number_of(level)]; }
  [[nodiscard]] const Stage& stage(Level level) const { return stages_[cluster::number_of(level)]; }
  static cluster::Media media_of(Level level) {
    return level == Level::kDisk ? cluster::Media::kDisk : cluster::Media::kMemory;
  }
  [[nodiscard]] const Stock* find(Generation generation) const;
  void hear(const Account* account);
  void reach(Level level, Generation generation, Step step);
  void fail(Level level, const cluster::Save& save, const Error& error);

  void follow(Level level);
  void give_up(Level level, const Campaign& campaign, const Error& error);
  void start(Level level);
  [[nodiscard]] bool can_serve(Level level, const Stock& stock) const;
  Result<const Stock*> choose(Level level);
  [[nodiscard]] bool leaves_a_slot(Level level, Generation generation, bool urgent) const;
  void refuse_hopeless(Level level);
  [[nodiscard]] std::optional<Generation> protected_save() const;
  Campaign begun(Campaign campaign);

  // In ladder_repair.cc.
  [[nodiscard]] Generation to_mend(Level level) const;
  void repair(Level level);

  // In ladder_succession.cc.
  [[nodiscard]] bool is_new() const;
  [[nodiscard]] bool is_taking_over(Level level) const;
  [[nodiscard]] const Stock* in_doubt() const;
  [[nodiscard]] const Site* unheard(Level level) const;
  [[nodiscard]] bool is_complete_on_disk(const Stock& stock) const;
  void adopt_from_disks();

  const Scene& scene_;
  std::shared_ptr<proto::RunT> run_;
  std::shared_ptr<proto::StandingT> standing_ = cluster::blank_standing();
  std::array<Stage, cluster::kLevels.size()> stages_;
  std::uint64_t adopting_attempt_ = 0;  // it has stored a save of an earlier one
  std::uint64_t last_task_;
  std::optional<Time> began_;  // to decide

  // From the last tick.
  std::size_t slots_ = 0;
  std::optional<Level> hungry_;
  const Stock* doubted_ = nullptr;
  Time now_;
};

}  // namespace ckpt::engine
