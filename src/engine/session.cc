#include "engine/session.h"

#include "base/log.h"
#include "engine/control.h"
#include "engine/restore.h"
#include "sidecar/tenant.h"

namespace ckpt::engine {
namespace {

Error forked() { return {Code::kInvalid, "a forked process cannot use its parent's Checkpointer"}; }

// The same on every rank.
Status check_level(std::optional<Level> level, bool has_agent) {
  if (level > Level::kStore)
    return fail(Code::kInvalid, "there is no level {}", static_cast<int>(*level));
  if (!level || *level == Level::kStore || has_agent) return {};
  return fail(Code::kUnsupported,
              "the level '{}' needs an agent; without one there is only 'store'",
              cluster::name_of(*level));
}

// The agents' slots are theirs to count. The book needs one for a commit and one for the newest.
Options for_the_keeper(Options options, bool has_agent) {
  if (has_agent) options.slots = 2;
  return options;
}

// Keeps the values that this rank writes, and hashes those that have replicas.
Status add_values(const State& state, bool compares, Snapshot::Order& order) {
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
    if (compares && plan.assignment.comparisons[item] != layout::Comparison::kNone) {
      const Hash hash = hash_of(*bytes);
      order.digests.emplace_back((*plan.items)[item].replica_key(), hash.low, hash.high);
    }
    if (plan.assignment.offsets[item] != layout::kNotWritten)
      order.values.push_back(*std::move(bytes));
  }
  return {};
}

// A restarted agent knows what its node holds only once every rank there has handed its slots back.
Status await_handbacks(Keeper& keeper, sidecar::Tenant& tenant) {
  wire::VoteT vote;
  if (const Result<proto::CensusT> answer = tenant.locate(false); !answer) {
    vote.code = static_cast<std::uint8_t>(answer.code());
    vote.problems = {keeper.own(answer.error()).message};
  }
  CKPT_LET(const wire::VerdictT verdict, keeper.vote(std::move(vote)));
  if (verdict.code == 0) return {};
  return fail(static_cast<Code>(verdict.code), "cannot restore: {}", verdict.problems.at(0));
}

}  // namespace

Result<std::optional<Step>> Receipt::wait(Level level, Time deadline) const {
  if (getpid() != process) return forked();
  CKPT_TRY(check_level(level, tenant != nullptr));
  if (level > ceiling) {
    return fail(Code::kInvalid, "step {} was saved to go no further than the level '{}'",
                fate->step, cluster::name_of(ceiling));
  }
  // A failed check reaches the waiter as the failure of its own save.
  if (const auto open = session.lock()) open->fence_if_checked(*fate);
  Result<std::optional<Step>> committed = keeper->wait(*fate, deadline);
  if (!tenant || !committed || !*committed) return committed;
  return tenant->wait(level, fate->sequence, fate->step, deadline);
}

Result<std::shared_ptr<Session>> Session::open(const std::string& root, const Options& options) {
  CKPT_LET(Meeting meeting, meet(root, options));
  auto session = std::make_shared<Session>(std::move(meeting), options);
  const bool paced = options.max_overhead > 0;
  const Result<wire::VerdictT> all_here = session->keeper_->vote({.flags = {paced, !paced}});
  const bool met = all_here && all_here->code == 0;
  if (met && std::ranges::count(all_here->flags, 1) < 2) return session;
  std::ignore = session->close(Clock::now());
  if (met) return fail(Code::kInvalid, "only some ranks have max_overhead; set it on all or none");
  const Error error = all_here ? Error{static_cast<Code>(all_here->code), all_here->problems.at(0)}
                               : all_here.error();
  return fail(error.code,
              "the ranks cannot reach rank 0: {}; CKPT_HOST sets the address that it listens on",
              error.message);
}

Session::Session(Meeting meeting, const Options& options)
    : options_(options),
      store_(meeting.store),
      tenant_(meeting.tenant),
      trace_(Trace::from_environment(store_->path(""), meeting.claim.attempt, options)),
      sink_(traced(tenant_ ? agent_sink(tenant_, options)
                           : store_sink(store_, meeting.claim.attempt, options),
                   trace_, tenant_ ? Level::kMemory : Level::kStore)),
      mailbox_(std::make_shared<Mailbox>(options.rank)),
      keeper_(std::make_shared<Keeper>(for_the_keeper(options, tenant_ != nullptr), sink_, mailbox_,
                                       tenant_ != nullptr)),
      workers_(std::make_shared<Workers>(thread_count(options.threads))),
      control_(start_control(std::move(meeting), options, mailbox_, keeper_)) {
  options_.all_gather = nullptr;
  if (options.max_overhead > 0) cadence_.emplace(options.max_overhead);
  if (trace_ && tenant_) tenant_->set_witness(std::bind_front(&Trace::commit, trace_));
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
  const Time began = Clock::now();
  const Status status = save.snapshot->fence(*save.workers, streams, began + options_.timeout);
  const Clock::duration stall = Clock::now() - began;
  stalled_ += stall.count();
  if (tenant_) tenant_->count_fence(stall);
  if (trace_) trace_->fence(save.sequence, began);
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

Result<bool> Session::due(Step step) {
  if (!is_ours()) return forked();
  const std::lock_guard lock(calls_);
  CKPT_TRY(check_usable());
  if (!cadence_) return true;
  if (last_due_ && last_due_->first == step) return last_due_->second;
  const Time began = Clock::now();
  if (cadence_->needs_ruling()) {
    CKPT_LET(const wire::RulingT ruling, keeper_->take_ruling());
    cadence_->obey(ruling);
  }
  const bool kept = options_.keep_every > 0 && step % options_.keep_every == 0;
  const Cadence::Answer answer = cadence_->turn(began, Clock::duration(stalled_.exchange(0)), kept);
  if (answer.means) mailbox_->send(*answer.means);
  last_due_ = {step, answer.due};
  stalled_ += (Clock::now() - began).count();
  return answer.due;
}

Sequence Session::next_sequence() {
  ++sequence_;
  if (compares() && sequence_ % static_cast<Sequence>(options_.compare_every) == 0)
    compare_since_ = sequence_;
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
    if (const Status fits = sink_->admit((*plan)->assignment.bytes); !fits)
      return keeper_->own(fits.error());
    admitted_ = true;
  }
  return plan;
}

// Gives no snapshot if the save is skipped.
Result<std::shared_ptr<Snapshot>> Session::prepare(const State& state, const SaveOptions& request,
                                                   wire::OfferT& offer, Booking& booking) {
  if (const Status idle = settle(Clock::now() + options_.timeout); !idle)
    return keeper_->own(idle.error());
  if (offer.step < 0) return keeper_->own({Code::kInvalid, "a step cannot be negative"});
  // Ranks may hear of a lacking level at different times, so this fails the save on all of them.
  for (const std::optional<Level> level : {request.level, request.require}) {
    if (tenant_ && level)
      CKPT_TRY(tenant_->with_ascent([&](auto& ascent) { return ascent.check(*level); }));
  }
  Snapshot::Order order{.streams = {request.streams.begin(), request.streams.end()},
                        .check = options_.check,
                        .fingerprints = options_.incremental};
  CKPT_LET(order.plan, plan(offer.sequence, state));
  if (const Status added = add_values(state, compares(), order); !added)
    return keeper_->own(added.error());

  CKPT_LET(const auto taken, keeper_->take_slot(offer.sequence, offer.must_commit));
  if (!taken) return std::shared_ptr<Snapshot>();
  booking.slot = taken->slot;
  offer.replaced = taken->replaced;
  auto memory = sink_->prepare(booking, order, *workers_);
  if (!memory) return keeper_->own(memory.error());
  if (!*memory) return std::shared_ptr<Snapshot>();
  order.memory = *std::move(memory);
  order.compare = compares() && options_.world_size > 1 && keeper_->compared() < compare_since_;
  order.on_captured = [keeper = keeper_, sequence = offer.sequence, step = offer.step,
                       compared = order.compare, trace = trace_, began = Clock::now()](
                          const Status& status, std::vector<wire::Digest> digests) {
    if (trace) trace->add(Trace::Kind::kCopy, sequence, began);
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
  constexpr Clock::duration kLongestPreparation = std::chrono::hours(24);
  const Time began =
      Clock::now() - std::clamp<Clock::duration>(request.preparation, {}, kLongestPreparation);
  const std::lock_guard lock(calls_);
  const Sequence before = sequence_;
  Result<std::shared_ptr<Receipt>> receipt = make_save(step, state, request, began);
  if (sequence_ == before) return receipt;  // it was refused at once
  const Clock::duration stall = Clock::now() - began;
  stalled_ += stall.count();
  if (tenant_) tenant_->count_save(stall);
  if (trace_) trace_->add(Trace::Kind::kStall, sequence_, began);
  return receipt;
}

Result<std::shared_ptr<Receipt>> Session::make_save(Step step, const State& state,
                                                    const SaveOptions& request, Time began) {
  CKPT_TRY(check_usable());
  CKPT_TRY(check_level(request.level, tenant_ != nullptr));
  CKPT_TRY(check_level(request.require, tenant_ != nullptr));
  const Level ceiling = request.level.value_or(Level::kStore);
  if (request.require > ceiling) return fail(Code::kInvalid, "`require` cannot lie beyond `level`");
  const Sequence sequence = next_sequence();
  keeper_->enter(sequence);
  if (trace_) trace_->begin(sequence, step, began);
  Booking booking{sequence, step, ceiling, request.require};
  // A step that retention would keep for good is not one to skip.
  if (options_.keep_every > 0 && step % options_.keep_every == 0 && ceiling == Level::kStore)
    booking.required = ceiling;
  wire::OfferT offer{
      .sequence = sequence, .step = step, .must_commit = booking.required.has_value()};
  const Result<std::shared_ptr<Snapshot>> prepared = prepare(state, request, offer, booking);
  Status status = prepared ? Status() : prepared.error();
  const std::shared_ptr<Snapshot> snapshot = prepared ? *prepared : nullptr;
  // The offer goes first, so that writing can begin while eager tensors are being copied.
  auto fate = keeper_->offer(std::move(offer), status, booking.slot, snapshot);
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
    std::optional<Error> earlier = ledger.report_until(sequence - 1);
    if (!earlier && tenant_) {
      earlier =
          tenant_->with_ascent([&](auto& ascent) { return ascent.report_until(sequence - 1); });
    }
    if (!earlier) return {};
    return fail(earlier->code, "{}; the save of step {} was made all the same", earlier->message,
                step);
  }));
  return std::make_shared<Receipt>(
      Receipt{weak_from_this(), keeper_, tenant_, std::move(fate), ceiling});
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
  if (tenant_)
    return tenant_->with_ascent([](auto& ascent) { return ascent.reached(Level::kStore); });
  return keeper_->with_ledger([](Ledger& ledger) { return ledger.committed(); });
}

Result<std::optional<Restored>> Session::restore(const Binder& binder,
                                                 const RestoreOptions& request) {
  if (!is_ours()) return forked();
  const std::lock_guard lock(calls_);
  CKPT_TRY(check_usable());
  CKPT_TRY(settle(Clock::now() + options_.timeout));
  CKPT_TRY(keeper_->drain(Time::max()));
  if (tenant_) CKPT_TRY(await_handbacks(*keeper_, *tenant_));
  auto restored = engine::restore(keeper_, options_, store_, tenant_.get(), binder, request);
  if (tenant_) tenant_->begin_training();
  return restored;
}

void Session::write_trace() const {
  if (const Status written = trace_ ? trace_->write() : Status(); !written)
    log_warning("CKPT_TRACE: " + written.error().message);
}

void Session::say_goodbye(Time deadline) {
  mailbox_->send(wire::ByeT());
  const std::lock_guard lock(goodbye_);
  control_.join_until(deadline);
}

Status Session::close_ledger(const Status& drained) {
  return keeper_->with_ledger([&](Ledger& ledger) -> Status {
    if (std::optional<Error> failure = ledger.report_until(sequence_)) return *failure;
    if (!drained) return Error{drained.code(), drained.error().message + ledger.safety_text()};
    const std::shared_ptr<Fate>& last = ledger.newest();
    if (!last || last->committed || last->failure) return {};
    return fail(Code::kSkipped, "the last save, of step {}, was skipped: a rank had no free slot{}",
                last->step, ledger.safety_text());
  });
}

Status Session::close(Time deadline) {
  if (!is_ours()) return {};
  const std::lock_guard lock(calls_);
  if (std::exchange(closed_, true)) return {};
  Status status = settle(Clock::now() + options_.timeout);
  if (status) status = keeper_->drain(deadline);
  status = close_ledger(status);
  if (tenant_) {
    const Status drained = tenant_->drain(deadline);
    const std::optional<Error> earlier =
        tenant_->with_ascent([&](auto& ascent) { return ascent.report_until(sequence_); });
    if (status) status = drained && earlier ? *earlier : drained;
  }
  // Rank 0 also finishes removing old steps, for as long as the caller's deadline allows.
  constexpr std::chrono::seconds kLeastPatience{3};
  say_goodbye(std::clamp(deadline, Clock::now() + kLeastPatience,
                         Clock::now() + kLeastPatience + options_.timeout));
  keeper_->hang_up({Code::kInvalid, "the Checkpointer is closed"});
  keeper_->release();
  sink_->release();
  plans_ = {};
  workers_ = nullptr;
  write_trace();
  return status;
}

Session::Drained Session::drain_newest(Time deadline) {
  if (const Current save = current(); save.snapshot && save.snapshot->awaits_fence())
    fence_quietly(save);
  const auto last = keeper_->with_ledger([](Ledger& ledger) { return ledger.newest(); });
  if (last == nullptr) return {};
  const Status drained = keeper_->drain(deadline);
  std::string problem = keeper_->with_ledger([&](Ledger& ledger) -> std::string {
    if (last->committed) return "";
    return (last->failure ? last->failure->message
            : drained     ? fmt::format("step {} was skipped", last->step)
                          : drained.error().message) +
           ledger.safety_text();
  });
  if (const Status further = tenant_ ? tenant_->drain(deadline) : Status();
      !further && problem.empty())
    problem = further.error().message;
  return {last, std::move(problem)};
}

void Session::log_drain(const Drained& drained) {
  const std::string prefix = fmt::format("SIGTERM: {}", printable(store_->path("")));
  if (!drained.last) return log_info(prefix + ": nothing was saved since it was opened");
  if (!drained.problem.empty()) return log_warning(fmt::format("{}: {}", prefix, drained.problem));
  if (!tenant_ || committed() == drained.last->committed)
    return log_info(fmt::format("{}: step {} is durable", prefix, committed().value_or(0)));
  log_info(prefix + ": the last save has gone as far as it may" +
           tenant_->with_ascent(std::mem_fn(&sidecar::Ascent::safety_text)));
}

void Session::drain(Time since, bool ending) {
  constexpr Millis kStragglerPatience{2000};
  const Time deadline = since + options_.drain_timeout;
  // Later saves would commit in memory, and the last of them be half overwritten at the end.
  const bool stops_saving = ending && tenant_;
  if (stops_saving) keeper_->begin_ending();
  Drained drained = drain_newest(deadline);
  if (stops_saving) {
    keeper_->end_saving(Clock::now() + kStragglerPatience, deadline);
    if (keeper_->with_ledger([&](Ledger& ledger) { return ledger.newest() != drained.last; }))
      drained = drain_newest(deadline);
  }
  log_drain(drained);
  write_trace();
  if (ending)
    say_goodbye(
        std::max(Clock::now() + Millis(200), std::min(deadline, Clock::now() + Millis(2500))));
}

}  // namespace ckpt::engine
