// Drills that end processes, and leave their nodes alone.
#include "trial.h"

namespace ckpt::drill {
namespace {

Status kill_leader(Trial& trial) {
  CKPT_TRY(trial.site.await_roll());
  const Site::Coordinator& leader = trial.site.leader();
  trial.stage.note(leader.name, Kind::kFault, "SIGKILL");
  CKPT_TRY(trial.stage.kill({leader.process}));
  trial.stage.note(leader.name, Kind::kDown, "dead");
  trial.stage.prove(
      fmt::format("SIGKILL ended the {} in epoch {}", leader.name, trial.site.epoch()));
  // A user's command can be seen only through a coordinator.
  return trial.training.width() ? Status() : trial.training.await_progress(Level::kMemory);
}

// The parity that the new leader has had made is put to the test.
Status check_successor(Trial& trial) {
  auto& [stage, site, training, ranks] = trial;
  const std::uint64_t before = site.epoch();
  CKPT_TRY(site.await_status("a leader with a higher epoch",
                             [&](const auto& overview) { return overview.epoch > before; }));
  const std::string news = fmt::format("leads in epoch {}", site.epoch());
  stage.note(site.leader().name, Kind::kNote, news);
  stage.prove(fmt::format("the {} {}", site.leader().name, news));
  CKPT_TRY(site.await_roll());
  CKPT_TRY(training.await_progress(Level::kPeers));
  stage.recovered(0);
  const Nodes victims = trial.pick_victims(1);
  CKPT_TRY(trial.lose(victims));
  CKPT_TRY(site.start_agents(victims));
  CKPT_TRY(training.recover(training.nodes(), {Level::kPeers}));
  return training.finish();
}

Status terminate(Stage& stage, const std::vector<Process*>& processes) {
  for (Process* process : processes) {
    if (!process->running()) return with_context("the fault came too late", process->obituary());
  }
  for (Process* process : processes) {
    process->may_end = true;
    process->child.signal_family(SIGTERM);
  }
  for (Process* process : processes)
    CKPT_TRY(stage.await(process->title + " to drain", [&] { return !process->running(); }));
  return {};
}

}  // namespace

Status trainer_kill(Trial& trial) {
  auto& [stage, site, training, ranks] = trial;
  CKPT_TRY(trial.set_up({}));
  CKPT_TRY(training.run_to_fault(Level::kPeers, Level::kMemory));
  const Nodes victim = trial.pick_victims(1);
  stage.note(victim[0], Kind::kFault, "SIGKILL to its trainer");
  training.expect_failure();
  CKPT_TRY(stage.kill(training.processes_on(victim)));
  stage.prove("SIGKILL ended " + training.processes_on(victim)[0]->title);
  CKPT_TRY(
      training.recover(training.nodes(), {.kept_by = Level::kMemory, .may_die_in_mid_copy = true}));
  return training.finish();
}

Status agent_kill(Trial& trial) {
  auto& [stage, site, training, ranks] = trial;
  CKPT_TRY(trial.set_up({}));
  CKPT_TRY(training.run_to_fault(Level::kPeers, Level::kPeers));
  const Nodes victim = trial.pick_victims(1);
  stage.note(victim[0], Kind::kFault, "SIGKILL to its agent");
  CKPT_TRY(site.kill_agents(victim));
  stage.prove(fmt::format(
      "SIGKILL ended the agent of {}, which the coordinator then counted as lost", victim[0]));
  CKPT_TRY(site.start_agents(victim));
  CKPT_TRY(training.await_progress(Level::kPeers));
  stage.recovered(0);
  // What the new agent holds is put to the test.
  CKPT_TRY(
      training.recover(training.nodes(), {.kept_by = Level::kMemory, .may_die_in_mid_copy = true}));
  return training.finish();
}

Status coordinator_kill(Trial& trial) {
  CKPT_TRY(trial.set_up({}));
  CKPT_TRY(trial.training.run_to_fault(Level::kPeers, Level::kPeers));
  CKPT_TRY(kill_leader(trial));
  CKPT_TRY(trial.site.start_coordinator(trial.site.leader()));
  return check_successor(trial);
}

Status etcd_failover(Trial& trial) {
  CKPT_TRY(trial.set_up({.etcd = true}));
  CKPT_TRY(trial.training.run_to_fault(Level::kPeers, Level::kPeers));
  CKPT_TRY(kill_leader(trial));
  return check_successor(trial);
}

// The notice comes to the trainers first, as under `ckpt run`. Then every node is another.
Status preemption(Trial& trial) {
  auto& [stage, site, training, ranks] = trial;
  CKPT_TRY(trial.set_up({}));
  CKPT_TRY(training.run_to_fault(Level::kStore, Level::kMemory));
  std::vector<Process*> agents;
  for (const std::string& node : site.names()) {
    stage.note(node, Kind::kFault, "SIGTERM");
    agents.push_back(site.node(node).agent);
    site.node(node).is_reachable = false;
  }
  CKPT_TRY(terminate(stage, training.processes_on(training.nodes())));
  CKPT_TRY(training.stop());
  CKPT_TRY(terminate(stage, agents));
  for (const std::string& node : site.names()) {
    Process& agent = *site.node(node).agent;
    if (agent.child.exit_code() != 0) return agent.obituary();
    stage.note(node, Kind::kDown, "drained");
  }
  stage.prove(fmt::format("SIGTERM ended the trainers, and {} agents drained", agents.size()));
  CKPT_TRY(site.await_roll());
  CKPT_TRY(site.start_agents(site.names()));
  CKPT_TRY(training.recover(training.nodes(), {Level::kMemory, Level::kStore}));
  return training.finish();
}

}  // namespace ckpt::drill
