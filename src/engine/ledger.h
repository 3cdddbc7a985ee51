// What became of a rank's saves, and which failures its caller has been told of. Pure.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "engine/effects.h"

namespace ckpt::engine {

// One save's record, shared with its ticket.
struct Fate {
  Sequence sequence = 0;
  Step step = 0;
  bool skipped = false;
  std::optional<Step> committed;  // this step, or the first later one that committed
  std::optional<Error> failure;
};

class Ledger {
 public:
  // `place` says where a committed step is safe.
  explicit Ledger(const char* place = "in the store") : place_(place) {}

  std::shared_ptr<Fate> open(Sequence sequence, Step step);
  void skip(Sequence sequence);
  void commit(Sequence sequence, Step step);
  // The first reason stands. It may come before this rank has made the save.
  void fail(Sequence sequence, Step step, const Error& error);
  void exhaust(Sequence sequence) { exhausted_ = sequence; }
  // Nothing more will be heard.
  void end(const Error& reason);

  // Nothing while it is still open. A failure that this returns counts as reported.
  std::optional<Result<Step>> outcome(const Fate& fate);
  // Likewise for the save's own failure.
  std::optional<Error> report(Sequence sequence);
  // Likewise for all saves up to `last`, in one error.
  std::optional<Error> report_until(Sequence last);

  [[nodiscard]] bool is_dead(Sequence sequence) const;
  // Whether none of the saves so far can still commit.
  [[nodiscard]] bool is_exhausted() const { return ended_ || exhausted_ >= newest_->sequence; }
  [[nodiscard]] const std::shared_ptr<Fate>& newest() const { return newest_; }
  [[nodiscard]] std::optional<Step> committed() const { return committed_; }
  // "; step 10 is safe in the store", for the end of a message.
  [[nodiscard]] std::string safety_text() const;

 private:
  struct Failure {
    Error error;
    bool reported = false;
  };
  [[nodiscard]] std::shared_ptr<Fate> find(Sequence sequence) const;

  const char* place_;
  std::map<Sequence, std::weak_ptr<Fate>> open_;  // those not yet committed
  std::size_t prune_at_ = 0;
  std::shared_ptr<Fate> newest_;
  std::map<Sequence, Failure> failures_;
  std::optional<Step> committed_;
  Sequence exhausted_ = 0;
  std::optional<Error> ended_;
};

}  // namespace ckpt::engine
