#include "agent.h"

#include <algorithm>

#include "base/log.h"

namespace ckpt::agent {
namespace {

constexpr Millis kTick{50};
constexpr Millis kEmptyRunKeptFor{5000};
// Longer than a change of leader takes.
constexpr Millis kDrainWithoutLeader{5000};
// For the news of a commit to come from another node, through the coordinator.
constexpr Millis kDoubtLasts{2000};

// A save that a drain has to take further.
struct Debt {
  const Run* run = nullptr;
  cluster::Save save;
};

}  // namespace

Agent::Agent(Host& host, Settings settings, std::unique_ptr<net::Lines> lines,
             std::shared_ptr<store::Store> disk)
    : host_(host),
      commons_(host, std::move(settings)),
      disk_(disk ? std::make_unique<Disk>(host, std::move(disk)) : nullptr),
      uplink_(host, std::move(lines), commons_.settings.coordinators),
      reception_(commons_, steward_, uplink_,
                 [this](const auto& described) -> Run& { return find_run(described); }) {}

Status Agent::load() {
  if (!disk_) return {};
  CKPT_LET(std::vector<Disk::Found> all, disk_->load());
  for (Disk::Found& found : all) find_run(found.run).add_on_disk(std::move(found.holding));
  return {};
}

Status Agent::run() {
  while (!host_.is_told_to_stop()) turn();
  return drain();
}

Run& Agent::find_run(const std::shared_ptr<proto::RunT>& described) {
  Run& run = runs_.try_emplace(described->id, commons_, disk_.get(), described).first->second;
  if (described->attempt > run.info->attempt) run.info = described;
  return run;
}

void Agent::obey(proto::OrdersT orders) {
  Run& run = find_run(orders.run);
  // Two claims of one attempt would mix their saves, so only the coordinator's stands.
  if (orders.run->attempt == run.info->attempt && orders.run->token != run.info->token)
    run.info = orders.run;
  foreman_.assign(run, cluster::term_of(orders), std::exchange(orders.tasks, {}));
  // A new leader may not yet have heard all that the old one told this node.
  for (const Level level : cluster::kLevels) {
    proto::RungT& rung = cluster::rung(*orders.standing, level);
    if (rung.reached >= run.rung(level).reached) continue;
    rung.reached = run.rung(level).reached;
    rung.step = run.rung(level).step;
    if (level == Level::kPeers) orders.hold.push_back(rung.reached);
  }
  run.orders = std::move(orders);
}

// Waits for something to happen, and then looks at everything.
void Agent::turn() {
  std::vector<pollfd> watches = host_.watches();
  reception_.add_watches(watches);
  const Millis timeout =
      std::clamp(std::chrono::ceil<Millis>(next_turn_ - host_.now()), Millis(0), kTick);
  for (cluster::Message& message : uplink_.poll(watches, timeout)) {
    if (auto* orders = std::get_if<proto::OrdersT>(&message)) obey(std::move(*orders));
    if (auto* census = std::get_if<proto::CensusT>(&message))
      reception_.pass_on(std::move(*census));
  }
  const Time now = host_.now();
  reception_.listen(now);

  // Pins come first, so that neither tasks nor trainers are given what must stay.
  next_turn_ = now + kTick;
  const auto tend_runs = [&] {
    for (auto& [id, run] : runs_)
      next_turn_ = std::min(next_turn_, run.tend(uplink_.has_leader(), now));
  };
  tend_runs();
  for (auto& [id, run] : runs_) foreman_.tend(run, now);
  steward_.tend(uplink_.peers_lacking().empty(), now);
  tend_runs();
  std::erase_if(runs_, [&](const auto& entry) {
    const Run& run = entry.second;
    return !draining_ && now > run.active_at + kEmptyRunKeptFor && run.in_memory.empty() &&
           run.on_disk.empty() && run.slots.empty() && run.errands.empty();
  });
  uplink_.report(report(now), now);
  reception_.inform(now);
  if (on_turn_) on_turn_();
}

proto::ReportT Agent::report(Time now) {
  const Settings& settings = commons_.settings;
  proto::ReportT report;
  report.node = std::make_shared<proto::NodeT>(proto::NodeT{.name = settings.node,
                                                            .domain = settings.domain,
                                                            .address = settings.advertise,
                                                            .incarnation = incarnation_,
                                                            .memory_bytes = settings.memory_bytes,
                                                            .memory_used = commons_.memory.used(),
                                                            .has_disk = disk_ != nullptr,
                                                            .disk_bytes = settings.disk_bytes,
                                                            .disk_used = steward_.disk_used(),
                                                            .draining = draining_});
  for (auto& [id, run] : runs_) report.runs.push_back(run.report(now));
  return report;
}

// Each run's newest save that is meant to leave this node's memory goes as far as it is meant to.
Status Agent::drain() {
  draining_ = true;
  reception_.listen(host_.now());
  const Time deadline = host_.now() + commons_.settings.drain_timeout;
  const auto is_in_doubt = [](const auto& entry) { return entry.second.is_in_doubt(); };
  for (const Time end = host_.now() + std::min(kDoubtLasts, commons_.settings.drain_timeout / 2);
       std::ranges::any_of(runs_, is_in_doubt) && host_.now() < end;) {
    if (host_.is_told_to_stop()) return fail(Code::kTimeout, "the drain was cut short");
    turn();
  }
  std::vector<Debt> debts;
  for (auto& [id, run] : runs_) {
    const std::optional<cluster::Save> save = run.to_drain();
    if (!save) continue;
    run.want(save->ceiling, save->generation);
    debts.push_back({&run, *save});
  }
  const auto is_done = [](const Debt& debt) {
    return debt.run->rung(debt.save.ceiling).reached >= debt.save.generation;
  };
  const auto is_over = [&](const Debt& debt) {
    const proto::RungT& rung = debt.run->rung(debt.save.ceiling);
    return is_done(debt) || rung.failed >= debt.save.generation || !rung.lacking.empty();
  };
  for (Time led = host_.now(); !std::ranges::all_of(debts, is_over) && !host_.is_told_to_stop();) {
    if (uplink_.has_leader()) led = host_.now();
    if (host_.now() > std::min(deadline, led + kDrainWithoutLeader)) break;
    turn();
  }
  std::vector<std::string> unsafe;
  for (const Debt& debt : debts) {
    const Level level = debt.save.ceiling;
    const proto::RungT& rung = debt.run->rung(level);
    const std::string root = printable(debt.run->info->root);
    if (is_done(debt)) {
      log_info(fmt::format("{}: step {} is safe at the level '{}'", root, rung.step,
                           cluster::name_of(level)));
      continue;
    }
    const std::string why = rung.failed >= debt.save.generation ? rung.error
                            : !uplink_.has_leader()             ? "no coordinator leads"
                                                                : rung.lacking + rung.waiting;
    unsafe.push_back(fmt::format("{}: step {} has not reached the level '{}': {}", root,
                                 debt.save.step, cluster::name_of(level), why));
  }
  return unsafe.empty() ? Status()
                        : fail(Code::kTimeout, "the drain is incomplete:{}", list_text(unsafe));
}

}  // namespace ckpt::agent
