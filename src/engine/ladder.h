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
  explicit Ladder(std::uint64_t seed) : last_task_(seed) {}

  // Takes in the reports. A standby does only this.
  void observe(const Scene& scene);
  // Follows observe, with the same scene.
  void decide(const Scene& scene, Time now);

  // For each node that knows the run or has a task in it.
  [[nodiscard]] std::map<std::string, proto::OrdersT> orders(const Scene& scene) const;
  [[nodiscard]] const std::shared_ptr<proto::RunT>& run() const { return run_; }
  [[nodiscard]] const std::shared_ptr<proto::StandingT>& standing() const { return standing_; }
  [[nodiscard]] const cluster::Survey& survey() const { return survey_; }
  [[nodiscard]] std::uint32_t tenants() const { return tenants_; }

 private:
  using Generation = codec::Generation;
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
  };

  [[nodiscard]] proto::RungT& rung(Level level) const { return cluster::rung(*standing_, level); }
  Stage& stage(Level level) { return stages_[cluster::number_of(level)]; }
  [[nodiscard]] const Stage& stage(Level level) const { return stages_[cluster::number_of(level)]; }
  [[nodiscard]] const cluster::Atlas* find(Generation generation) const;
  void reach(Level level, Generation generation, Step step);
  void fail(Level level, const cluster::Save& save, const Error& error);

  void follow(const Scene& scene, Level level);
  void give_up(const Scene& scene, Level level, const Campaign& campaign, const Error& error);
  void start(const Scene& scene, Level level);
  [[nodiscard]] bool can_serve(Level level, const cluster::Atlas& atlas) const;
  Result<const cluster::Atlas*> choose(Level level);
  [[nodiscard]] bool leaves_a_slot(Level level, Generation generation, bool urgent) const;
  void refuse_hopeless(const Scene& scene, Level level);
  void repair(const Scene& scene, Level level);
  [[nodiscard]] std::optional<Generation> protected_save() const;
  Campaign numbered(Campaign campaign);

  std::shared_ptr<proto::RunT> run_;
  std::shared_ptr<proto::StandingT> standing_ = cluster::blank_standing();
  std::array<Stage, cluster::kLevels.size()> stages_;
  std::uint64_t adopting_attempt_ = 0;  // it has stored a save of an earlier one
  std::uint64_t last_task_;

  // From the last scene.
  cluster::Survey survey_;
  std::set<Generation> reading_;
  std::uint32_t tenants_ = 0;
  std::size_t slots_ = 0;
  std::optional<Level> hungry_;
  Time now_;
};

}  // namespace ckpt::engine
