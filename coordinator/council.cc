#include "council.h"

#include "overview.h"

namespace ckpt::coordinator {
namespace {

// Agents are back within this, and until then their absence means nothing.
constexpr Millis kWarmUp{750};
constexpr std::chrono::hours kRunsRememberedFor{1};

std::string peers_lacking(const Policy& policy, std::size_t nodes) {
  if (policy.parity == 0) return "the coordinator has --parity 0";
  if (std::cmp_greater(nodes, policy.parity)) return "";
  return fmt::format("parity {} needs at least {} nodes, and the cluster has {}", policy.parity,
                     policy.parity + 1, nodes);
}

}  // namespace

Council::Council(const Policy& policy, Time now)
    : policy_(policy), warm_at_(now + kWarmUp), membership_(policy.node_timeout) {}

void Council::send(const Caller& caller, const cluster::Message& message) {
  out_.sends.push_back({caller, cluster::encode(message)});
}

Status Council::receive(const Caller& caller, cluster::Message message, Time now) {
  if (auto* report = std::get_if<proto::ReportT>(&message)) {
    const std::string name = report->node->name;
    CKPT_LET(const bool joined, membership_.report(caller, std::move(*report), now));
    if (!joined) return {};
    out_.news.push_back(fmt::format("the node {} has joined", in_quotes(name)));
    for (auto& [id, run] : runs_) run.last_orders.erase(name);
  } else if (std::holds_alternative<proto::BeatT>(message)) {
    if (!membership_.hear(caller, now)) send(caller, proto::ResendT());
  } else if (auto* question = std::get_if<proto::LocateT>(&message)) {
    locating_.emplace_back(caller, std::move(*question));
  } else if (std::holds_alternative<proto::QueryT>(message)) {
    querying_.push_back(caller);
  } else {
    return fail(Code::kInvalid, "a message is not one for a coordinator");
  }
  return {};
}

void Council::note_lost(const std::vector<std::string>& nodes) {
  for (const std::string& name : nodes)
    out_.news.push_back(fmt::format("the node {} is lost", in_quotes(name)));
}

void Council::hang_up(const Caller& caller, Time now) {
  note_lost(membership_.hang_up(caller, now));
}

void Council::set_scenes(Time now) {
  engine::Scene common{
      .parity = policy_.parity, .group_size = policy_.group_size, .peers_lacking = peers_lacking_};
  for (const auto& [name, member] : membership_.members()) {
    if (!member.is_alive()) continue;
    common.sites[name] = {member.report.node.get()};
    for (const auto& report : member.report.runs) {
      if (runs_.contains(report->run->id)) continue;
      const Term term = term_.value_or(Term());
      const Hash seed = hash_of(fmt::format("{} {} {}", term.realm, term.epoch, ++runs_made_));
      runs_.emplace(report->run->id, Run{engine::Ladder(seed.low)});
    }
  }
  for (auto& [id, run] : runs_) run.scene = common;
  for (const auto& [name, member] : membership_.members()) {
    for (const auto& report : member.report.runs) {
      const auto run = runs_.find(report->run->id);
      if (run == runs_.end()) continue;
      if (member.is_alive()) {
        run->second.scene.sites[name].report = report.get();
        run->second.reported = now;
      } else {
        run->second.scene.absent.push_back(name);
      }
    }
  }
  std::erase_if(runs_, [&](const auto& e) { return now > e.second.reported + kRunsRememberedFor; });
}

void Council::give_orders(Run& run) {
  std::map<std::string, Hash> given;
  for (auto& [node, orders] : run.ladder.orders(run.scene)) {
    orders.realm = term_->realm;
    orders.epoch = term_->epoch;
    std::string bytes = cluster::encode(std::move(orders));
    given[node] = hash_of(bytes);
    if (given[node] != run.last_orders[node])
      out_.sends.push_back({membership_.members().at(node).caller, std::move(bytes)});
  }
  run.last_orders = std::move(given);
}

Effects Council::tick(std::optional<Term> term, Time now) {
  if (now < warm_at_) term.reset();
  if (term != term_) {
    out_.news.push_back(term ? fmt::format("leading, in epoch {}", term->epoch) : "standing by");
    term_ = term;
    runs_.clear();  // another leader may have decided otherwise meanwhile
  }
  note_lost(membership_.expire(now));
  peers_lacking_ = peers_lacking(policy_, membership_.expected(now));
  set_scenes(now);
  for (auto& [id, run] : runs_) {
    run.ladder.observe(run.scene);
    if (!term_) continue;
    run.ladder.decide(run.scene, now);
    give_orders(run);
  }
  for (const auto& [caller, question] : std::exchange(locating_, {})) answer(caller, question);
  // Those who ask too early ask again.
  for (const Caller& caller : std::exchange(querying_, {})) {
    if (now >= warm_at_) answer(caller);
  }
  return std::exchange(out_, {});
}

void Council::answer(const Caller& caller, const proto::LocateT& question) {
  if (!term_) return;
  proto::CensusT census;
  census.token = question.token;
  census.complete = true;
  if (const auto run = runs_.find(question.run); run != runs_.end()) {
    const proto::RungT& newest = cluster::rung(*run->second.ladder.standing(), Level::kMemory);
    census.inventories = run->second.scene.inventories();
    census.absent = run->second.scene.absent;
    census.newest = newest.reached;
    census.newest_step = newest.step;
  }
  send(caller, std::move(census));
}

void Council::answer(const Caller& caller) {
  proto::OverviewT overview;
  overview.leading = term_.has_value();
  overview.epoch = term_.value_or(Term()).epoch;
  overview.parity = policy_.parity;
  overview.group_size = policy_.group_size;
  overview.peers_lacking = peers_lacking_;
  for (const auto& [name, member] : membership_.members()) {
    proto::NodeStatusT& node = *overview.nodes.emplace_back(std::make_shared<proto::NodeStatusT>());
    node.node = member.report.node;
    node.alive = member.is_alive();
  }
  for (const auto& [id, run] : runs_) overview.runs.push_back(status_of(run.ladder, run.scene));
  send(caller, std::move(overview));
}

proto::PulseT Council::pulse() const {
  const Term term = term_.value_or(Term());
  return {.realm = term.realm,
          .epoch = term.epoch,
          .leading = term_.has_value(),
          .peers_lacking = peers_lacking_};
}

}  // namespace ckpt::coordinator
