// The coordinator's logic on a clock of its own, with nodes that only keep books.
#pragma once

#include <algorithm>

#include "council.h"
#include "support/support.h"

namespace ckpt::test {

using cluster::rung;
using coordinator::Term;
using proto::Duty;

inline proto::ReportT copy_of(const proto::ReportT& report) {
  return must(cluster::decode_as<proto::ReportT>(cluster::encode(report)));
}

// Rank i lies on node i.
class Books {
 public:
  struct Node {
    proto::ReportT report;
    proto::OrdersT orders;
    bool up = true;
    bool stalled = false;
    bool disk_stalled = false;
    std::optional<proto::ReportT> lagging;  // arrives in place of its report
    std::optional<Error> failure;

    [[nodiscard]] proto::RunReportT& run() const { return *report.runs[0]; }
  };

  Books(std::uint32_t ranks, std::uint32_t spares, const coordinator::Policy& policy)
      : ranks_(ranks), policy_(policy) {
    for (std::uint32_t i = 0; i < ranks + spares; ++i) boot(i);
    restart_coordinator();
  }

  // With nothing in its memory.
  void boot(std::uint32_t index) {
    Node& node = nodes[index] = {};
    const std::string name = "n" + std::to_string(index);
    node.report.node = std::make_shared<proto::NodeT>(
        proto::NodeT{.name = name, .domain = name, .incarnation = ++boots_});
    proto::RunReportT& run = *node.report.runs.emplace_back(std::make_shared<proto::RunReportT>());
    run.run = std::make_shared<proto::RunT>(proto::RunT{.id = std::string(32, 'a'),
                                                        .root = "/run",
                                                        .attempt = 1,
                                                        .timeout_ms = 600000,
                                                        .intervals_ms = {0, 0, 0, 0}});
    run.wanted.resize(4);
    run.heard = cluster::blank_standing();
    run.tenants = index < ranks_ ? 1 : 0;
    run.slots = index < ranks_ ? 4 : 0;
  }

  void add_disks() {
    for (auto& [index, node] : nodes) node.report.node->has_disk = true;
  }

  void restart_coordinator() {
    council.emplace(policy_, now);
    term = Term{1, ++epochs_};
    pass(Millis(1000));
  }

  void kill(std::uint32_t index) {
    nodes[index].up = false;
    council->hang_up(caller_of(nodes[index]), now);
  }

  void save(std::uint64_t sequence, Level ceiling, Level required = Level::kMemory) {
    for (std::uint32_t rank = 0; rank < ranks_; ++rank) {
      const cluster::Save made{.generation = {1, sequence},
                               .step = static_cast<Step>(sequence),
                               .world_size = ranks_,
                               .ceiling = ceiling,
                               .required = required};
      holding(nodes[rank], made).parts = {{rank, (rank + 1) * kMiB, 100, {sequence, rank}}};
    }
  }

  void pass(Millis time) {
    for (const Time end = now + time; now < end; now += Millis(50)) {
      for (auto& [index, node] : nodes) {
        if (!node.up) continue;
        follow(node, council->pulse());
        must(council->receive(caller_of(node), node.lagging.value_or(copy_of(node.report)), now));
      }
      for (const auto& send : council->tick(term, now).sends) {
        for (auto& [index, node] : nodes) {
          if (caller_of(node) == send.caller)
            node.orders = must(cluster::decode_as<proto::OrdersT>(send.bytes));
        }
      }
      for (auto& [index, node] : nodes) obey(node);
    }
  }

  proto::OverviewT overview() {
    must(council->receive("status", proto::QueryT(), now));
    return must(cluster::decode_as<proto::OverviewT>(council->tick(term, now).sends.back().bytes));
  }
  proto::RungT standing(Level level) { return rung(*overview().runs.at(0)->standing, level); }
  // Of the newest step that can be had.
  int survives() {
    const auto steps = overview().runs.at(0)->steps;
    return steps.empty() ? -2 : steps.back()->survives;
  }

  std::map<std::uint32_t, Node> nodes;
  std::optional<coordinator::Council> council;
  std::optional<Term> term;
  Time now = Time() + std::chrono::hours(1);
  std::vector<std::pair<Duty, Step>> done;

 private:
  static std::string caller_of(const Node& node) {
    return std::to_string(node.report.node->incarnation);
  }

  static proto::HoldingT& holding(Node& node, const cluster::Save& save, bool on_disk = false) {
    for (const auto& held : node.run().holdings) {
      if (held->save.generation == save.generation && held->on_disk == on_disk) return *held;
    }
    proto::HoldingT& made = *node.run().holdings.emplace_back(std::make_shared<proto::HoldingT>());
    made.save = save;
    made.committed = true;
    made.on_disk = on_disk;
    return made;
  }

  static void follow(Node& node, const proto::PulseT& pulse) {
    if (pulse.epoch <= node.report.node->epoch) return;
    node.report.node->realm = pulse.realm;
    node.report.node->epoch = pulse.epoch;
  }

  void obey(Node& node) {
    if (!node.up || !node.orders.standing) return;
    node.run().heard = node.orders.standing;
    for (const auto& task : node.orders.tasks) {
      if (node.stalled || (node.disk_stalled && task->duty == Duty::Persist) ||
          std::ranges::count(node.run().outcomes, task->id, &proto::OutcomeT::task) > 0)
        continue;
      const Error error = node.failure.value_or(Error{Code::kOk, ""});
      auto& outcome = *node.run().outcomes.emplace_back(std::make_shared<proto::OutcomeT>());
      outcome.task = task->id;
      outcome.code = static_cast<std::uint8_t>(error.code);
      outcome.error = error.message;
      if (node.failure) continue;
      done.emplace_back(task->duty, task->save.step);
      if (task->duty != Duty::Build && task->duty != Duty::Persist) continue;
      proto::HoldingT& held = holding(node, task->save, task->duty == Duty::Persist);
      held.parts = task->parts;
      held.group = task->group;
      held.member = task->member;
    }
  }

  std::uint32_t ranks_;
  coordinator::Policy policy_;
  std::uint64_t boots_ = 0;
  std::uint64_t epochs_ = 0;
};

inline constexpr Millis kAWhile{600};

inline std::vector<Step> steps_done(const Books& books, Duty duty) {
  std::vector<Step> steps;
  for (const auto& [each, step] : books.done) {
    if (each == duty) steps.push_back(step);
  }
  return steps;
}

}  // namespace ckpt::test
