// The job that a drill strikes: the built-in trainer's ranks, or copies of the user's command.
#pragma once

#include "site.h"

namespace ckpt::drill {

struct Resumption {
  Step step = 0;
  Level level = Level::kMemory;
  std::string warnings;
  bool command_heard_of_loss = false;
};

// What a recovery owes.
struct Promise {
  Level kept_by;  // no step that was acknowledged at this level may be lost
  Level read_from = kept_by;
  std::optional<Step> step;  // in place of the last such step
  bool may_die_in_mid_copy = false;
};

class Training {
 public:
  Training(Stage& stage, Site& site) : stage_(stage), site_(site) {}
  Training(const Training&) = delete;
  Training& operator=(const Training&) = delete;
  virtual ~Training() = default;

  // How many nodes it must have, if it cannot take any number.
  [[nodiscard]] virtual std::optional<int> width() const = 0;
  // Starts the processes, which restore if they can.
  Status launch(const Nodes& nodes);
  // Returns once a step is acknowledged at that level.
  virtual Status secure(Level level) = 0;
  // Returns while it trains, once the step that the seed picks is acknowledged at `follow`. Saves
  // need go no further than `level`.
  virtual Status run_to_fault(Level level, Level follow) = 0;
  // Returns once a step that has not yet been trained is acknowledged at that level.
  virtual Status await_progress(Level level) = 0;
  // Shows that it trains and saves again, and compares the end in the store with the reference.
  virtual Status finish() = 0;

  // Kills what is left of the job, as its launcher would.
  Status stop();
  // From now on its processes may end, as they do when they lose one another.
  void expect_failure();
  // After stop and launch: waits for the restore, and holds it to the promise.
  Result<Resumption> await_recovery(const Promise& promise);
  // All three.
  Result<Resumption> recover(const Nodes& nodes, const Promise& promise);

  [[nodiscard]] const Nodes& nodes() const { return nodes_; }
  [[nodiscard]] std::vector<Process*> processes_on(const Nodes& nodes) const;
  [[nodiscard]] Step acknowledged(Level level) const;

 protected:
  virtual Status spawn_all() = 0;
  virtual Result<Resumption> await_restore() = 0;
  void acknowledge(const std::string& node, Level level, Step step);

  Stage& stage_;
  Site& site_;
  Nodes nodes_;
  std::vector<Process*> processes_;  // by rank
  Step trained_ = 0;

 private:
  using Acknowledged = std::array<Step, cluster::kLevels.size()>;

  Status check_nothing_lost(const Promise& promise, const Acknowledged& before,
                            const Resumption& resumed);

  Acknowledged acknowledged_{};
};

}  // namespace ckpt::drill
