// Getting the run's state: from a checkpoint, or from the other groups.
#include "base/log.h"
#include "replica/group.h"
#include "replica/plan.h"

namespace ckpt::replica {

void Group::stand_at(const Mark& mark) {
  if (mark) applied_ = mark;
  line_->with([&](Member& member) { member.stand_at(mark); });
}

Status Group::found(const Decision& decision) {
  bool untouched = false;
  line_->with([&](Member& member) { untouched = member.stance().untouched; });
  joiner_ = nullptr;
  std::optional<Mark> at;
  if (!options_.root.empty()) {
    // An earlier claim would not fence those who have claimed since.
    scribe_.appoint(0, -1);
    CKPT_TRY(fence());
    CKPT_TRY(scribe_.claim());
    CKPT_LET(at, scribe_.resume());
  }
  const Step lost = decision.glance.view->lost_step;
  if (!at && !untouched) {
    return fail(Code::kPeerLost,
                "every group with the state of step {} is lost, and {} has no step", lost,
                in_quotes(options_.root));
  }
  Mark first = at.value_or(applied_);
  first.epoch = decision.id;
  if (lost > first.step && options_.rank == 0) {
    log_warning(fmt::format("no group has the run's state of step {}, so it goes back to step {}",
                            lost, first.step));
  }
  applied_ = first;
  line_->with([&](Member& member) { member.found(first); });
  return {};
}

Status Group::start_over(const std::string& why) {
  joiner_ = nullptr;
  ++figures_.restarts;
  line_->with([&](Member& member) { member.say().spurned = snapshot_; });
  const bool too_long = Clock::now() > behind_since_.value_or(Clock::now()) + options_.timeout;
  CKPT_TRY(crew_.pool({}, !too_long ? Status()
                                    : fail(Code::kTimeout, "it has tried for {}, and last: {}",
                                           duration_text(options_.timeout), why)));
  if (options_.rank == 0)
    log_warning(fmt::format("the group {} starts its catch-up over: {}", in_quotes(name_), why));
  return {};
}

Status Group::load(const Decision& decision) {
  const Mark at = decision.glance.view->snapshot_at;
  const std::uint64_t id = snapshot_ = decision.id;
  behind_since_ = behind_since_.value_or(Clock::now());
  scribe_.appoint(0, -1);
  CKPT_TRY(fence());
  line_->with([&](Member& member) {
    member.stand_at({});
    member.say().following = id;
    member.say().fetched = at.step;
    member.say().loaded = false;
  });
  const auto donors = [line = line_, id] {
    const auto view = line->glance().view;
    return view->catch_up && view->snapshot == id ? view->donors : std::vector<std::string>();
  };
  const auto on_fetched = [line = line_, id](Step step) {
    line->with([&](Member& member) {
      if (member.stance().following == id) member.say().fetched = step;
    });
  };
  joiner_ = catchup::Joiner::start({id, at, donors, on_fetched}, terms_);

  // The trainer's own errors are never a reason to try again, whatever their code.
  Status own;
  const auto bind = [&](const Source& source) {
    Result<Binding> binding = trainer_.bind(source, Loading::kFromGroups);
    if (!binding) own = binding.error();
    return binding;
  };
  const Status loaded = joiner_->load(bind, [&] {
    line_->note_trainer(std::nullopt);
    return own = check_signals();
  });
  CKPT_TRY(crew_.pool({}, own));
  static constexpr std::array kMild = {Code::kPeerLost, Code::kDamaged, Code::kNoMemory,
                                       Code::kTimeout};
  if (const auto pooled = crew_.pool({}, loaded, kMild); !pooled) {
    if (std::ranges::count(kMild, pooled.code()) == 0) return pooled.error();
    return start_over(pooled.error().message);
  }
  CKPT_TRY(crew_.pool({}, trainer_.loaded()));
  ++figures_.loads;
  stand_at(at);
  line_->with([](Member& member) { member.note_load(); });
  return {};
}

Status Group::replay(std::int64_t steps) {
  for (; steps > 0; --steps) {
    const catchup::Joiner::Kept kept = joiner_->front();
    CKPT_LET(const auto present, exchange_->unpack(kept.packed, streams_of(trainer_)));
    joiner_->pop();
    CKPT_TRY(apply(kept.after, present, true));
    ++figures_.replayed;
    stand_at(kept.after);
    line_->note_trainer(std::nullopt);
  }
  return {};
}

Result<bool> Group::catch_up() {
  const auto opine = [this](const Sight& sight) {
    return while_behind(sight, snapshot_, joiner_ ? std::optional(joiner_->kept()) : std::nullopt);
  };
  while (true) {
    CKPT_LET(const Decision decision, decide({"the other groups' state", opine}));
    if (decision.move == Move::kStartOver) {
      const Result<std::size_t> kept = joiner_->kept();
      CKPT_TRY(start_over(kept ? "its donors are gone" : kept.error().message));
      continue;
    }
    if (decision.move == Move::kFound) CKPT_TRY(found(decision));
    if (decision.move == Move::kLoad) CKPT_TRY(load(decision));
    if (decision.move == Move::kReplay) CKPT_TRY(replay(decision.number));
    // The caller's loop has to see each new step, as it may be the last.
    return decision.move == Move::kReplay;
  }
}

}  // namespace ckpt::replica
