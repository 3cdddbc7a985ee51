#include "engine/session.h"

#include "base/log.h"
#include "engine/control.h"
#include "engine/restore.h"

namespace ckpt::engine {
namespace {

Error forked() { return {Code::kInvalid, "a forked process cannot use its parent's Checkpointer"}; }

Status check_level(std::optional<Level> level) {
  if (!level || *level == Level::kStore) return {};
  if (*level > Level::kStore)
    return fail(Code::kInvalid, "there is no level {}", static_cast<int>(*level));
  constexpr std::array kNames = {"memory", "peers", "disk"};
  return fail(Code::kUnsupported,
              "the level '{}' needs an agent; without one there is only 'store'",
              kNames.at(static_cast<std::size_t>(*level)));
}

// Keeps the values that this rank writes, and hashes those that have replicas.
Status add_values(const State& state, Snapshot::Order& order) {
  const CopyPlan& plan = *order.plan;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < state.values.size(); ++i) {
    const std::size_t item = state.tensors.size() + i;
    Result<std::string> bytes = state.values[i].value.encode();
    if (!bytes) return with_context("value " + in_quotes(state.values[i].name), bytes.error());
    total += bytes->size();
    if (total > kMaxValueBytes) {
      return fail(Code::kInvalid,
                  "with {}, plain values take more than {}; use tensors for bulk data",
                  in_quotes(state.values[i].name), bytes_text(kMaxValueBytes));
    }
    if (plan.assignment.comparisons[item] != layout::Comparison::kNone) {
      const Hash hash = hash_of(*bytes);
      order.digests.emplace_back((*plan.items)[item].replica_key(), hash.low, hash.high);
    }
    if (plan.assignment.offsets[item] != layout::kNotWritten)
      order.values.push_back(*std::move(bytes));
  }
  return {};
}

}  // namespace

Result<std::optional<Step>> Receipt::wait(Level level, Time deadline) const {
  if (getpid() != process) return forked();
  CKPT_TRY(check_level(level));
  // A failed check reaches the waiter as the failure of its own save.
  if (const auto open = session.lock()) open->fence_if_checked(*fate);
  return keeper->wait(*fate, deadline);
}

Result<std::shared_ptr<Session>> Session::open(const std::string& root, const Options& options) {
  CKPT_LET(Meeting meeting, meet(root, options));
  auto session = std::make_shared<Session>(std::move(meeting), options);
  const Result<wire::VerdictT> all_here = session->keeper_->vote({});
  if (all_here && all_here->code == 0) return session;
  std::ignore = session->close(Clock::now());
  const Error error = all_here ? Error{static_cast<Code>(all_here->code), all_here->problems.at(0)}
                               : all_here.error();
  return fail(error.code,
              "the ranks cannot reach rank 0: {}; CKPT_HOST sets the address that it listens on",
              error.message);
}

Session::Session(Meeting meeting, const Options& options)
    : options_(options),
      store_(meeting.store),
      mailbox_(std::make_shared<Mailbox>(options.rank)),
      keeper_(std::make_shared<Keeper>(options, store_, meeting.claim.attempt, mailbox_)),
      pool_(options),
      workers_(std::make_shared<Workers>(thread_count(options.threads))),
      control_(start_control(std::move(meeting), options, mailbox_, keeper_)) {
  options_.all_gather = nullptr;
}

Status Session::check_usable() const {
  if (closed_) return Error{Code::kInvalid, "the Checkpointer is closed"};
  return {};
}

// ---- Fences ----

Session::Current Session::current() {
  const std::lock_guard lock(mutex_);
  return current_;
}

Status Session::fence(std::optional<std::span<const Stream>> streams) {
  if (!is_ours()) return {};  // the child has its own copy of the tensors
  const Current save = current();
  if (!save.snapshot) return {};
  const Status status =
      save.snapshot->fence(*save.workers, streams, Clock::now() + options_.timeout);
  if (status) return {};
  return keeper_->with_ledger([&](Ledger& ledger) {
    ledger.fail(save.sequence, save.step, keeper_->own(status.error()));
    return ledger.report(save.sequence).value_or(status.error());
  });
}

void Session::fence_quietly(const Current& save) const {
  // A failure comes back through the snapshot's on_captured.
  std::ignore = save.snapshot->fence(*save.workers, std::nullopt, Clock::now() + options_.timeout);
}

void Session::fence_if_checked(const Fate& fate) {
  const Current save = current();
  if (!save.snapshot || !save.snapshot->awaits_fence()) return;
  // An older save has had its fence, and needs the newest one only if that took its place.
  if (save.sequence == fate.sequence ||
      !keeper_->with_ledger([&](Ledger& /*ledger*/) { return fate.committed || fate.failure; })) {
    fence_quietly(save);
  }
}

// Ends the last save's use of the trainer's memory.
Status Session::settle(Time deadline) {
  const Current save = current();
  if (!save.snapshot) return {};
  if (!save.snapshot->settle(Time())) fence_quietly(save);
  if (!save.snapshot->settle(deadline)) {
    return fail(Code::kTimeout, "copying step {} has not finished", save.step);
  }
  const std::lock_guard lock(mutex_);
  current_ = {};
  return {};
}

// ---- Saving ----

Sequence Session::next_sequence() {
  if (++sequence_ % static_cast<Sequence>(options_.compare_every) == 0) compare_since_ = sequence_;
  return sequence_;
}

Result<std::shared_ptr<const CopyPlan>> Session::plan(Sequence sequence, const State& state) {
  if (keeper_->take_replan()) plans_.forget();

  bool asked = false;
  auto plan = plans_.plan_for(state, [&](const layout::Holdings& items) {
    asked = true;
    admitted_ = false;
    compare_since_ = sequence;
    return keeper_->assign(sequence, items);
  });
  if (!plan) return asked ? plan.error() : keeper_->own(plan.error());
  if (!admitted_) {
    if (const Status fits = pool_->admit((*plan)->assignment.bytes); !fits)
      return keeper_->own(fits.error());
    admitted_ = true;
  }
  return plan;
}

// Gives no snapshot if the save is skipped.
Result<std::shared_ptr<Snapshot>> Session::prepare(const State& state, const SaveOptions& request,
                                                   wire::OfferT& offer, std::size_t& slot) {
  if (const Status idle = settle(Clock::now() + options_.timeout); !idle)
    return keeper_->own(idle.error());
  if (offer.step < 0) return keeper_->own({Code::kInvalid, "a step cannot be negative"});
  Snapshot::Order order{.streams = {request.streams.begin(), request.streams.end()},
                        .check = options_.check};
  CKPT_LET(order.plan, plan(offer.sequence, state));
  if (const Status added = add_values(state, order); !added) return keeper_->own(added.error());

  CKPT_LET(const auto taken, keeper_->take_slot(offer.sequence, offer.must_commit));
  if (!taken) return std::shared_ptr<Snapshot>();
  slot = taken->slot;
  offer.replaced = taken->replaced;
  auto memory = pool_->prepare(slot, order.plan->assignment.bytes, order.plan->streams, *workers_);
  if (!memory) return keeper_->own(memory.error());
  order.memory = *std::move(memory);
  order.compare = options_.world_size > 1 && keeper_->compared() < compare_since_;
  order.on_captured = [keeper = keeper_, sequence = offer.sequence, step = offer.step,
                       compared = order.compare](const Status& status,
                                                 std::vector<wire::Digest> digests) {
    keeper->captured({.sequence = sequence, .digests = std::move(digests), .compared = compared},
                     step, status);
  };
  auto snapshot = std::make_shared<Snapshot>(std::move(order));
  offer.awaits_fence = snapshot->awaits_fence();
  return snapshot;
}

Result<std::shared_ptr<Receipt>> Session::save(Step step, const State& state,
                                               const SaveOptions& request) {
  if (!is_ours()) return forked();
  const std::lock_guard lock(calls_);
  CKPT_TRY(check_usable());
  CKPT_TRY(check_level(request.level));
  CKPT_TRY(check_level(request.require));
  const Sequence sequence = next_sequence();
  // A step that retention would keep for good is not one to skip.
  const bool milestone = options_.keep_every > 0 && step % options_.keep_every == 0;
  wire::OfferT offer{
      .sequence = sequence, .step = step, .must_commit = request.require || milestone};
  std::size_t slot = 0;
  const Result<std::shared_ptr<Snapshot>> prepared = prepare(state, request, offer, slot);
  Status status = prepared ? Status() : prepared.error();
  const std::shared_ptr<Snapshot> snapshot = prepared ? *prepared : nullptr;
  // The offer goes first, so that writing can begin while eager tensors are being copied.
  auto fate = keeper_->offer(std::move(offer), status, slot, snapshot);
  if (snapshot) {
    status = snapshot->start(workers_, Clock::now() + options_.timeout);
    if (!status) status = keeper_->own(status.error());
    const std::lock_guard guard(mutex_);
    current_ = {snapshot, workers_, sequence, step};
  }
  CKPT_TRY(keeper_->with_ledger([&](Ledger& ledger) -> Status {
    if (!status) {
      ledger.fail(sequence, step, status.error());
      return ledger.report(sequence).value_or(status.error());
    }
    const std::optional<Error> earlier = ledger.report_until(sequence - 1);
    if (!earlier) return {};
    return fail(earlier->code, "{}; the save of step {} was made all the same", earlier->message,
                step);
  }));
  return std::make_shared<Receipt>(Receipt{weak_from_this(), keeper_, std::move(fate)});
}

void Session::abandon(Step step, const std::string& reason) {
  if (!is_ours()) return;
  const std::lock_guard lock(calls_);
  if (closed_) return;
  std::ignore = settle(Clock::now() + options_.timeout);  // the next save tries again
  keeper_->offer({.sequence = next_sequence(), .step = step},
                 keeper_->own({Code::kInvalid, reason}), 0, nullptr);
  keeper_->with_ledger([&](Ledger& ledger) { ledger.report(sequence_); });
}

// ---- Waiting and ending ----

std::optional<Step> Session::committed() {
  if (!is_ours()) return std::nullopt;
  return keeper_->with_ledger([](Ledger& ledger) { return ledger.committed(); });
}

Result<std::optional<Restored>> Session::restore(const Binder& binder,
                                                 const RestoreOptions& request) {
  if (!is_ours()) return forked();
  const std::lock_guard lock(calls_);
  CKPT_TRY(check_usable());
  CKPT_TRY(settle(Clock::now() + options_.timeout));
  CKPT_TRY(keeper_->drain(Time::max()));
  return engine::restore(keeper_, options_, store_, binder, request);
}

void Session::say_goodbye(Time deadline) {
  mailbox_->send(wire::ByeT());
  const std::lock_guard lock(goodbye_);
  control_.join_until(deadline);
}

Status Session::close(Time deadline) {
  if (!is_ours()) return {};
  const std::lock_guard lock(calls_);
  if (std::exchange(closed_, true)) return {};
  Status status = settle(Clock::now() + options_.timeout);
  if (status) status = keeper_->drain(deadline);
  status = keeper_->with_ledger([&](Ledger& ledger) -> Status {
    if (std::optional<Error> failure = ledger.report_until(sequence_)) return *failure;
    if (!status) return Error{status.code(), status.error().message + ledger.safety_text()};
    const std::shared_ptr<Fate>& last = ledger.newest();
    if (!last || last->committed || last->failure) return {};
    return fail(Code::kSkipped, "the last save, of step {}, was skipped: a rank had no free slot{}",
                last->step, ledger.safety_text());
  });
  // Rank 0 also finishes removing old steps, for as long as the caller's deadline allows.
  constexpr std::chrono::seconds kLeastPatience{3};
  say_goodbye(std::clamp(deadline, Clock::now() + kLeastPatience,
                         Clock::now() + kLeastPatience + options_.timeout));
  keeper_->hang_up({Code::kInvalid, "the Checkpointer is closed"});
  keeper_->release();
  pool_.reset();
  plans_ = {};
  workers_ = nullptr;
  return status;
}

void Session::drain(Time since, bool ending) {
  const Time deadline = since + options_.drain_timeout;
  if (const Current save = current(); save.snapshot && save.snapshot->awaits_fence())
    fence_quietly(save);
  const auto last = keeper_->with_ledger([](Ledger& ledger) { return ledger.newest(); });
  const Status drained = keeper_->drain(deadline);
  const std::string prefix = fmt::format("SIGTERM: {}", printable(store_->path("")));
  keeper_->with_ledger([&](Ledger& ledger) {
    if (!last) return log_info(prefix + ": nothing was saved since it was opened");
    if (last->committed)
      return log_info(
          fmt::format("{}: step {} is durable", prefix, ledger.committed().value_or(0)));
    const std::string why = last->failure ? last->failure->message
                            : drained     ? fmt::format("step {} was skipped", last->step)
                                          : drained.error().message;
    log_warning(fmt::format("{}: {}{}", prefix, why, ledger.safety_text()));
  });
  if (ending)
    say_goodbye(
        std::max(Clock::now() + Millis(200), std::min(deadline, Clock::now() + Millis(2500))));
}

}  // namespace ckpt::engine
