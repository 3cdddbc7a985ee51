#include "sidecar/ascent.h"

#include <ranges>

#include "net/messages.h"

namespace ckpt::sidecar {

using cluster::Generation;

void Ascent::hear(const proto::ProgressT& progress, Time now) {
  has_agent_ = true;
  alone_since_ = progress.coordinated ? std::nullopt : std::optional(alone_since_.value_or(now));
  if (std::exchange(work_, progress.standing->work) != progress.standing->work) moved_ = now;
  for (const Level level : cluster::kLevels) {
    State& state = at(level);
    const proto::RungT& news = cluster::rung(*progress.standing, level);
    state.rung.lacking = news.lacking;
    state.rung.waiting = news.waiting;
    // An agent or a coordinator that has restarted may know less, and fail at what is long done.
    const Generation settled = std::max(state.rung.failed, state.rung.reached);
    if (news.reached.attempt == attempt_ && news.reached > state.rung.reached) {
      state.rung.reached = news.reached;
      state.rung.step = news.step;
    }
    if (news.code == 0 || news.failed.attempt != attempt_ || news.failed <= settled) continue;
    state.rung.failed = news.failed;
    state.rung = net::with_status(state.rung, net::status_of(news));
    // Without a step it answers a wait, and is no failure of a write.
    if (news.failed_step >= 0 && !state.unreported) {
      state.unreported = worded(level, news.failed_step, net::status_of(news).error());
      state.unreported_sequence = news.failed.sequence;
    }
  }
}

void Ascent::lose_agent(Time now) {
  has_agent_ = false;
  alone_since_ = alone_since_.value_or(now);
}

bool Ascent::want(Level level, std::uint64_t sequence, Time now) {
  State& state = at(level);
  const bool news = sequence > state.wanted;
  if (news || !state.asked) state.asked = now;
  state.wanted = std::max(state.wanted, sequence);
  return news;
}

Error Ascent::worded(Level level, Step step, const Error& cause) {
  return with_context(
      fmt::format("step {} has not reached the level '{}'", step, cluster::name_of(level)), cause);
}

std::optional<Result<Step>> Ascent::outcome(Level level, std::uint64_t sequence, Step step,
                                            Millis patience, Time now) {
  State& state = at(level);
  const Generation generation{attempt_, sequence};
  if (state.rung.reached >= generation) return state.rung.step;
  Status status = check(level);
  if (state.rung.failed >= generation) {
    status = net::status_of(state.rung);
    state.unreported.reset();
  } else if (status && state.asked) {
    const bool deserted = alone_since_ && now > std::max(*state.asked, *alone_since_) + patience;
    if (!deserted && now <= std::max(*state.asked, moved_) + timeout_) return std::nullopt;
    state.asked.reset();
    return fail(Code::kTimeout, "step {} has not reached the level '{}' in {}, and may yet: {}{}",
                step, cluster::name_of(level), duration_text(deserted ? patience : timeout_),
                waiting_text(level), safety_text());
  }
  if (status) return std::nullopt;
  state.reported = std::max(state.reported, sequence);
  return Error{status.code(), worded(level, step, status.error()).message + safety_text()};
}

std::optional<Error> Ascent::report_until(std::uint64_t sequence) {
  std::optional<Error> all;
  for (State& state : levels_) {
    if (state.unreported_sequence > sequence) continue;
    const std::optional<Error> failure = std::exchange(state.unreported, std::nullopt);
    if (!failure) continue;
    state.reported = std::max(state.reported, state.rung.failed.sequence);
    all = all ? Error{all->code, all->message + "; " + failure->message} : failure;
  }
  if (all) all->message += safety_text();
  return all;
}

Status Ascent::check(Level level) const {
  const std::string& lacking = at(level).rung.lacking;
  if (lacking.empty()) return {};
  return fail(Code::kUnsupported, "the cluster has no level '{}': {}", cluster::name_of(level),
              lacking);
}

std::optional<Step> Ascent::reached(Level level) const {
  const proto::RungT& rung = at(level).rung;
  return rung.reached == Generation() ? std::nullopt : std::optional(rung.step);
}

std::string Ascent::waiting_text(Level level) const {
  if (!has_agent_) return "the agent is not running";
  if (alone_since_) return "no coordinator leads";
  const std::string& waiting = at(level).rung.waiting;
  return waiting.empty() ? "nothing has moved" : waiting;
}

std::string Ascent::safety_text() const {
  for (const Level level : cluster::kLevels | std::views::reverse) {
    if (const auto step = reached(level))
      return fmt::format("; step {} is safe at the level '{}'", *step, cluster::name_of(level));
  }
  return "; earlier steps are unharmed";
}

}  // namespace ckpt::sidecar
