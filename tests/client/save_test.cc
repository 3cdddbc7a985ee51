// When saves commit, and what happens when they cannot.
#include <algorithm>
#include <filesystem>
#include <thread>

#include "support/support.h"

namespace ckpt::test {
namespace {

using std::chrono::milliseconds;
using Steps = std::vector<Step>;

using Capture = RunTest;
using Cadence = RunTest;
using Attempts = RunTest;
using Failure = RunTest;

constexpr SaveOptions kRequired{.require = Level::kStore};

void expect_each_step_holds_its_own(const std::string& root, const Dims& shape) {
  const Steps steps = steps_in(root);
  EXPECT_TRUE(std::ranges::is_sorted(steps));
  for (const Step step : steps) {
    EXPECT_EQ(load(root, "w", step), whole("w", shape, step).data) << "step " << step;
  }
}

TEST_F(Capture, EagerStateMayChangeAfterSaveAndLazyStateAfterTheFence) {
  constexpr std::int64_t kCount = 1 << 20;
  on_ranks(1, [&](Rank& rank) {
    Numbers eager(kCount);
    Numbers lazy(kCount);
    State state{{{"eager", Dtype::kInt32, eager.data(), {kCount}},
                 {"lazy", Dtype::kInt32, lazy.data(), {kCount}}}};
    state.tensors[1].lazy = true;
    Checkpointer run = open(rank);
    for (int step = 0; step < 3; ++step) {
      must(run.save(step, state, kRequired));
      // From the end, which is copied last.
      std::fill(eager.rbegin(), eager.rend(), step + 1);
      must(run.fence());
      std::fill(lazy.rbegin(), lazy.rend(), step + 1);
    }
    must(run.close());
  });
  for (int step = 0; step < 3; ++step) {
    EXPECT_EQ(load(root(), "eager", step), Numbers(kCount, step));
    EXPECT_EQ(load(root(), "lazy", step), Numbers(kCount, step));
  }
}

TEST_F(Capture, CheckNamesALazyTensorThatChangedAndTheStepNeverCommits) {
  on_ranks(2, [&](Rank& rank) {
    rank.options.check = true;
    Tensor w = rank.rows("weight", {8}, 1);
    w.form.lazy = true;
    Checkpointer run = open(rank);
    const Ticket ticket = must(run.save(1, {{w.view()}}));
    if (rank.index == 1) ++w.data[0];
    EXPECT_EQ(run.fence().code(), rank.index == 1 ? Code::kModified : Code::kOk);
    EXPECT_TRUE(fails(ticket.wait(), Code::kModified, {"rank 1", "weight"}));
    EXPECT_EQ(must(commit(run, 2, {{w.view()}})), 2);
  });
  EXPECT_EQ(steps_in(root()), Steps{2});
}

TEST_F(Capture, MovedStorageAndChangedKeysAreFollowedEvenOnOneRankOnly) {
  on_ranks(3, [&](Rank& rank) {
    Checkpointer run = open(rank);
    std::vector<Tensor> moved(7);  // all stay allocated, so no address is used twice
    for (Step step = 1; step <= 6; ++step) {
      moved[step] = rank.rows("w", {9}, step);
      Tensor extra = whole("extra", {step}, step);
      State state{{moved[step].view()}, {{"rate", 1.0 / static_cast<double>(step)}}};
      const bool only_here = rank.index == 1 && (step == 3 || step == 4);
      if (only_here || step == 6) state.tensors.insert(state.tensors.begin(), extra.view());
      EXPECT_EQ(must(commit(run, step, state)), step);
    }
  });
  expect_each_step_holds_its_own(root(), {9});
  for (Step step = 1; step <= 6; ++step) {
    const Source source = must(Source::open(root(), {.step = step}));
    EXPECT_TRUE(must(source.value(must(source.find("rate")))) ==
                Value(1.0 / static_cast<double>(step)));
    if (step == 3 || step == 4 || step == 6) {
      EXPECT_EQ(load(root(), "extra", step), whole("extra", {step}, step).data);
    } else {
      EXPECT_FALSE(source.find("extra"));
    }
  }
}

TEST_F(Cadence, BackToBackSavesWithRandomDelaysAlwaysCommitTheLast) {
  for (const int slots : {2, 3, 4}) {
    std::filesystem::remove_all(root());
    on_ranks(3, [&](Rank& rank) {
      std::mt19937 random(slots * 10 + rank.index);
      rank.options.slots = slots;
      Tensor w = rank.rows("w", {300}, 0);
      w.form.lazy = true;
      Checkpointer run = open(rank);
      std::vector<Ticket> tickets;
      for (Step step = 1; step <= 100; ++step) {
        must(run.fence());
        w.fill(step);
        tickets.push_back(must(run.save(step, {{w.view()}})));
        if (between(random, 0, 7) == 0)
          std::this_thread::sleep_for(milliseconds(between(random, 1, 4)));
      }
      must(run.close());
      const Steps stored = steps_in(root());
      ASSERT_EQ(stored.back(), 100);
      for (const Ticket& ticket : tickets) {
        const Step next = *std::ranges::lower_bound(stored, ticket.step());
        EXPECT_EQ(must(ticket.wait()), next);
        EXPECT_EQ(ticket.skipped(), next != ticket.step());
      }
    });
    expect_each_step_holds_its_own(root(), {300});
  }
}

TEST_F(Cadence, RequiredSavesAndMilestonesAreNeverSkipped) {
  on_ranks(3, [&](Rank& rank) {
    rank.options.keep_every = 10;
    Tensor w = rank.rows("w", {30}, 0);
    Checkpointer run = open(rank);
    for (Step step = 1; step <= 43; ++step) {
      w.fill(step);
      must(run.save(step, {{w.view()}}, step % 7 == 0 ? kRequired : SaveOptions()));
    }
    must(run.close());
  });
  EXPECT_TRUE(
      std::ranges::includes(steps_in(root()), Steps{7, 10, 14, 20, 21, 28, 30, 35, 40, 42, 43}));
  expect_each_step_holds_its_own(root(), {30});
}

TEST_F(Cadence, StoreIntervalHoldsBackAllButAWaitARequireAndTheClose) {
  on_ranks(2, [&](Rank& rank) {
    rank.options.store_interval = std::chrono::hours(1);
    Tensor w = rank.rows("w", {4}, 0);
    Checkpointer run = open(rank);
    for (Step step = 1; step <= 9; ++step) {
      w.fill(step);
      const Ticket ticket =
          must(run.save(step, {{w.view()}}, step == 6 ? kRequired : SaveOptions()));
      // In step, so that no rank still holds the save before the last but one.
      rank.barrier();
      if (step == 1 || step == 4) must(ticket.wait());
    }
    must(run.close());
  });
  const Steps steps = steps_in(root());
  EXPECT_TRUE(std::ranges::includes(steps, Steps{1, 4, 6, 9}));
  // A request may also let through the save just before the one that it asks for.
  EXPECT_EQ(std::ranges::count(steps, 2), 0);
  EXPECT_EQ(std::ranges::count(steps, 7), 0);
}

TEST_F(Cadence, KeepLeavesTheNewestStepsTheMilestonesAndOnlyTheirObjects) {
  on_ranks(1, [&](Rank& rank) {
    rank.options.keep = 2;
    rank.options.keep_every = 4;
    Checkpointer run = open(rank);
    for (Step step = 1; step <= 11; ++step)
      must(commit(run, step, {{whole("w", {4}, step).view()}}));
  });
  EXPECT_EQ(steps_in(root()), (Steps{4, 8, 10, 11}));
  expect_each_step_holds_its_own(root(), {4});
  // A part for each step, and two copies of the layout that they share.
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(root() + "/objects"), {}), 6);
}

TEST_F(Attempts, AfterARollbackTheLatestIsTheLastSavedAndNotTheHighestStep) {
  on_ranks(2, [&](Rank& rank) {
    Tensor w = rank.rows("w", {4}, 0);
    State state{{w.view()}};
    Checkpointer first = open(rank);
    for (const Step step : {50, 70}) {
      w.fill(step);
      must(commit(first, step, state));
    }
    must(first.close());
    Checkpointer second = open(rank);
    must(second.restore(state, {.step = 50}));
    EXPECT_EQ(w.data, w.expected(50));
    w.fill(55);
    must(second.save(55, state));
    must(second.close());
    w.fill(kBlank);
    EXPECT_EQ(must(must(open(rank).restore(state))).step, 55);
    EXPECT_EQ(w.data, w.expected(55));
  });
}

TEST_F(Attempts, ANewerOneStopsAnOlderOneFromCommittingButAReaderDoesNot) {
  on_ranks(2, [&](Rank& rank) {
    Tensor w = rank.rows("w", {4}, 1);
    Checkpointer older = open(rank);
    must(commit(older, 1, {{w.view()}}));
    EXPECT_EQ(must(Source::open(root())).step(), 1);
    must(commit(older, 2, {{w.view()}}));
    Checkpointer newer = open(rank);
    EXPECT_TRUE(fails(commit(older, 3, {{w.view()}}), Code::kSuperseded, {"step 2 is safe"}));
    must(commit(newer, 4, {{w.view()}}));
  });
  EXPECT_EQ(steps_in(root()), (Steps{1, 2, 4}));
}

TEST_F(Failure, AStateOverOneRanksMemoryLimitFailsOnAllAndASmallerOneFits) {
  on_ranks(2, [&](Rank& rank) {
    if (rank.index == 1) rank.options.memory_bytes = 4000;
    Checkpointer run = open(rank);
    EXPECT_TRUE(fails(commit(run, 1, {{rank.rows("w", {2000}, 1).view()}}), Code::kNoMemory,
                      {"rank 1", "8000", "4000"}));
    EXPECT_EQ(must(commit(run, 2, {{rank.rows("w", {1000}, 2).view()}})), 2);
  });
  EXPECT_EQ(steps_in(root()), Steps{2});
}

TEST_F(Failure, OneRanksWriteErrorReachesEveryRankAtCloseThoughTheTicketIsDropped) {
  on_ranks(3, [&](Rank& rank) {
    Tensor w = rank.rows("w", {6}, 1);
    Checkpointer run = open(rank);
    must(commit(run, 1, {{w.view()}}));
    const std::string taken = "000001-0000000002-rank2.part";
    if (rank.index == 2) write_file(root() + "/objects/" + taken, "");
    must(run.save(2, {{w.view()}}));
    EXPECT_TRUE(fails(run.close(), Code::kExists, {"step 2", "rank 2", taken, "step 1 is safe"}));
  });
  EXPECT_EQ(steps_in(root()), Steps{1});
}

TEST_F(Failure, RanksThatSaveDifferentStepsAreRefused) {
  on_ranks(2, [&](Rank& rank) {
    Checkpointer run = open(rank);
    EXPECT_TRUE(fails(commit(run, 10 + rank.index, {}), Code::kMismatch, {"step 10", "step 11"}));
    EXPECT_EQ(must(commit(run, 12, {})), 12);
  });
}

TEST_F(Failure, ARankThatNeverSavesIsNamedAtTheDeadline) {
  on_ranks(2, [&](Rank& rank) {
    rank.options.timeout = milliseconds(2000);
    Result<Checkpointer> run = Checkpointer::open(root(), rank.options);
    // On a busy machine, opening can itself take longer than that.
    for (int tries = 0; run.code() == Code::kTimeout && tries < 10; ++tries) {
      run = Checkpointer::open(root(), rank.options);
    }
    Checkpointer opened = must(std::move(run));
    if (rank.index == 0) {
      EXPECT_TRUE(fails(commit(opened, 1, {}), Code::kTimeout, {"rank 1", "did not call save"}));
    }
    rank.barrier();
  });
  EXPECT_EQ(steps_in(root()), Steps{});
}

TEST_F(Failure, ARankThatClosesEarlyIsNamedByTheOthers) {
  for (const int leaver : {0, 2}) {
    std::filesystem::remove_all(root());
    on_ranks(3, [&](Rank& rank) {
      State state;
      Checkpointer run = open(rank);
      must(commit(run, 1, state));
      if (rank.index == leaver) must(run.close());
      rank.barrier();
      if (rank.index != leaver) {
        const std::string who = "rank " + std::to_string(leaver);
        EXPECT_TRUE(fails(commit(run, 2, state), Code::kPeerLost, {who}));
        EXPECT_TRUE(fails(run.restore(state), Code::kPeerLost, {who}));
      }
      rank.barrier();
    });
    EXPECT_EQ(steps_in(root()), Steps{1});
  }
}

TEST_F(Failure, OneRanksBadOptionOrOtherRootFailsTheOpenOnAll) {
  on_ranks(2, [&](Rank& rank) {
    const std::string own = scratch().path(std::to_string(rank.index));
    EXPECT_TRUE(
        fails(Checkpointer::open(own, rank.options), Code::kInvalid, {"rank 1", "shared root"}));
    if (rank.index == 1) rank.options.slots = 1;
    EXPECT_TRUE(
        fails(Checkpointer::open(root(), rank.options), Code::kInvalid, {"rank 1", "slots"}));
  });
}

TEST_F(Failure, AnAbsentLevelAndAClosedCheckpointerAreRefusedAtOnce) {
  on_ranks(1, [&](Rank& rank) {
    Checkpointer run = open(rank);
    EXPECT_TRUE(fails(run.save(1, {}, {.level = Level::kPeers}), Code::kUnsupported, {"peers"}));
    const Ticket ticket = must(run.save(1, {}));
    EXPECT_TRUE(fails(ticket.wait(Level::kMemory), Code::kUnsupported, {"memory"}));
    must(run.close());
    must(run.close());
    EXPECT_EQ(must(ticket.wait()), 1);
    EXPECT_TRUE(fails(run.save(2, {}), Code::kInvalid, {"closed"}));
  });
}

}  // namespace
}  // namespace ckpt::test
