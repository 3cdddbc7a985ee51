// One rank's side of the protocol: whom it follows, and what becomes of its vote.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "catchup/digester.h"
#include "replica/messages.h"

namespace ckpt::replica {

enum class Verdict : std::uint8_t { kOpen, kCommitted, kLost };

// What a rank knows at one moment.
struct Sight {
  std::shared_ptr<const quorum::ViewT> view = std::make_shared<quorum::ViewT>();
  // The first view of the epoch in which it last had a seat, which names the members.
  std::shared_ptr<const quorum::ViewT> seating = view;
  Mark mark;
  Step final_step = 0;               // the last of its own that is known to be
  Verdict verdict = Verdict::kLost;  // on its last vote

  [[nodiscard]] bool is_seated() const { return view->seat >= 0 && view->epoch == seating->epoch; }
  // Whether it has the run's state, and is not being left behind.
  [[nodiscard]] bool is_current() const {
    return mark && mark == view->head && (view->epoch == 0 || is_seated());
  }
};

// Same events, same state. No I/O, clocks or threads.
class Member {
 public:
  Member() { stance_.untouched = true; }

  // False if a later leader of that realm has been heard of.
  bool follow(std::uint64_t realm, std::uint64_t term);
  void receive(quorum::ViewT view);

  // It holds the mean gradients of that step. Too late a vote is lost at once.
  void vote(const Mark& step, catchup::Digests digests, bool last);
  // Its state is now this, or in no history.
  void stand_at(const Mark& mark);
  // Its state is now that of the snapshot that it follows.
  void note_load() { say().loaded = stance_.unproven = true; }
  // Its state is now the first of a history.
  void found(const Mark& first);
  // For what the machine only passes on.
  quorum::StanceT& say() {
    urgent_ = true;
    return stance_;
  }

  [[nodiscard]] const Sight& sight() const { return sight_; }
  [[nodiscard]] const quorum::StanceT& stance() const { return stance_; }
  // Whether the leader should not have to wait for the next heartbeat.
  [[nodiscard]] bool has_news() const {
    return urgent_ || (sight_.view->wants_mark && told_ != stance_.mark);
  }
  void told() {
    urgent_ = false;
    told_ = stance_.mark;
  }

 private:
  void settle_vote(const quorum::ViewT& view);

  std::map<std::uint64_t, std::uint64_t> terms_;  // the highest of each realm
  quorum::StanceT stance_;
  Sight sight_;
  catchup::Digests digests_;
  bool urgent_ = true;
  Mark told_;
};

}  // namespace ckpt::replica
