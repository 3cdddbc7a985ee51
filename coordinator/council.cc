#include "council.h"

#include "base/text.h"
#include "overview.h"

namespace ckpt::coordinator {
namespace {

// Agents are back within this, and until then their absence means nothing.
constexpr Millis kWarmUp{750};
// Time alone can make something due.
constexpr Millis kLongestRest{100};
constexpr std::chrono::hours kRunsRememberedFor{1};

Error unsound_report() { return {Code::kInvalid, "a message is malformed: it is out of range"}; }

std::string peers_lacking(const Policy& policy, std::size_t nodes) {
  if (policy.parity == 0) return "the coordinator has --parity 0";
  if (std::cmp_greater(nodes, policy.parity)) return "";
  return fmt::format("parity {} needs at least {} nodes, and the cluster has {}", policy.parity,
                     policy.parity + 1, nodes);
}

void count_repairs(const std::vector<const engine::Campaign*>& campaigns, Annals& annals) {
  for (const engine::Campaign* campaign : campaigns) {
    if (!campaign->repair) continue;
    const std::size_t medium = campaign->duty == proto::Duty::Persist ? 1 : 0;
    if (std::exchange(annals.last_repair[medium], campaign->first_task()) != campaign->first_task())
      ++annals.repairs[medium];
  }
}

}  // namespace

Council::Council(const Policy& policy, Time now)
    : policy_(policy),
      warm_at_(now + kWarmUp),
      membership_(std::make_unique<Membership>(policy.node_timeout)) {}

void Council::send(const Caller& caller, const cluster::Message& message) {
  out_.sends.push_back({caller, cluster::encode(message)});
}

Status Council::receive_encoded(const Caller& caller, std::string_view bytes, Time now) {
  CKPT_LET(const proto::Envelope* envelope, cluster::peek(bytes));
  if (const proto::Report* report = envelope->body_as_Report()) return take(caller, *report, now);
  if (envelope->body_type() == proto::Body::Beat) {
    hear(caller, now);
    return {};
  }
  CKPT_LET(cluster::Message message, cluster::decode(bytes));
  return receive(caller, std::move(message), now);
}

Status Council::receive(const Caller& caller, cluster::Message message, Time now) {
  if (std::holds_alternative<proto::ReportT>(message) ||
      std::holds_alternative<proto::BeatT>(message)) {
    return receive_encoded(caller, cluster::encode(message), now);
  }
  if (auto* question = std::get_if<proto::LocateT>(&message)) {
    // An agent asks again until it has its answer, which may be long.
    const auto is_repeat = [&](const auto& earlier) {
      return earlier.first == caller && earlier.second.token == question->token;
    };
    if (std::ranges::none_of(locating_, is_repeat))
      locating_.emplace_back(caller, std::move(*question));
  } else if (std::holds_alternative<proto::QueryT>(message)) {
    querying_.push_back(caller);
  } else {
    return fail(Code::kInvalid, "a message is not one for a coordinator");
  }
  has_news_ = true;
  return {};
}

void Council::hear(const Caller& caller, Time now) {
  if (membership_->hear(caller, now)) return;
  send(caller, proto::ResendT());
  has_news_ = true;
}

// A report that is refused changes nothing.
Status Council::take(const Caller& caller, const proto::Report& report, Time now) {
  const engine::Site* known = membership_->find(caller, *report.node());
  const auto id_of = [](const engine::Account& account) {
    return std::string_view(account.run->id);
  };
  accounts_.clear();
  std::size_t continued = 0;
  for (const proto::RunReport* each : *report.runs()) {
    const auto run = runs_.find(each->run()->id()->string_view());
    const engine::Account* last =
        known != nullptr && run != runs_.end() ? run->second.scene.account(known->id) : nullptr;
    std::optional<engine::Account> account = intake_.read(*each, last);
    if (!account) return unsound_report();
    accounts_.push_back(*std::move(account));
    continued += last != nullptr ? 1 : 0;
  }
  std::ranges::sort(accounts_, {}, id_of);
  if (std::ranges::adjacent_find(accounts_, {}, id_of) != accounts_.end()) return unsound_report();
  const bool turned = known != nullptr && cluster::term_of(known->node) !=
                                              Term{report.node()->realm(), report.node()->epoch()};
  CKPT_LET(const Membership::Arrival arrival,
           membership_->report(caller, *report.node(), known, now));
  if (arrival.site == nullptr) return {};

  const engine::Site& site = *arrival.site;
  if (site.id >= runs_known_.size()) runs_known_.resize(site.id + 1);
  if (arrival.joined)
    out_.news.push_back(fmt::format("the node {} has joined", in_quotes(site.node.name)));
  if (std::exchange(runs_known_[site.id], accounts_.size()) != continued || arrival.joined) {
    for (auto& [id, run] : runs_) {
      if (!std::ranges::binary_search(accounts_, std::string_view(id), {}, id_of))
        run.scene.forget(site);
    }
  }
  if (arrival.joined || turned) {
    for (auto& [id, run] : runs_) {
      if (run.office) run.office->dispatcher.repeat_to(site.id);
    }
  }
  for (engine::Account& account : accounts_) {
    Run& run = runs_.try_emplace(account.run->id, membership_->roster(), policy_).first->second;
    run.scene.update(site, std::move(account));
  }
  has_news_ = true;
  return {};
}

void Council::note_lost(const engine::Site& site) {
  out_.news.push_back(fmt::format("the node {} is lost", in_quotes(site.node.name)));
  for (auto& [id, run] : runs_) run.scene.lose(site);
  ++nodes_lost_;
  has_news_ = true;
}

void Council::hang_up(const Caller& caller, Time now) {
  if (const engine::Site* site = membership_->hang_up(caller, now)) note_lost(*site);
}

void Council::tend(Run& run, Time now) {
  if (run.scene.is_attended()) run.attended = now;
  if (now > run.attended + kRunsRememberedFor) run.office.reset();
  const Term term = term_.value_or(Term());
  if (!run.office && run.scene.is_attended()) {
    run.office.emplace(run.scene,
                       hash_of(fmt::format("{} {} {}", term.realm, term.epoch, ++runs_made_)).low);
  }
  if (!run.office) return;
  run.scene.term = term;
  run.scene.peers_lacking = peers_lacking_;
  run.scene.quiet = pace_.quiet;
  auto& [ladder, dispatcher] = *run.office;
  ladder.observe();
  if (term_) ladder.decide(now);
  if (!run.annals) run.annals.emplace(Annals{cluster::Ages(now)});
  for (const Level level : cluster::kLevels)
    run.annals->ages.note(level, cluster::rung(*ladder.standing(), level).reached, now);
  if (!term_) return;
  const std::vector<const engine::Campaign*> campaigns = ladder.campaigns();
  count_repairs(campaigns, *run.annals);
  for (const engine::Campaign* campaign : campaigns) {
    if (campaign->duty == proto::Duty::Persist)
      run.scene.last_persisted = std::max(run.scene.last_persisted, campaign->save.generation);
  }
  proto::OrdersT common = ladder.common_orders();
  common.realm = term_->realm;
  common.epoch = term_->epoch;
  dispatcher.update(std::move(common), campaigns, pace_, now);
  owes_orders_ |= !dispatcher.dispatch([this](engine::NodeId node, std::string bytes) {
    out_.sends.push_back({membership_->caller_of(node), std::move(bytes)});
  });
}

// Parity in the reports shows that there were enough. Were the others taken for gone too soon, a
// save without parity would replace one that has it on the disks.
std::size_t Council::nodes_expected(Time now) const {
  const std::size_t enough = policy_.parity + 1;
  const std::size_t known = membership_->expected(now, enough);
  if (known >= enough || now >= warm_at_ + cluster::kRedialledWithin) return known;
  for (const auto& [id, run] : runs_) {
    for (const auto& [generation, stock] : run.scene.survey()) {
      if (stock.has_parity()) return enough;
    }
  }
  return known;
}

Time Council::next_tick() const {
  return ticked_ + (owes_orders_ ? Millis(0) : has_news_ ? pace_.tick : kLongestRest);
}

Effects Council::tick(std::optional<Term> term, Time now) {
  if (now < warm_at_) term.reset();
  if (term != term_) {
    out_.news.push_back(term ? fmt::format("leading, in epoch {}", term->epoch) : "standing by");
    term_ = term;
    // Another leader may have decided otherwise meanwhile.
    for (auto& [id, run] : runs_) run.office.reset();
  }
  const Membership::Departures gone = membership_->expire(now);
  for (const engine::Site* site : gone.lost) note_lost(*site);
  for (const engine::Site* site : gone.forgotten) {
    for (auto& [id, run] : runs_) run.scene.forget(*site);
  }
  peers_lacking_ = peers_lacking(policy_, nodes_expected(now));
  pace_ = cluster::Pace::of(std::max(membership_->roster().alive, policy_.paced_as),
                            policy_.node_timeout);
  ticked_ = now;
  has_news_ = owes_orders_ = false;
  for (auto& [id, run] : runs_) {
    tend(run, now);
    run.scene.end_tick();
  }
  membership_->end_tick();
  std::erase_if(runs_, [](const auto& entry) {
    return !entry.second.office && entry.second.scene.absent().empty();
  });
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
  const auto run = runs_.find(question.run);
  if (run == runs_.end() || !run->second.office) return send(caller, std::move(census));
  const proto::RungT& newest =
      cluster::rung(*run->second.office->ladder.standing(), Level::kMemory);
  census.absent = run->second.scene.absent();
  census.newest = newest.reached;
  census.newest_step = newest.step;
  out_.sends.push_back({caller, engine::Clerk().census(run->second.scene, census)});
}

void Council::answer(const Caller& caller) {
  proto::OverviewT overview;
  overview.leading = term_.has_value();
  overview.epoch = term_.value_or(Term()).epoch;
  overview.parity = policy_.parity;
  overview.group_size = policy_.group_size;
  overview.peers_lacking = peers_lacking_;
  for (const engine::Site* site : membership_->roster().by_name) {
    proto::NodeStatusT& node = *overview.nodes.emplace_back(std::make_shared<proto::NodeStatusT>());
    node.node = std::make_shared<proto::NodeT>(site->node);
    node.alive = site->alive;
  }
  for (const auto& [id, run] : runs_) {
    if (run.office) overview.runs.push_back(status_of(run.office->ladder, run.scene));
  }
  send(caller, std::move(overview));
}

std::vector<std::pair<std::shared_ptr<proto::RunStatusT>, Annals>> Council::runs() const {
  std::vector<std::pair<std::shared_ptr<proto::RunStatusT>, Annals>> all;
  for (const auto& [id, run] : runs_) {
    if (run.office) all.emplace_back(status_of(run.office->ladder, run.scene), *run.annals);
  }
  return all;
}

proto::PulseT Council::pulse() const {
  const Term term = term_.value_or(Term());
  return {.realm = term.realm,
          .epoch = term.epoch,
          .leading = term_.has_value(),
          .peers_lacking = peers_lacking_,
          .beat_ms = static_cast<std::uint32_t>(pace_.beat.count()),
          .quiet_ms = static_cast<std::uint32_t>(pace_.quiet.count())};
}

}  // namespace ckpt::coordinator
