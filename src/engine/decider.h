// The commit state machine: it names the generation that goes to the store next, and says when
// one is committed. docs/architecture.md tabulates it.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "base/thread.h"
#include "engine/agreement.h"
#include "engine/effects.h"
#include "engine/planning.h"

namespace ckpt::engine {

struct Received {
  int rank = 0;
  net::Message message;
};
struct Lost {  // its connection broke
  int rank = 0;
};
struct Published {
  Status status;
};
struct Tick {};
using Event = std::variant<Received, Lost, Published, Tick>;

struct DeciderConfig {
  int world_size = 1;
  std::uint64_t attempt = 1;
  Millis timeout{0};
  Millis store_interval{0};
};

// Same events and times, same effects. No I/O, clocks or threads. Each rank's messages must
// arrive in order. A commit is announced only after its Published event.
class Decider {
 public:
  explicit Decider(const DeciderConfig& config);

  [[nodiscard]] Effects advance(const Event& event, Time now);

 private:
  // What is known of one save, across the ranks.
  struct Round {
    Step step = 0;
    int first_rank = 0;
    Time since;
    bool must_commit = false;
    bool awaits_fence = false;
    bool gone = false;     // some rank has no slot for it
    bool skipped = false;  // some rank never had one, and so compared nothing
    int comparers = 0;     // ranks that hashed their replicated tensors
    int offers = 0;
    int captures = 0;
    std::shared_ptr<const layout::Layout> layout;                     // once all have offered
    std::unordered_map<std::uint64_t, std::pair<Hash, int>> digests;  // the first, and its rank
  };
  enum class Phase : std::uint8_t { kIdle, kPinning, kWriting, kPublishing };
  struct Target {
    Phase phase = Phase::kIdle;
    Sequence sequence = 0;
    Step step = 0;
    Time since;
    std::vector<bool> answered;  // in this phase
    int answers = 0;
    std::vector<codec::PartRecord> parts;
  };

  void on(const Received& event);
  void on(const Lost& event);
  void on(const Published& event);
  void on(const Tick& event);
  void on(int rank, const wire::DescribeT& message);
  void on(int rank, const wire::OfferT& message);
  void on(int rank, const wire::CapturedT& message);
  void on(int rank, const wire::PinnedT& message);
  void on(int rank, const wire::WrittenT& message);
  void on(int rank, const wire::WantT& message);
  void on(int rank, const wire::ProgressT& message);
  void on(int rank, const wire::VoteT& message);
  void on(int rank, const wire::ByeT& message);
  template <typename Other>
  void on(int /*rank*/, const Other& /*message*/) {}

  void steer();
  [[nodiscard]] Sequence choose() const;
  void announce_exhaustion();
  void enter(Phase phase);
  bool answer(int rank);
  void lose_slot(int rank, Sequence sequence);
  void lose_rank(const Error& error);
  void abandon(Sequence sequence, const Error& error);
  void expire_rounds(Time cutoff);
  void expire_target();
  [[nodiscard]] bool is_being_stored(Sequence sequence) const;
  void send(int rank, net::Message message) { out_.emplace_back(Send{rank, std::move(message)}); }

  DeciderConfig config_;
  Planning planning_;
  Agreement agreement_;
  std::map<Sequence, Round> rounds_;  // those that may still commit, or still have to be compared
  std::vector<Sequence> offered_;     // by rank
  std::vector<Sequence> captured_;
  Sequence newest_ = 0;  // that any rank has offered
  Time newest_since_;
  Sequence committed_ = 0;
  Sequence wanted_ = 0;
  Sequence exhausted_ = 0;
  Target target_;
  std::uint64_t ballot_ = 0;
  int misses_ = 0;  // targets in a row that a rank had already replaced
  std::optional<Time> last_write_;
  Time last_progress_;
  std::optional<Error> suspect_;  // replicas differed, and no comparison has passed since
  Sequence suspect_since_ = 0;
  std::optional<Error> broken_;  // a rank is gone, so nothing more can commit

  Time now_;  // these two last for one call
  Effects out_;
};

}  // namespace ckpt::engine
