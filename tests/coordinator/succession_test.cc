// What a new leader makes of the work of the last, and what a deposed one may still do.
#include "books.h"

namespace ckpt::test {
namespace {

// As if the last leader's word had never arrived.
void forget_orders(Books& books) {
  for (auto& [index, node] : books.nodes) {
    node.orders = {};
    node.run().heard = cluster::blank_standing();
  }
}

TEST(Council, ANewOneLearnsEverythingFromTheReportsAndRepeatsNothing) {
  Books books(3, 0, {.parity = 1});
  books.save(1, Level::kStore);
  books.pass(kAWhile);
  const auto before = books.done;
  books.restart_coordinator();
  EXPECT_EQ(books.nodes[0].orders.epoch, 2);
  EXPECT_EQ(books.standing(Level::kStore).step, 1);
  EXPECT_EQ(books.nodes[0].orders.hold, std::vector<codec::Generation>({{1, 1}}));
  EXPECT_EQ(books.done, before);
}

TEST(Council, AStandbyGivesNoOrders) {
  Books books(2, 0, {.parity = 1});
  books.term.reset();
  books.save(1, Level::kStore);
  books.pass(kAWhile);
  EXPECT_TRUE(books.done.empty());
  EXPECT_FALSE(books.overview().leading);
  books.term = Term{1, 5};
  books.pass(kAWhile);
  EXPECT_EQ(books.standing(Level::kStore).step, 1);
}

TEST(Council, ASaveThatANodeNeverWroteCommitsToDiskOnlyOnceItIsMended) {
  Books books(3, 0, {.parity = 1});
  books.add_disks();
  books.nodes[2].stalled = true;
  books.save(1, Level::kDisk);
  books.nodes[2].run().run->intervals_ms[1] = books.nodes[0].run().run->intervals_ms[1] = 1;
  books.restart_coordinator();
  ASSERT_EQ(steps_done(books, Duty::Persist).size(), 2U);
  books.kill(2);
  for (const std::uint32_t node : {0, 1})
    std::erase_if(books.nodes[node].run().holdings,
                  [](const auto& held) { return !held->on_disk; });
  books.pass(kAWhile);
  EXPECT_EQ(books.survives(), 0);
  EXPECT_EQ(books.standing(Level::kDisk).reached.sequence, 0);
  books.boot(2);
  books.add_disks();
  books.pass(Millis(2000));
  EXPECT_EQ(books.survives(), 1);
  EXPECT_EQ(books.standing(Level::kDisk).reached.sequence, 1);
}

TEST(Council, ANewOneGoesWithoutParityOnlyOnceTheNodesThatHadItHaveHadTimeToRedial) {
  Books books(1, 1, {.parity = 1});
  books.add_disks();
  books.save(1, Level::kDisk);
  books.pass(kAWhile);
  ASSERT_EQ(books.standing(Level::kDisk).step, 1);
  books.nodes[1].up = false;
  books.save(2, Level::kDisk);
  books.restart_coordinator();
  books.pass(Millis(7000));
  EXPECT_EQ(books.council->pulse().peers_lacking, "");
  EXPECT_EQ(books.standing(Level::kDisk).step, 1);
  books.pass(Millis(4000));
  EXPECT_TRUE(contains(books.council->pulse().peers_lacking, {"the cluster has 1"}));
  EXPECT_EQ(books.standing(Level::kDisk).step, 2);
}

TEST(Council, ParityFromAnEarlierTryCommitsOnlyOnceEveryMemberHasHeardToHoldIt) {
  Books books(3, 0, {.parity = 1});
  books.save(1, Level::kPeers);
  books.pass(kAWhile);
  forget_orders(books);
  books.nodes[2].stalled = true;
  books.restart_coordinator();
  EXPECT_EQ(books.survives(), 1);
  EXPECT_EQ(books.standing(Level::kPeers).reached.sequence, 0);
  books.nodes[2].stalled = false;
  books.pass(kAWhile);
  EXPECT_EQ(books.standing(Level::kPeers).step, 1);
}

TEST(Council, ANewOneHoldsASaveThatTheLastMayHaveCommittedAndFinishesItFirst) {
  for (const bool returns : {true, false}) {
    Books books(3, 0, {.parity = 1});
    books.save(1, Level::kPeers);
    books.pass(kAWhile);
    forget_orders(books);
    books.nodes[2].up = false;
    books.save(2, Level::kPeers);
    books.restart_coordinator();
    EXPECT_EQ(books.nodes[0].orders.hold, std::vector<codec::Generation>({{1, 1}}));
    books.done.clear();
    books.nodes[2].up = returns;
    books.pass(Millis(9000));
    EXPECT_EQ(steps_done(books, Duty::Build),
              returns ? std::vector<Step>({1, 1, 1, 2, 2, 2}) : std::vector<Step>());
    EXPECT_EQ(books.nodes[0].orders.hold.size(), returns ? 1U : 0U);
  }
}

TEST(Council, ANewOneDropsNothingOnTheWordOfReportsFromTheLastOnesTime) {
  for (const std::uint32_t laggards : {1, 3}) {
    Books books(3, 0, {.parity = 1});
    books.save(1, Level::kPeers);
    std::map<std::uint32_t, proto::ReportT> before_parity;
    for (const auto& [index, node] : books.nodes) before_parity[index] = copy_of(node.report);
    books.pass(kAWhile);
    ASSERT_EQ(books.standing(Level::kPeers).step, 1);

    for (auto& [index, node] : books.nodes) {
      node.orders = {};
      node.run().heard = cluster::blank_standing();
      if (index < laggards) node.lagging = before_parity[index];
    }
    books.save(2, Level::kPeers);
    books.done.clear();
    books.restart_coordinator();
    for (const auto& [index, node] : books.nodes) {
      EXPECT_EQ(node.orders.epoch, node.lagging ? 0 : 2);
      EXPECT_EQ(std::ranges::count(node.orders.hold, codec::Generation{1, 1}),
                node.lagging ? 0 : 1);
    }
    EXPECT_TRUE(contains(books.standing(Level::kPeers).waiting, {"n0 to follow this leader"}));

    for (auto& [index, node] : books.nodes) node.lagging.reset();
    books.pass(kAWhile);
    EXPECT_EQ(steps_done(books, Duty::Build), std::vector<Step>({1, 1, 1, 2, 2, 2}));
  }
}

TEST(Council, ADeposedOneCommitsNothingThatANodeFinishedUnderItsSuccessor) {
  Books books(3, 0, {.parity = 1});
  books.nodes[2].stalled = true;
  books.save(1, Level::kPeers);
  books.pass(kAWhile);
  books.nodes[2].report.node->epoch = 2;
  books.nodes[2].stalled = false;
  books.pass(kAWhile);
  ASSERT_EQ(books.survives(), 1);
  EXPECT_EQ(books.standing(Level::kPeers).reached.sequence, 0);
}

TEST(Council, ANewOneHoldsTheProtectedSaveUntilItsNodesHaveHadTimeToRedial) {
  Books books(1, 2, {.parity = 2});
  books.save(1, Level::kPeers);
  books.pass(kAWhile);
  ASSERT_EQ(books.standing(Level::kPeers).step, 1);
  books.nodes[1].up = books.nodes[2].up = false;
  books.nodes[0].run().holdings[0]->parts.clear();
  books.save(2, Level::kMemory);
  books.restart_coordinator();
  EXPECT_EQ(books.nodes[0].orders.hold, std::vector<codec::Generation>({{1, 1}}));
  books.pass(Millis(9000));
  EXPECT_TRUE(books.nodes[0].orders.hold.empty());
}

// All three disks get step 1, and its leader never hears that from the last.
void write_disks_unheard(Books& books) {
  books.add_disks();
  books.nodes[2].disk_stalled = true;
  books.save(1, Level::kDisk);
  books.pass(kAWhile);
  books.nodes[2].lagging = copy_of(books.nodes[2].report);
  books.nodes[2].disk_stalled = false;
  books.pass(kAWhile);
  ASSERT_EQ(steps_done(books, Duty::Persist), std::vector<Step>({1, 1, 1}));
  ASSERT_EQ(books.standing(Level::kDisk).reached.sequence, 0);
  for (auto& [index, node] : books.nodes) {
    std::erase_if(node.run().holdings, [](const auto& held) { return !held->on_disk; });
    node.orders = {};
  }
}

TEST(Council, ANewOneTakesASaveOnTheDisksForCommittedOnlyFromReportsOfItsOwnTime) {
  Books books(3, 0, {.parity = 1});
  write_disks_unheard(books);
  books.nodes[2].lagging = copy_of(books.nodes[2].report);
  books.restart_coordinator();
  EXPECT_EQ(books.survives(), 1);
  EXPECT_EQ(books.standing(Level::kDisk).reached.sequence, 0);
  books.nodes[2].lagging.reset();
  books.pass(kAWhile);
  EXPECT_EQ(books.standing(Level::kDisk).step, 1);
}

TEST(Council, ASaveOnTheDisksNeverCommitsOnceALaterOneWasOrderedThere) {
  Books books(3, 0, {.parity = 1});
  write_disks_unheard(books);
  const auto late_share = books.nodes[2].run().holdings.at(0);
  books.nodes[2].run().holdings.clear();
  books.nodes[2].lagging.reset();
  for (auto& [index, node] : books.nodes) node.failure = Error{Code::kIo, "the disk is full"};
  books.save(2, Level::kDisk);
  books.restart_coordinator();
  ASSERT_EQ(books.standing(Level::kDisk).failed_step, 2);

  books.nodes[2].run().holdings.push_back(late_share);
  books.pass(kAWhile);
  EXPECT_EQ(books.overview().runs.at(0)->steps.at(0)->survives, 1);
  EXPECT_EQ(books.standing(Level::kDisk).reached.sequence, 0);
}

}  // namespace
}  // namespace ckpt::test
