// Each transition and timeout of the commit protocol, as a transcript of the decider's effects.
#include "engine/decider.h"

#include "support/support.h"

namespace ckpt::test {
namespace {

using namespace engine;

constexpr Millis kTimeout{10'000};
constexpr Millis kPastTimeout = kTimeout + Millis(1);

// Two ranks that have their plan for save 1. Save n is of step 10n.
class Deciding : public testing::Test {
 protected:
  void SetUp() override { start(Millis(0)); }

  void start(Millis store_interval, int ranks = 2) {
    decider_ = Decider({ranks, 1, kTimeout, store_interval});
    for (int rank = 1; rank < ranks; ++rank) ASSERT_EQ(describe(rank, 1), "");
    ASSERT_TRUE(contains(describe(0, 1), {"Assign 1; Assign 1"}));
  }

  std::string happen(const Event& event) {
    std::string text;
    for (const Effect& effect : decider_.advance(event, now_)) {
      text += (text.empty() ? "" : "; ") + note(effect);
    }
    return text;
  }
  std::string from(int rank, net::Message message) {
    return happen(Received{rank, std::move(message)});
  }
  std::string from_both(const net::Message& message) {
    const std::string first = from(0, message);
    const std::string second = from(1, message);
    return first + (first.empty() || second.empty() ? "" : "; ") + second;
  }
  std::string after(Millis time) {
    now_ += time;
    return happen(Tick());
  }
  std::string describe(int rank, Sequence sequence) {
    return from(rank,
                wire::DescribeT{.sequence = sequence, .holdings = net::encode(layout::Holdings())});
  }

  static wire::OfferT offer(Sequence sequence, Sequence replaced = 0, bool must_commit = false) {
    return {.sequence = sequence,
            .step = static_cast<Step>(10 * sequence),
            .stored = true,
            .must_commit = must_commit,
            .replaced = replaced};
  }
  static wire::CapturedT captured(Sequence sequence) { return {.sequence = sequence}; }
  static wire::CapturedT hashed(Sequence sequence, std::uint64_t hash) {
    return {.sequence = sequence, .digests = {{7, hash, 0}}, .compared = true};
  }
  static wire::WrittenT written(Sequence sequence) { return {.sequence = sequence}; }
  [[nodiscard]] wire::PinnedT pinned(bool held = true) const {
    return {.ballot = ballot_, .held = held};
  }

  std::string save(Sequence sequence, Sequence replaced = 0, bool must_commit = false) {
    const std::string text = from_both(offer(sequence, replaced, must_commit));
    return text + from_both(captured(sequence));
  }
  void start_writing_save_1() {
    ASSERT_EQ(save(1), "Pin 1");
    ASSERT_EQ(from_both(pinned()), "Write 1");
  }
  std::string finish_writing(Sequence sequence) {
    EXPECT_EQ(from_both(written(sequence)), "Publish " + std::to_string(sequence));
    return happen(Published());
  }
  [[nodiscard]] const Status& failure() const { return failure_; }  // the last one sent

 private:
  std::string note(const Effect& effect) {
    if (const auto* publish = std::get_if<Publish>(&effect)) {
      EXPECT_NE(publish->layout, nullptr);
      EXPECT_EQ(publish->parts.size(), 2U);
      return "Publish " + std::to_string(publish->id.generation.sequence);
    }
    if (const auto* discard = std::get_if<Discard>(&effect)) {
      return "Discard " + std::to_string(discard->generation.sequence);
    }
    const net::Message& message = std::get<Send>(effect).message;
    if (const auto* pin = std::get_if<wire::PinT>(&message)) {
      ballot_ = pin->ballot;
      return "Pin " + std::to_string(pin->sequence);
    }
    if (const auto* assign = std::get_if<wire::AssignT>(&message)) {
      failure_ = net::status_of(*assign);
      return (failure_ ? "Assign " : "Refuse ") + std::to_string(assign->sequence);
    }
    if (const auto* failed = std::get_if<wire::FailedT>(&message)) {
      failure_ = net::status_of(*failed);
      return "Failed " + std::to_string(failed->sequence);
    }
    if (const auto* verdict = std::get_if<wire::VerdictT>(&message)) {
      if (verdict->code == 0) return "Agreed";
      failure_ = Error{static_cast<Code>(verdict->code), list_text(verdict->problems)};
      return "Refused";
    }
    return plain<wire::WriteT>("Write ", message) + plain<wire::ComparedT>("Compared ", message) +
           plain<wire::CommittedT>("Committed ", message) +
           plain<wire::ExhaustedT>("Exhausted ", message) +
           (std::holds_alternative<wire::ReplanT>(message) ? "Replan" : "");
  }
  template <typename Message>
  static std::string plain(const char* name, const net::Message& message) {
    const auto* held = std::get_if<Message>(&message);
    return held == nullptr ? "" : name + std::to_string(held->sequence);
  }

  Decider decider_{DeciderConfig()};
  Time now_ = Time() + std::chrono::hours(1);
  std::uint64_t ballot_ = 0;
  Status failure_;
};

TEST_F(Deciding, ACommitNeedsEveryRanksPinWriteAndCaptureAndThenTheManifest) {
  EXPECT_EQ(from(0, offer(1)), "Pin 1");
  EXPECT_EQ(from(0, pinned()), "");
  EXPECT_EQ(from(0, pinned()), "");
  EXPECT_EQ(from(1, offer(1)), "");
  EXPECT_EQ(from(1, pinned()), "Write 1");
  EXPECT_EQ(from_both(written(1)), "");
  EXPECT_EQ(from(0, captured(1)), "");
  EXPECT_EQ(from(1, captured(1)), "Publish 1");
  EXPECT_EQ(after(Millis(100)), "");
  EXPECT_EQ(happen(Published()), "Committed 1");
  EXPECT_EQ(after(kPastTimeout), "");
}

TEST_F(Deciding, ASlowStoreSkipsToTheNewestSaveThatAllRanksHave) {
  start_writing_save_1();
  EXPECT_EQ(save(2), "");
  EXPECT_EQ(save(3), "");
  EXPECT_EQ(from(0, offer(4, 2)), "");
  EXPECT_EQ(finish_writing(1), "Committed 1; Pin 3");
}

TEST_F(Deciding, ARequiredSaveGoesBeforeNewerOnes) {
  start_writing_save_1();
  EXPECT_EQ(save(2, 0, true), "");
  EXPECT_EQ(save(3), "");
  EXPECT_EQ(finish_writing(1), "Committed 1; Pin 2");
  EXPECT_EQ(from_both(pinned()), "Write 2");
  EXPECT_EQ(finish_writing(2), "Committed 2; Pin 3");
}

TEST_F(Deciding, AnAnswerToAnEarlierPinDoesNotCount) {
  EXPECT_EQ(save(1), "Pin 1");
  const wire::PinnedT stale = pinned();
  EXPECT_EQ(save(2, 1), "Pin 2");
  EXPECT_EQ(from_both(stale), "");
  EXPECT_EQ(from_both(pinned()), "Write 2");
}

TEST_F(Deciding, ItAimsAheadOfRanksThatOutrunItUntilTheyPauseOrWait) {
  for (const bool waits : {false, true}) {
    start(Millis(0));
    EXPECT_EQ(save(1), "Pin 1");
    EXPECT_EQ(save(2, 1), "Pin 2");
    EXPECT_EQ(save(3, 2), "Pin 4");
    EXPECT_EQ(waits ? from(1, wire::WantT{.sequence = 3}) : after(Millis(2000)), "Pin 3");
  }
}

TEST_F(Deciding, TheStoreIntervalDelaysASaveUnlessItIsWantedOrRequired) {
  start(Millis(5000));
  start_writing_save_1();
  EXPECT_EQ(finish_writing(1), "Committed 1");
  EXPECT_EQ(save(2), "");
  EXPECT_EQ(after(Millis(4999)), "");
  EXPECT_EQ(after(Millis(1)), "Pin 2");
  EXPECT_EQ(from_both(pinned()), "Write 2");
  EXPECT_EQ(finish_writing(2), "Committed 2");
  EXPECT_EQ(save(3), "");
  EXPECT_EQ(from(1, wire::WantT{.sequence = 3}), "Pin 3");
  EXPECT_EQ(from_both(pinned()), "Write 3");
  EXPECT_EQ(finish_writing(3), "Committed 3");
  EXPECT_EQ(save(4, 0, true), "Pin 4");
}

TEST_F(Deciding, AFailedWriteCostsThatGenerationOnly) {
  start_writing_save_1();
  EXPECT_EQ(save(2), "");
  EXPECT_EQ(from(1, net::with_status(written(1), Error{Code::kIo, "disk full"})),
            "Failed 1; Discard 1; Pin 2");
  EXPECT_TRUE(fails(failure(), Code::kIo, {"disk full"}));
  EXPECT_EQ(from_both(pinned()), "Write 2");
  EXPECT_EQ(from(0, written(1)), "");
  EXPECT_EQ(from(1, written(2)), "");
  EXPECT_EQ(from(0, written(2)), "Publish 2");
}

TEST_F(Deciding, AFailedManifestIsNeverAnnouncedAsACommit) {
  start_writing_save_1();
  EXPECT_EQ(from_both(written(1)), "Publish 1");
  EXPECT_EQ(happen(Published{Error{Code::kIo, "no sync"}}), "Failed 1; Exhausted 1");
}

TEST_F(Deciding, ASaveThatARankCannotHoldIsPassedOverOrFailsIfRequired) {
  EXPECT_EQ(save(1), "Pin 1");
  EXPECT_EQ(from(1, pinned(false)), "Pin 0; Exhausted 1");
  start(Millis(0));
  EXPECT_EQ(from(0, offer(1, 0, true)), "Pin 1");
  EXPECT_EQ(from(1, wire::OfferT{.sequence = 1, .step = 10}), "Failed 1; Pin 0; Exhausted 1");
  EXPECT_TRUE(fails(failure(), Code::kSkipped, {"rank 1"}));
}

TEST_F(Deciding, NothingCommitsAfterAMismatchUntilAllRanksHaveCompared) {
  EXPECT_EQ(from_both(offer(1)), "Pin 1");
  EXPECT_EQ(from(0, hashed(1, 5)), "");
  EXPECT_TRUE(contains(from(1, hashed(1, 6)), {"Replan", "Failed 1"}));
  // The news reaches the ranks at different saves.
  from_both(offer(2));
  EXPECT_TRUE(contains(from_both(captured(2)), {"Failed 2"}));
  from_both(offer(3));
  const std::string one_hashed = from(0, hashed(3, 5));
  EXPECT_TRUE(contains(one_hashed + from(1, captured(3)), {"Failed 3"}));
  EXPECT_TRUE(fails(failure(), Code::kMismatch));
  EXPECT_EQ(from_both(offer(4)), "Pin 4");
  EXPECT_EQ(from_both(hashed(4, 5)), "Compared 4");
  EXPECT_EQ(save(5), "");
}

TEST_F(Deciding, ASaveFromBeforeAMismatchCommitsButDoesNotClearIt) {
  start(Millis(0), 3);
  from_both(offer(1));
  from_both(hashed(1, 5));
  from_both(offer(2));
  from(0, hashed(2, 5));
  EXPECT_TRUE(contains(from(1, hashed(2, 6)), {"Failed 2"}));
  // Only now does the third rank reach the first save.
  from(2, offer(1));
  EXPECT_EQ(from(2, hashed(1, 5)), "");
  from_both(pinned());
  EXPECT_EQ(from(2, pinned()), "Write 1");
  from(2, offer(2));
  from(2, hashed(2, 5));
  from_both(offer(3));
  from_both(captured(3));
  from(2, offer(3));
  EXPECT_EQ(from(2, captured(3)), "Failed 3");
}

TEST_F(Deciding, ALostRankFailsAllThatIsOpenAndAllThatFollows) {
  start_writing_save_1();
  EXPECT_EQ(describe(0, 2), "");
  EXPECT_EQ(happen(Lost{1}), "Refuse 2; Failed 1; Discard 1; Exhausted 1");
  EXPECT_EQ(from(0, offer(2)), "Failed 2; Exhausted 2");
  EXPECT_EQ(from(0, wire::VoteT{.round = 1}), "Refused");
  EXPECT_TRUE(fails(failure(), Code::kPeerLost, {"rank 1"}));
}

TEST_F(Deciding, ALostRankDoesNotStopAStepWhosePartsAreWritten) {
  start_writing_save_1();
  EXPECT_EQ(from_both(written(1)), "Publish 1");
  EXPECT_EQ(happen(Lost{1}), "");
  EXPECT_EQ(happen(Published()), "Committed 1");
}

TEST_F(Deciding, ARankThatDoesNotSaveIsNamedAtTheTimeout) {
  EXPECT_EQ(from(0, offer(1)), "Pin 1");
  EXPECT_EQ(describe(0, 2), "");
  EXPECT_EQ(after(kTimeout), "");
  EXPECT_EQ(after(Millis(1)), "Refuse 2; Failed 1; Pin 0; Exhausted 1");
  EXPECT_TRUE(fails(failure(), Code::kTimeout, {"rank 1", "call save"}));
}

TEST_F(Deciding, ARankThatDoesNotFinishCopyingIsNamedAtTheTimeout) {
  EXPECT_EQ(from_both(offer(1)), "Pin 1");
  EXPECT_EQ(from(1, captured(1)), "");
  EXPECT_EQ(after(kPastTimeout), "Failed 1; Pin 0; Exhausted 1");
  EXPECT_TRUE(fails(failure(), Code::kTimeout, {"rank 0", "finish copying"}));
}

TEST_F(Deciding, TrainersMayTakeAnyTimeToReachTheirFence) {
  wire::OfferT checked = offer(1);
  checked.awaits_fence = true;
  EXPECT_EQ(from_both(checked), "Pin 1");
  EXPECT_EQ(from_both(pinned()), "Write 1");
  EXPECT_EQ(from_both(written(1)), "");
  EXPECT_EQ(after(5 * kTimeout), "");
  EXPECT_EQ(from_both(captured(1)), "Publish 1");
}

TEST_F(Deciding, AWriteTimesOutOnlyOnceItStopsMoving) {
  start_writing_save_1();
  EXPECT_EQ(from(0, written(1)), "");
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(after(kTimeout / 2), "");
    EXPECT_EQ(from(1, wire::ProgressT()), "");
  }
  EXPECT_EQ(after(kPastTimeout), "Failed 1; Discard 1; Exhausted 1");
  EXPECT_TRUE(fails(failure(), Code::kTimeout, {"rank 1"}));
}

TEST_F(Deciding, AStuckManifestFailsTheSavesBehindItAndIsNeverDiscarded) {
  start_writing_save_1();
  EXPECT_EQ(from_both(written(1)), "Publish 1");
  EXPECT_EQ(save(2), "");
  EXPECT_EQ(after(kPastTimeout), "Failed 1; Failed 2; Exhausted 2");
  EXPECT_TRUE(fails(failure(), Code::kTimeout, {"manifest"}));
  EXPECT_EQ(happen(Published()), "Committed 1");
  EXPECT_EQ(save(3), "Pin 3");
}

TEST_F(Deciding, AVoteGivesAllRanksTheWorstCodeAndEveryProblem) {
  const auto vote = [](Code code, const char* problem) {
    return wire::VoteT{.round = 1, .code = static_cast<std::uint8_t>(code), .problems = {problem}};
  };
  EXPECT_EQ(from(0, vote(Code::kMismatch, "a shape")), "");
  EXPECT_EQ(from(1, vote(Code::kDamaged, "a block")), "Refused; Refused");
  EXPECT_TRUE(fails(failure(), Code::kMismatch, {"a shape", "a block"}));
}

TEST_F(Deciding, ARankThatVotesTooLateIsRefusedAndTheNextVoteWorks) {
  EXPECT_EQ(from(0, wire::VoteT{.round = 1}), "");
  EXPECT_EQ(after(kPastTimeout), "Refused");
  EXPECT_EQ(from(1, wire::VoteT{.round = 1}), "Refused");
  EXPECT_TRUE(fails(failure(), Code::kTimeout, {"rank 1"}));
  EXPECT_EQ(from_both(wire::VoteT{.round = 2}), "Agreed; Agreed");
}

}  // namespace
}  // namespace ckpt::test
