#include "desk.h"

namespace ckpt::coordinator::replicas {
namespace {

constexpr std::size_t kMaxRuns = 256;
constexpr Millis kRoundEvery{25};
// A run looks at all of its ranks whenever it acts. So a large one rests in between: for each
// thousand ranks, so long at least, and so long unless there is news.
constexpr Millis kRestForThousand{1};
constexpr Millis kRoundForThousand{10};
constexpr Millis kErrandRetriedAfter{200};
// Between two ticks, more than this means that the leader itself stood still.
constexpr Millis kAwayFrom{500};

std::string with_digest(const std::string& bytes) { return hash_of(bytes).hex() + bytes; }

}  // namespace

void Desk::send(const Caller& caller, const replica::Message& message) {
  out_.sends.push_back({caller, replica::encode(message)});
}

std::tuple<Desk::Run*, Group*, Rank*> Desk::find(const Caller& caller) {
  const auto seat = seats_.find(caller);
  const auto run = seat == seats_.end() ? runs_.end() : runs_.find(seat->second.run);
  if (run == runs_.end()) return {};
  Group* group = run->second.chronicle.roll().find(seat->second.group);
  if (group == nullptr) return {};
  const auto rank = group->ranks.find(seat->second.rank);
  if (rank == group->ranks.end() || rank->second.caller != caller) return {};
  return {&run->second, group, &rank->second};
}

Desk::Run& Desk::open_run(const std::string& name, std::optional<quorum::EpochRecordT> record,
                          Time now) {
  const Id seed = hash_of(fmt::format("{} {} {}", term_->realm, term_->epoch, ++runs_made_)).low;
  Run run{Chronicle(Context(name, seed), std::move(record), silence_, now), now};
  return runs_.insert_or_assign(name, std::move(run)).first->second;
}

Status Desk::enter(const Caller& caller, quorum::JoinT join, Time now) {
  if (!runs_.contains(join.run) && runs_.size() >= kMaxRuns) {
    const auto oldest =
        std::ranges::min_element(runs_, {}, [](const auto& run) { return run.second.attended; });
    if (!oldest->second.chronicle.roll().where(&Group::alive).empty())
      return fail(Code::kBusy, "a coordinator can have at most {} runs of replica groups",
                  kMaxRuns);
    runs_.erase(oldest);
  }
  Run& run = runs_.contains(join.run) ? runs_.at(join.run) : open_run(join.run, std::nullopt, now);
  hang_up(caller, now);
  seats_[caller] = {join.run, join.incarnation, join.rank};
  run.changed = true;
  return run.chronicle.roll().enter(caller, std::move(join), now);
}

Status Desk::receive(const Caller& caller, replica::Message message, Time now) {
  if (auto* join = std::get_if<quorum::JoinT>(&message)) {
    if (recalled_) return enter(caller, std::move(*join), now);
  } else if (auto* stance = std::get_if<quorum::StanceT>(&message)) {
    // Until it follows this leader, another may still move it on.
    if (!recalled_ || Term{stance->realm, stance->term} != term_) return {};
    if (const auto [run, group, rank] = find(caller); rank != nullptr) {
      // An earlier leader taught it. From here on, this one knows best.
      if (!rank->stance && stance->unproven) group->unproven = true;
      run->changed |= rank->stance != *stance;
      rank->stance = std::move(*stance);
      rank->heard = now;
    } else {
      send(caller, quorum::ResendT());
    }
  } else if (std::holds_alternative<quorum::QueryT>(message)) {
    querying_.push_back(caller);
  } else if (!std::holds_alternative<quorum::KnockT>(message)) {
    return fail(Code::kInvalid, "a message is not one for a coordinator");
  }
  return {};
}

void Desk::hang_up(const Caller& caller, Time now) {
  if (const auto [run, group, rank] = find(caller); rank != nullptr) {
    run->changed = true;
    rank->caller.clear();
    rank->heard = now;
  }
  seats_.erase(caller);
}

void Desk::recall(const std::string& bytes, Time now) {
  recalled_ = true;
  if (bytes.empty()) return;
  const std::string body = bytes.substr(std::min(bytes.size(), with_digest("").size()));
  const Result<replica::Message> message = replica::decode(body);
  if (bytes != with_digest(body) || !message ||
      !std::holds_alternative<quorum::RecordsT>(*message)) {
    out_.news.emplace_back(
        "the stored epochs of replica groups cannot be read, so each run waits for all of its "
        "groups");
    return;
  }
  for (const auto& record : std::get<quorum::RecordsT>(*message).runs) {
    open_run(record->run, *record, now).chronicle.stored(record->epoch);
    stored_[record->run] = record->epoch;
  }
}

void Desk::finish_errand(const Result<std::string>& answer, Time now) {
  const std::optional<Errand> errand = std::exchange(errand_, std::nullopt);
  if (!errand || stale_errand_) return;
  const std::string trouble = answer ? "" : answer.error().message;
  if (trouble != std::exchange(trouble_, trouble) && !answer)
    out_.news.push_back("replica groups wait, as their epochs cannot be stored: " + trouble);
  if (!answer) {
    next_errand_ = now + kErrandRetriedAfter;
  } else if (!errand->keep) {
    recall(*answer, now);
  } else {
    stored_ = storing_;
    for (auto& [name, run] : runs_) {
      if (const auto found = stored_.find(name); found != stored_.end())
        run.chronicle.stored(found->second);
      run.changed = true;
    }
  }
}

void Desk::plan_errand(Time now) {
  if (errand_ || !term_ || now < next_errand_) return;
  Errand errand{*term_};
  if (recalled_) {
    storing_.clear();
    for (const auto& [name, run] : runs_) {
      if (const auto& record = run.chronicle.record()) storing_[name] = record->epoch;
    }
    if (storing_ == stored_) return;
    quorum::RecordsT records;
    for (const auto& [name, epoch] : storing_) {
      records.runs.push_back(
          std::make_shared<quorum::EpochRecordT>(*runs_.at(name).chronicle.record()));
    }
    errand.keep = with_digest(replica::encode(std::move(records)));
  }
  stale_errand_ = false;
  out_.errand = errand_ = std::move(errand);
}

void Desk::tell(Run& run) {
  for (auto& [id, group] : run.chronicle.roll().groups()) {
    for (auto& [number, rank] : group.ranks) {
      if (rank.caller.empty() || !rank.stance) continue;
      quorum::ViewT view = run.chronicle.view_for(group, number);
      view.realm = term_->realm;
      view.term = term_->epoch;
      if (view == rank.told) continue;
      send(rank.caller, view);
      rank.told = std::move(view);
    }
  }
}

void Desk::advance(Run& run, Time now) {
  run.changed = false;
  run.chronicle.advance(now);
  std::size_t ranks = 0;
  for (const auto& [id, group] : run.chronicle.roll().groups()) {
    ranks += group.ranks.size();
    if (group.alive) run.attended = now;
  }
  const auto thousands = static_cast<Millis::rep>(ranks / 1000);
  run.rest_until = now + kRestForThousand * thousands;
  run.next_round = now + std::max(kRoundEvery, kRoundForThousand * thousands);
  for (std::string& line : run.chronicle.context().take_news())
    out_.news.push_back(std::move(line));
  tell(run);
}

Desk::Outcome Desk::tick(std::optional<Term> term, Time now) {
  if (term != term_) {
    term_ = term;
    recalled_ = false;
    stale_errand_ = true;
    runs_.clear();  // another leader may have decided otherwise meanwhile
    seats_.clear();
    stored_.clear();
  }
  const Clock::duration away = now - std::exchange(last_tick_, now).value_or(now);
  const bool asked = std::exchange(reviewing_, false) || !querying_.empty();
  for (auto& [name, run] : runs_) {
    if (away > kAwayFrom) run.chronicle.roll().excuse(away, now);
    // A status must follow an advance.
    if (now >= (run.changed ? run.rest_until : run.next_round) || asked) advance(run, now);
  }
  plan_errand(now);
  for (const Caller& caller : std::exchange(querying_, {})) send(caller, overview());
  return std::exchange(out_, {});
}

quorum::OverviewT Desk::overview() {
  quorum::OverviewT all;
  for (auto& [name, run] : runs_)
    all.runs.push_back(std::make_shared<quorum::RunStatusT>(run.chronicle.status()));
  return all;
}

}  // namespace ckpt::coordinator::replicas
