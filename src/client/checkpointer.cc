#include "ckpt/checkpointer.h"

#include <fstream>

#include "base/log.h"
#include "client/sigterm.h"
#include "engine/prospects.h"
#include "engine/session.h"
#include "engine/state_binding.h"
#include "sidecar/tenant.h"

namespace ckpt {
namespace {

Time deadline_after(std::optional<Millis> timeout) {
  constexpr Millis kCentury = std::chrono::hours(24 * 36500);
  return timeout && *timeout < kCentury ? Clock::now() + *timeout : Time::max();
}

// So that `ckpt drill` knows where the command that it wraps has resumed, and whether it was told
// of a loss.
void tell_drill(const Restored& restored) {
  const char* path = std::getenv("CKPT_DRILL_JOURNAL");
  if (path == nullptr) return;
  const bool lost = std::ranges::any_of(restored.warnings, [](const std::string& warning) {
    return warning.find(engine::kLostToAgents) != std::string::npos;
  });
  std::ofstream(path, std::ios::app)
      << fmt::format("{} {} {:d}\n", restored.step, static_cast<int>(restored.level), lost);
}

}  // namespace

const char* version() { return CKPT_VERSION; }

Ticket::Ticket(std::shared_ptr<engine::Receipt> receipt) : receipt_(std::move(receipt)) {}

Step Ticket::step() const { return receipt_->fate->step; }

bool Ticket::skipped() const {
  return receipt_->keeper->with_ledger(
      [&](engine::Ledger& /*ledger*/) { return receipt_->fate->skipped; });
}

Result<std::optional<Step>> Ticket::poll(Level level, Millis timeout) const {
  return receipt_->wait(level, deadline_after(timeout));
}

Result<Step> Ticket::wait(Level level, std::optional<Millis> timeout) const {
  CKPT_LET(const std::optional<Step> committed, receipt_->wait(level, deadline_after(timeout)));
  if (committed) return *committed;
  const auto reason = [&](sidecar::Ascent& ascent) { return ": " + ascent.waiting_text(level); };
  return fail(
      Code::kTimeout, "step {} was not committed in time, and may yet be{}", step(),
      receipt_->tenant && level > Level::kMemory ? receipt_->tenant->with_ascent(reason) : "");
}

Result<Checkpointer> Checkpointer::open(const std::string& root, const Options& options) {
  CKPT_LET(std::shared_ptr<engine::Session> session, engine::Session::open(root, options));
  if (options.drain_timeout > Millis(0)) client::watch_sigterm(session);
  return Checkpointer(std::move(session));
}

Checkpointer::Checkpointer(std::shared_ptr<engine::Session> session)
    : session_(std::move(session)) {}

Checkpointer::Checkpointer(Checkpointer&&) noexcept = default;

Checkpointer& Checkpointer::operator=(Checkpointer&& other) noexcept {
  const Checkpointer before(std::exchange(session_, std::move(other.session_)));
  return *this;
}

Checkpointer::~Checkpointer() {
  if (!session_) return;
  if (!session_->is_ours()) {
    // Its threads are the parent's, so tearing it down here would wait for them.
    std::ignore = std::make_unique<std::shared_ptr<engine::Session>>(std::move(session_)).release();
  } else if (const Status status = close(); !status) {
    log_warning(status.error().message);
  }
}

Result<bool> Checkpointer::due(Step step) {
  Result<bool> answer = session_->due(step);
  if (!answer) client::stay_if_ending();
  return answer;
}

Result<Ticket> Checkpointer::save(Step step, const State& state, const SaveOptions& options) {
  Result<std::shared_ptr<engine::Receipt>> receipt = session_->save(step, state, options);
  if (receipt) return Ticket(*std::move(receipt));
  client::stay_if_ending();
  return receipt.error();
}

void Checkpointer::abandon(Step step, const std::string& reason) {
  session_->abandon(step, reason);
}

Status Checkpointer::fence(std::span<const Stream> streams) { return session_->fence(streams); }

Result<std::optional<Restored>> Checkpointer::restore(const Binder& binder,
                                                      const RestoreOptions& options) {
  Result<std::optional<Restored>> restored = session_->restore(binder, options);
  if (restored && *restored && options.source.empty()) tell_drill(**restored);
  return restored;
}

Result<std::optional<Restored>> Checkpointer::restore(State& state, const RestoreOptions& options) {
  engine::StateBinding binding(state);
  const auto bind = [&](const Source& source) {
    return binding.bind(source, session_->world_size());
  };
  CKPT_LET(std::optional<Restored> restored, restore(bind, options));
  if (!restored) return restored;
  binding.apply();
  for (const std::string& warning : restored->warnings) log_warning(warning);
  return restored;
}

std::optional<Step> Checkpointer::committed() const { return session_->committed(); }

Status Checkpointer::close(std::optional<Millis> timeout) {
  Status status = session_->close(deadline_after(timeout));
  client::unwatch_sigterm(*session_);
  return status;
}

}  // namespace ckpt
