// The decider and the ranks' slot books, under seeded orders of every message and action.
#include <algorithm>
#include <deque>

#include "engine/decider.h"
#include "engine/slot_book.h"
#include "support/support.h"

namespace ckpt::test {
namespace {

using namespace engine;

constexpr Sequence kSaves = 30;

void require(bool condition, const char* promise) {
  if (!condition) throw std::runtime_error(std::string("broken: ") + promise);
}

// Each of these happens at its own random rate on each rank.
enum class Action : std::uint8_t { kTrain, kSend, kReceive, kWrite, kPublish };
constexpr int kActions = 5;

// Uses its book as a Keeper does.
struct Trainer {
  explicit Trainer(int slots) : book(slots), contents(slots) {}

  SlotBook book;
  std::vector<Sequence> contents;  // by slot
  std::deque<net::Message> outgoing;
  std::deque<net::Message> incoming;
  Sequence offered = 0;
  Sequence captured = 0;
  Sequence committed = 0;
  bool wants_last = false;
  std::optional<SlotBook::Taken> taken;
  std::optional<std::size_t> writing;
  Sequence write_of = 0;
  std::set<Sequence> written;
};

class Simulation {
 public:
  explicit Simulation(unsigned seed)
      : random_(seed),
        count_(static_cast<int>(between(random_, 1, 4))),
        decider_({count_, 1, std::chrono::hours(1000), Millis(seed % 4 == 0 ? 200 : 0)}),
        trainers_(count_, Trainer(static_cast<int>(between(random_, 2, 4)))) {
    for (Sequence sequence = 1; sequence <= kSaves; ++sequence) {
      if (seed % 2 == 1 && between(random_, 0, 4) == 0) required_.insert(sequence);
    }
    for (int rank = 0; rank < count_; ++rank) {
      trainers_[rank].outgoing.emplace_back(
          wire::DescribeT{.sequence = 1, .holdings = net::encode(layout::Holdings())});
      for (int action = 0; action < kActions; ++action) {
        lottery_.insert(lottery_.end(), 1U << between(random_, 0, 3),
                        {rank, static_cast<Action>(action)});
      }
    }
  }

  // Gives the saves that committed.
  std::set<Sequence> run() {
    const auto is_done = [](const Trainer& trainer) { return trainer.committed == kSaves; };
    for (int turn = 0; !std::ranges::all_of(trainers_, is_done); ++turn) {
      require(turn < 200'000, "the last save commits");
      now_ += Millis(1);
      const auto [rank, action] = lottery_[random_() % lottery_.size()];
      act(rank, action);
      if (turn % 100 == 0) decide(Tick());
    }
    require(std::ranges::includes(published_, required_), "required saves commit");
    return published_;
  }

 private:
  void act(int rank, Action action) {
    Trainer& trainer = trainers_[rank];
    if (action == Action::kTrain) {
      train(trainer);
    } else if (action == Action::kSend && !trainer.outgoing.empty()) {
      decide(Received{rank, trainer.outgoing.front()});
      trainer.outgoing.pop_front();
    } else if (action == Action::kReceive && !trainer.incoming.empty()) {
      receive(trainer, trainer.incoming.front());
      trainer.incoming.pop_front();
    } else if (action == Action::kWrite && trainer.writing) {
      require(trainer.contents[*trainer.writing] == trainer.write_of,
              "a slot stays as it is while it is written");
      trainer.book.end_write(*trainer.writing);
      trainer.writing.reset();
      trainer.written.insert(trainer.write_of);
      trainer.outgoing.emplace_back(wire::WrittenT{.sequence = trainer.write_of});
    } else if (action == Action::kPublish && std::exchange(publishing_, false)) {
      decide(Published());
    }
  }

  // A save takes three turns: a slot, the offer, the end of the copy.
  void train(Trainer& trainer) const {
    const Sequence next = trainer.offered + 1;
    const bool must_commit = required_.contains(next);
    if (trainer.captured < trainer.offered) {
      trainer.outgoing.emplace_back(wire::CapturedT{.sequence = ++trainer.captured});
    } else if (next > kSaves) {
      if (!std::exchange(trainer.wants_last, true)) {
        trainer.outgoing.emplace_back(wire::WantT{.sequence = kSaves});
      }
    } else if (!trainer.taken) {
      trainer.taken = trainer.book.take(must_commit);
      require(trainer.taken || must_commit, "an ordinary save gets a slot");
      if (trainer.taken) trainer.contents[trainer.taken->slot] = next;
    } else {
      const SlotBook::Taken taken = *trainer.taken;
      trainer.taken.reset();
      trainer.offered = next;
      trainer.outgoing.emplace_back(wire::OfferT{.sequence = next,
                                                 .step = static_cast<Step>(next),
                                                 .stored = true,
                                                 .must_commit = must_commit,
                                                 .replaced = taken.replaced});
      if (const auto answer = trainer.book.fill(next, taken.slot, must_commit)) {
        trainer.outgoing.emplace_back(*answer);
      }
    }
  }

  void receive(Trainer& trainer, const net::Message& message) const {
    require(!std::holds_alternative<wire::FailedT>(message), "no save fails without a fault");
    if (const auto* pin = std::get_if<wire::PinT>(&message)) {
      if (const auto answer = trainer.book.pin(*pin)) trainer.outgoing.emplace_back(*answer);
    } else if (const auto* write = std::get_if<wire::WriteT>(&message)) {
      require(!trainer.writing, "one write at a time");
      trainer.writing = trainer.book.start_write(write->sequence);
      trainer.write_of = write->sequence;
      require(trainer.writing.has_value(), "a pinned save is still there");
    } else if (const auto* commit = std::get_if<wire::CommittedT>(&message)) {
      require(published_.contains(commit->sequence), "only a published save is announced");
      trainer.committed = commit->sequence;
      trainer.book.drop(0, commit->sequence);
    } else if (const auto* exhausted = std::get_if<wire::ExhaustedT>(&message)) {
      trainer.book.drop(0, exhausted->sequence);
    }
  }

  void decide(const Event& event) {
    for (const Effect& effect : decider_.advance(event, now_)) {
      if (const auto* send = std::get_if<Send>(&effect)) {
        for (int rank = 0; rank < count_; ++rank) {
          if (send->rank == kEveryone || send->rank == rank)
            trainers_[rank].incoming.push_back(send->message);
        }
        continue;
      }
      const Sequence sequence = std::get<Publish>(effect).id.generation.sequence;
      require(!std::exchange(publishing_, true), "one manifest at a time");
      require(published_.empty() || *published_.rbegin() < sequence, "commits are in order");
      for (const Trainer& trainer : trainers_) {
        require(trainer.written.contains(sequence) && trainer.captured >= sequence,
                "every rank has written what commits");
      }
      published_.insert(sequence);
    }
  }

  std::mt19937 random_;
  int count_;
  Decider decider_;
  std::vector<Trainer> trainers_;
  std::vector<std::pair<int, Action>> lottery_;
  std::set<Sequence> required_;
  std::set<Sequence> published_;
  bool publishing_ = false;
  Time now_;
};

TEST(Simulation, WholeSavesCommitInOrderAndTheLastAndTheRequiredAlwaysDo) {
  constexpr unsigned kSeeds = 400;
  std::size_t commits = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    ASSERT_NO_THROW(commits += Simulation(seed).run().size()) << "seed " << seed;
  }
  // The runs both skipped saves and committed some before the last.
  EXPECT_GT(commits, 2 * kSeeds);
  EXPECT_LT(commits, kSaves * kSeeds);
}

std::size_t save(SlotBook& book, Sequence sequence) {
  const std::size_t slot = must(book.take(false)).slot;
  book.fill(sequence, slot, false);
  return slot;
}

TEST(SlotBook, ANewSaveReplacesTheOldestThatIsNotPinned) {
  SlotBook book(3);
  for (const Sequence sequence : {1, 2, 3}) save(book, sequence);
  EXPECT_TRUE(must(book.pin({.ballot = 1, .sequence = 1})).held);
  EXPECT_EQ(must(book.take(false)).replaced, 2U);
}

TEST(SlotBook, APinBetweenTakeAndFillLeavesASlotFree) {
  SlotBook book(2);
  save(book, 1);
  const std::size_t slot = must(book.take(true)).slot;
  book.pin({.ballot = 1, .sequence = 1});
  book.fill(2, slot, true);
  EXPECT_TRUE(book.take(false));
}

TEST(SlotBook, ACancelledWriteKeepsItsSlotUntilItEnds) {
  SlotBook book(2);
  const std::size_t slot = save(book, 1);
  EXPECT_EQ(book.start_write(1), slot);
  EXPECT_EQ(book.drop(1, 1), slot);
  EXPECT_NE(save(book, 2), slot);
  EXPECT_NE(save(book, 3), slot);
  book.end_write(slot);
  EXPECT_EQ(save(book, 4), slot);
}

}  // namespace
}  // namespace ckpt::test
