// How far a rank's saves have got through the levels, by its agent's word, and which failures its
// caller has been told of. Pure.
#pragma once

#include <map>
#include <optional>

#include "base/thread.h"
#include "cluster/messages.h"

namespace ckpt::sidecar {

class Ascent {
 public:
  Ascent(std::uint64_t attempt, Millis timeout) : attempt_(attempt), timeout_(timeout) {}

  void hear(const proto::ProgressT& progress, Time now);
  void lose_agent(Time now);

  // Whether that is news to the agent.
  bool want(Level level, std::uint64_t sequence, Time now);
  [[nodiscard]] std::uint64_t wanted(Level level) const { return at(level).wanted; }
  // The step that committed there in that save's place, or why none will. Nothing while it is open.
  // A failure that this returns counts as reported. Without an agent or a coordinator, it waits no
  // longer than `patience`.
  std::optional<Result<Step>> outcome(Level level, std::uint64_t sequence, Step step,
                                      Millis patience, Time now);
  [[nodiscard]] bool was_reported(Level level, std::uint64_t sequence) const {
    return at(level).reported >= sequence;
  }
  // The failures that nobody has been told of, in one error. Those of later saves are kept.
  std::optional<Error> report_until(std::uint64_t sequence);

  // Fails if the cluster has no such level.
  [[nodiscard]] Status check(Level level) const;
  // Of this attempt.
  [[nodiscard]] std::optional<Step> reached(Level level) const;
  [[nodiscard]] std::uint64_t reached_sequence(Level level) const {
    return at(level).rung.reached.sequence;
  }
  [[nodiscard]] Time last_progress() const { return moved_; }
  [[nodiscard]] std::string waiting_text(Level level) const;
  // "; step 10 is safe in the store", for the end of a message.
  [[nodiscard]] std::string safety_text() const;

 private:
  struct State {
    proto::RungT rung;
    std::uint64_t wanted = 0;
    std::optional<Time> asked;
    std::uint64_t reported = 0;
    std::optional<Error> unreported;
    std::uint64_t unreported_sequence = 0;
  };
  State& at(Level level) { return levels_[cluster::number_of(level)]; }
  [[nodiscard]] const State& at(Level level) const { return levels_[cluster::number_of(level)]; }
  static Error worded(Level level, Step step, const Error& cause);

  std::uint64_t attempt_;
  Millis timeout_;
  std::array<State, cluster::kLevels.size()> levels_;
  std::uint64_t work_ = 0;
  Time moved_;
  bool has_agent_ = false;
  std::optional<Time> alone_since_;  // with no agent, or no coordinator
};

}  // namespace ckpt::sidecar
