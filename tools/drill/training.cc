#include "training.h"

namespace ckpt::drill {

Status Training::launch(const Nodes& nodes) {
  nodes_ = nodes;
  processes_.clear();
  return spawn_all();
}

std::vector<Process*> Training::processes_on(const Nodes& nodes) const {
  std::vector<Process*> found;
  for (std::size_t rank = 0; rank < processes_.size(); ++rank) {
    if (std::ranges::count(nodes, nodes_[rank]) > 0) found.push_back(processes_[rank]);
  }
  return found;
}

Step Training::acknowledged(Level level) const { return acknowledged_[cluster::number_of(level)]; }

void Training::acknowledge(const std::string& node, Level level, Step step) {
  Step& known = acknowledged_[cluster::number_of(level)];
  known = std::max(known, step);
  trained_ = std::max(trained_, step);
  stage_.note_commit(node, fmt::format("reaches '{}'", cluster::name_of(level)), step);
}

void Training::expect_failure() {
  for (Process* process : processes_) process->may_end = true;
}

Status Training::stop() { return stage_.clear_away(processes_); }

Status Training::check_nothing_lost(const Promise& promise, const Acknowledged& before,
                                    const Resumption& resumed) {
  // A command can keep so many levels busy that a save overwrites the one before it.
  const bool overwritten = promise.may_die_in_mid_copy && resumed.command_heard_of_loss;
  const Level level =
      overwritten ? std::ranges::max({Level::kPeers, Level::kDisk, Level::kStore}, {},
                                     [&](Level each) { return before[cluster::number_of(each)]; })
                  : promise.kept_by;
  const Step owed = promise.step.value_or(before[cluster::number_of(level)]);
  if (resumed.step < owed) {
    return fail(Code::kMismatch,
                "step {} was acknowledged at the level '{}', but step {} came back", owed,
                cluster::name_of(level), resumed.step);
  }
  if (overwritten)
    stage_.note(nodes_[0], Kind::kNote, "it was warned that a step in memory alone is lost");
  return {};
}

Result<Resumption> Training::await_recovery(const Promise& promise) {
  const Acknowledged before = acknowledged_;
  const Step trained = trained_;
  CKPT_LET(Resumption resumed, await_restore());
  const std::string level = stage_.outcome().level = cluster::name_of(resumed.level);
  for (const std::string& node : nodes_)
    stage_.note(node, Kind::kRestore, fmt::format("step {} from '{}'", resumed.step, level));
  stage_.recovered(std::max<Step>(trained - resumed.step, 0));
  CKPT_TRY(check_nothing_lost(promise, before, resumed));
  // A user's command sends its saves where it likes, so any level may have the newest.
  if (!width() && resumed.level != promise.read_from) {
    return fail(Code::kMismatch, "step {} came from the level '{}', and not from '{}'",
                resumed.step, level, cluster::name_of(promise.read_from));
  }
  trained_ = resumed.step;
  for (Step& step : acknowledged_) step = std::min(step, resumed.step);
  return resumed;
}

Result<Resumption> Training::recover(const Nodes& nodes, const Promise& promise) {
  CKPT_TRY(stop());
  CKPT_TRY(launch(Nodes(nodes)));
  return await_recovery(promise);
}

}  // namespace ckpt::drill
