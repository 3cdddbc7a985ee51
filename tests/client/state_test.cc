// What is saved comes back, however it lay in memory and across the ranks.
#include <algorithm>

#include "support/support.h"

namespace ckpt::test {
namespace {

using RoundTrip = RunTest;
using Shards = RunTest;
using Replicas = RunTest;
using Views = RunTest;

TEST_F(RoundTrip, TensorsAndValuesComeBackInANewAttempt) {
  const Value config = Value::Dict{{std::int64_t{1}, 0.5}, {std::string("1"), Value::List{}}};
  for (const bool saving : {true, false}) {
    on_ranks(1, [&](Rank& rank) {
      const Step seed = saving ? 7 : kBlank;
      std::vector tensors{whole("large", {700, 501}, seed), whole("scalar", {}, seed),
                          whole("empty", {0, 4}, seed)};
      State state{.values = {{"config", saving ? config : Value()}}};
      for (Tensor& tensor : tensors) state.tensors.push_back(tensor.view());
      Checkpointer run = open(rank);
      const std::optional<Restored> restored = must(run.restore(state));
      if (saving) {
        EXPECT_FALSE(restored);
        EXPECT_EQ(must(commit(run, 7, state)), 7);
        EXPECT_EQ(run.committed(), 7);
      } else {
        EXPECT_EQ(must(restored).step, 7);
      }
      for (const Tensor& tensor : tensors) EXPECT_EQ(tensor.data, tensor.expected(7));
      EXPECT_TRUE(state.values[0].value == config);
    });
  }
}

TEST_F(RoundTrip, EveryDtypeKeepsItsBits) {
  std::vector<std::string> memory(kDtypeCount);
  State state;
  for (int i = 0; i < kDtypeCount; ++i) {
    const auto dtype = static_cast<Dtype>(i);
    memory[i] = random_bytes(17 * dtype_bytes(dtype), i);
    state.tensors.push_back({std::string(dtype_name(dtype)), dtype, memory[i].data(), {17}});
  }
  const std::vector<std::string> saved = memory;
  on_ranks(1, [&](Rank& rank) { must(open(rank).save(1, state)); });
  for (std::string& bytes : memory) std::ranges::fill(bytes, '\0');
  must(must(Source::open(root())).read(state.tensors));
  EXPECT_EQ(memory, saved);
}

TEST_F(RoundTrip, PerRankStateReturnsToItsOwnerOnly) {
  const auto mine = [](const Rank& rank, Step seed) {
    return whole("rng", {3 + rank.index}, seed, Placement::kPerRank);
  };
  on_ranks(3, [&](Rank& rank) {
    Tensor rng = mine(rank, rank.index);
    State state{{rng.view()}, {{"cursor", std::int64_t{rank.index}, Placement::kPerRank}}};
    Checkpointer run = open(rank);
    must(commit(run, 1, state));
    rng.fill(kBlank);
    state.values[0].value = Value();
    must(run.restore(state));
    EXPECT_EQ(rng.data, rng.expected(rank.index));
    EXPECT_TRUE(state.values[0].value == Value(std::int64_t{rank.index}));
  });
  on_ranks(2, [&](Rank& rank) {
    Tensor rng = whole("rng", {3}, kBlank, Placement::kPerRank);
    State state{{rng.view()}, {{"cursor", Value(), Placement::kPerRank}}};
    Checkpointer run = open(rank);
    EXPECT_TRUE(fails(run.restore(state), Code::kMismatch, {"rng", "cursor", "per-rank"}));
    EXPECT_EQ(must(must(run.restore(state, {.strict = false}))).missing.size(), 2U);
    EXPECT_EQ(rng.data, rng.expected(kBlank));
    EXPECT_TRUE(state.values[0].value == Value());
  });
}

TEST_F(RoundTrip, BuffersFallBackToTheLowestRanksOnAnotherWorldSize) {
  for (const int count : {2, 3}) {
    on_ranks(count, [&](Rank& rank) {
      Tensor mean = whole("mean", {4}, rank.index + count, Placement::kBuffer);
      State state{{mean.view()}};
      Checkpointer run = open(rank);
      if (count == 2) must(commit(run, 1, state));
      must(run.restore(state));
      EXPECT_EQ(mean.data, mean.expected(count == 2 ? rank.index + 2 : 2));
    });
  }
}

TEST_F(Shards, UnevenAndEmptyRowsRestoreAsColumnsOnAnyWorldSize) {
  on_ranks(4, [&](Rank& rank) {
    Tensor small = rank.rows("small", {5, 3}, 1);
    Tensor large = rank.rows("large", {301, 257}, 2);
    EXPECT_EQ(small.form.shape[0], (Dims{2, 2, 1, 0})[rank.index]);
    must(open(rank).save(1, {{small.view(), large.view()}}));
  });
  for (const int count : {1, 3, 5}) {
    on_ranks(count, [&](Rank& rank) {
      Tensor small = chunk("small", {5, 3}, 1, rank.index, count, kBlank);
      Tensor large = chunk("large", {301, 257}, 1, rank.index, count, kBlank);
      State state{{small.view(), large.view()}};
      EXPECT_EQ(must(must(open(rank).restore(state))).saved_world_size, 4);
      EXPECT_EQ(small.data, small.expected(1));
      EXPECT_EQ(large.data, large.expected(2));
    });
  }
}

TEST_F(Shards, NestedSplitsAndARankWithNoTensorsGiveTheLogicalTensor) {
  on_ranks(5, [&](Rank& rank) {
    // Five elements split in two, and each half in two again.
    const Dims cuts{0, 2, 3, 4, 5, 5};
    Tensor bias =
        shard("bias", {5}, {cuts[rank.index]}, {cuts[rank.index + 1] - cuts[rank.index]}, 1);
    must(open(rank).save(1, rank.index == 4 ? State() : State{{bias.view()}}));
  });
  EXPECT_EQ(load(root(), "bias"), whole("bias", {5}, 1).data);
  EXPECT_EQ(part_sizes(root()).at(4), 0U);
}

TEST_F(Shards, PaddingIsNeitherStoredNorOverwritten) {
  struct Case {
    std::int64_t length;
    int saved_ranks;
    std::int64_t saved_padded;
    std::int64_t restored_padded;
  };
  for (const Case& sizes : {Case{10, 8, 16, 12}, Case{50'257, 2, 50'304, 50'688}}) {
    const auto padded = [&](const Rank& rank, std::int64_t total, Step seed) {
      const std::int64_t each = total / rank.count;
      const std::int64_t start = std::min(sizes.length, each * rank.index);
      Tensor flat =
          shard("flat", {sizes.length}, {start}, {std::min(each, sizes.length - start)}, seed);
      flat.data.resize(each, static_cast<std::int32_t>(total));
      return flat;
    };
    on_ranks(sizes.saved_ranks, [&](Rank& rank) {
      Tensor flat = padded(rank, sizes.saved_padded, 1);
      must(open(rank).save(1, {{flat.view()}}));
    });
    std::uint64_t stored = 0;
    for (const std::uint64_t bytes : part_sizes(root())) stored += bytes;
    EXPECT_EQ(stored, static_cast<std::uint64_t>(4 * sizes.length));
    on_ranks(3, [&](Rank& rank) {
      Tensor flat = padded(rank, sizes.restored_padded, kBlank);
      State state{{flat.view()}};
      must(open(rank).restore(state));
      EXPECT_EQ(flat.data, padded(rank, sizes.restored_padded, 1).data);
    });
  }
}

TEST_F(Shards, GapsAndOverlapsAreRefusedOnEveryRankAndALaterSaveWorks) {
  on_ranks(2, [&](Rank& rank) {
    Checkpointer run = open(rank);
    const auto save = [&](Step step, std::int64_t first_size) {
      Tensor w = rank.index == 0 ? shard("w", {8}, {0}, {first_size}, step)
                                 : shard("w", {8}, {4}, {4}, step);
      return commit(run, step, {{w.view()}});
    };
    EXPECT_TRUE(fails(save(1, 3), Code::kMismatch, {"w", "gap"}));
    EXPECT_TRUE(fails(save(2, 5), Code::kMismatch, {"w", "overlap"}));
    EXPECT_EQ(must(save(3, 4)), 3);
    // Now rank 1 has a plan, and does not wait for the verdict.
    EXPECT_TRUE(fails(save(4, 3), Code::kMismatch, {"w", "gap"}));
    EXPECT_EQ(must(save(5, 4)), 5);
  });
  EXPECT_EQ(steps_in(root()), (std::vector<Step>{3, 5}));
  EXPECT_EQ(load(root(), "w"), whole("w", {8}, 5).data);
}

TEST_F(Replicas, AreStoredOnceAndSpreadOverTheirHolders) {
  on_ranks(4, [&](Rank& rank) {
    std::vector<Tensor> layers(8);
    State state;
    for (int i = 0; i < 8; ++i) {
      layers[i] = whole("layer" + std::to_string(i), {256}, i);
      state.tensors.push_back(layers[i].view());
    }
    must(open(rank).save(1, state));
  });
  EXPECT_EQ(part_sizes(root()), std::vector<std::uint64_t>(4, 2048));
  for (int i = 0; i < 8; ++i) {
    EXPECT_EQ(load(root(), "layer" + std::to_string(i)), whole("", {256}, i).data);
  }
}

TEST_F(Replicas, ThatDifferNeverCommitUntilTheyAgree) {
  on_ranks(2, [&](Rank& rank) {
    Tensor w = whole("experts.0.w", {4, 4}, rank.index);
    Checkpointer run = open(rank);
    for (Step step = 1; step <= 4; ++step) {
      EXPECT_TRUE(fails(commit(run, step, {{w.view()}}), Code::kMismatch,
                        {"experts.0.w", "rank 0", "rank 1"}));
    }
    w.fill(5);
    EXPECT_EQ(must(commit(run, 5, {{w.view()}})), 5);
  });
  EXPECT_EQ(steps_in(root()), std::vector<Step>{5});
}

TEST_F(Replicas, ThatDriftAreCaughtAtTheIntervalAndFromThenOn) {
  on_ranks(3, [&](Rank& rank) {
    rank.options.compare_every = 3;
    Tensor w = whole("w", {16}, 0);
    Checkpointer run = open(rank);
    must(commit(run, 1, {{w.view()}}));
    must(commit(run, 2, {{w.view()}}));
    if (rank.index == 2) ++w.data.back();
    for (Step step = 3; step <= 5; ++step) {
      EXPECT_TRUE(fails(commit(run, step, {{w.view()}}), Code::kMismatch, {"rank 2", "step 2"}));
    }
  });
  EXPECT_EQ(steps_in(root()), (std::vector<Step>{1, 2}));
}

TEST_F(Replicas, AnAbandonedSaveDoesNotCancelTheComparison) {
  on_ranks(2, [&](Rank& rank) {
    rank.options.compare_every = 2;
    Tensor w = whole("w", {16}, 0);
    Checkpointer run = open(rank);
    must(commit(run, 1, {{w.view()}}));
    w.fill(rank.index);
    if (rank.index == 1) {
      run.abandon(2, "no state");
    } else {
      EXPECT_TRUE(fails(commit(run, 2, {{w.view()}}), Code::kInvalid, {"rank 1", "no state"}));
    }
    EXPECT_TRUE(fails(commit(run, 3, {{w.view()}}), Code::kMismatch));
  });
}

TEST_F(Replicas, ValuesAreComparedAtEverySave) {
  on_ranks(2, [&](Rank& rank) {
    Checkpointer run = open(rank);
    must(commit(run, 1, {.values = {{"best", 0.5}}}));
    EXPECT_TRUE(
        fails(commit(run, 2, {.values = {{"best", 0.5 + rank.index}}}), Code::kMismatch, {"best"}));
  });
}

TEST_F(Replicas, InDifferentMemoryOrdersCountAsEqual) {
  on_ranks(2, [&](Rank& rank) {
    Numbers data = rank.index == 0 ? Numbers{0, 1, 2, 3, 4, 5} : Numbers{0, 3, 1, 4, 2, 5};
    const Dims strides = rank.index == 0 ? Dims{3, 1} : Dims{1, 2};
    must(open(rank).save(1, {{{"w", Dtype::kInt32, data.data(), {2, 3}, strides}}}));
  });
  EXPECT_EQ(load(root(), "w"), (Numbers{0, 1, 2, 3, 4, 5}));
}

TEST_F(Views, ATieIsStoredOnceAndSlicesStoreOnlyTheirOwnBytes) {
  Tensor embedding = whole("embedding", {8, 4}, 1);
  TensorView head = embedding.view();
  head.name = "head";
  Tensor flat = whole("flat", {1000}, 0);
  const State state{{embedding.view(),
                     head,
                     {"first", Dtype::kInt32, flat.data.data(), {16}},
                     {"second", Dtype::kInt32, &flat.data[500], {16}}}};
  on_ranks(1, [&](Rank& rank) { must(open(rank).save(1, state)); });

  EXPECT_EQ(part_sizes(root()), std::vector<std::uint64_t>{256});
  const Source source = must(Source::open(root()));
  EXPECT_EQ(source.entry(must(source.find("head"))).tied_to, "embedding");
  EXPECT_EQ(source.entry(must(source.find("second"))).tied_to, "");
  EXPECT_EQ(load(root(), "head"), embedding.data);
  EXPECT_EQ(load(root(), "first"), Numbers(flat.data.data(), &flat.data[16]));
  EXPECT_EQ(load(root(), "second"), Numbers(&flat.data[500], &flat.data[516]));
}

TEST_F(Views, ATieCannotBeRestoredFromTensorsThatDiffer) {
  on_ranks(1, [&](Rank& rank) {
    Tensor a = whole("a", {4}, 1);
    Tensor b = whole("b", {4}, 2);
    State state{{a.view(), b.view()}};
    Checkpointer run = open(rank);
    must(commit(run, 1, state));
    a.fill(kBlank);
    state.tensors[1].data = a.data.data();
    EXPECT_TRUE(fails(run.restore(state), Code::kMismatch, {"one tensor"}));
    EXPECT_EQ(a.data, a.expected(kBlank));
  });
}

TEST_F(Views, StridesOfAnySignSaveAndRestoreTheirOwnElements) {
  constexpr std::int64_t kMiddle = 100'000;
  const Dims shape{150, 130};
  const std::vector<Dims> indexes = indexes_of(shape);
  on_ranks(1, [&](Rank& rank) {
    Checkpointer run = open(rank);
    // Each element holds its own position.
    Numbers memory = whole("", {2 * kMiddle}, 0).data;
    for (const Dims& strides :
         std::vector<Dims>{{1, 150}, {400, 3}, {-130, 1}, {-1, -150}, {2, -500}, {0, 1}, {0, 0}}) {
      SCOPED_TRACE(testing::PrintToString(strides));
      must(commit(run, 1, {{{"w", Dtype::kInt32, &memory[kMiddle], shape, strides}}}));
      Numbers logical;
      Numbers touched(memory.size(), -1);
      for (const Dims& index : indexes) {
        logical.push_back(memory[kMiddle + dot(index, strides)]);
        touched[logical.back()] = logical.back();
      }
      EXPECT_EQ(load(root(), "w"), logical);
      Numbers blank(memory.size(), -1);
      State state{{{"w", Dtype::kInt32, &blank[kMiddle], shape, strides}}};
      must(run.restore(state));
      EXPECT_EQ(blank, touched);
    }
  });
}

TEST_F(Views, MalformedOnesAreRefusedByName) {
  on_ranks(1, [&](Rank& rank) {
    Checkpointer run = open(rank);
    Tensor good = shard("weight", {4, 4}, {0, 0}, {4, 4}, 1);
    std::vector<TensorView> bad(5, good.view());
    bad[0].data = nullptr;
    bad[1].strides = {1};
    bad[2].shape = {-1, 4};
    bad[3].offset = {1, 0};
    bad[4].placement = Placement::kReplicated;
    for (const TensorView& view : bad) {
      const Result<Ticket> ticket = run.save(1, {{view}});
      ASSERT_FALSE(ticket);
      EXPECT_TRUE(contains(ticket.error().message, {"weight"}));
    }
    EXPECT_EQ(must(commit(run, 2, {{good.view()}})), 2);
  });
}

}  // namespace
}  // namespace ckpt::test
