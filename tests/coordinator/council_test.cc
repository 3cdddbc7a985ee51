// How one leader takes saves from level to level, and keeps its roll of nodes.
#include "books.h"

namespace ckpt::test {
namespace {

TEST(Council, ALevelCommitsOnlyOnceEveryNodeIsDoneAndSaysWhoIsNot) {
  Books books(3, 0, {.parity = 1});
  books.nodes[2].stalled = true;
  books.save(1, Level::kStore);
  books.pass(kAWhile);
  for (const Level level : {Level::kPeers, Level::kStore}) {
    EXPECT_EQ(books.standing(level).reached.sequence, 0);
    EXPECT_TRUE(contains(books.standing(level).waiting, {"step 1", "by n2"}));
  }
  EXPECT_EQ(books.survives(), 0);
  books.nodes[2].stalled = false;
  books.pass(kAWhile);
  EXPECT_EQ(books.standing(Level::kPeers).step, 1);
  EXPECT_EQ(books.standing(Level::kStore).step, 1);
  EXPECT_EQ(books.survives(), 1);
}

TEST(Council, ASlowLevelSkipsAheadButNeverPastARequiredSave) {
  Books books(1, 0, {.parity = 0});
  books.nodes[0].stalled = true;
  for (std::uint64_t sequence = 1; sequence <= 6; ++sequence) {
    books.save(sequence, Level::kStore, sequence == 3 ? Level::kStore : Level::kMemory);
    books.pass(Millis(100));
  }
  books.nodes[0].stalled = false;
  books.pass(2 * kAWhile);
  EXPECT_EQ(steps_done(books, Duty::Publish), std::vector<Step>({1, 3, 6}));
}

TEST(Council, TheProtectedSaveIsHeldUntilTheNextIsProtected) {
  Books books(3, 0, {.parity = 1});
  books.save(1, Level::kPeers);
  books.pass(kAWhile);
  books.nodes[1].stalled = true;
  books.save(2, Level::kPeers);
  books.pass(kAWhile);
  EXPECT_EQ(books.nodes[0].orders.hold, std::vector<codec::Generation>({{1, 1}, {1, 2}}));
  books.nodes[1].stalled = false;
  books.pass(kAWhile);
  EXPECT_EQ(books.nodes[0].orders.hold, std::vector<codec::Generation>({{1, 2}}));
}

TEST(Council, WhatAStepSurvivesFallsWithEachLossUntilItIsGone) {
  Books books(6, 0, {.parity = 2, .group_size = 6});
  books.save(1, Level::kPeers);
  books.pass(kAWhile);
  for (const int expected : {2, 1, 0}) {
    EXPECT_EQ(books.survives(), expected);
    books.kill(5 - expected);
    books.pass(kAWhile);
  }
  EXPECT_TRUE(books.overview().runs.at(0)->steps.empty());
}

TEST(Council, ASpareStandsInOnlyIfTheLostNodeStaysAway) {
  for (const bool returns : {true, false}) {
    Books books(3, 1, {.parity = 1});
    books.save(1, Level::kPeers);
    books.pass(kAWhile);
    books.kill(1);
    books.pass(kAWhile);
    EXPECT_EQ(books.survives(), 0);
    if (returns) books.boot(1);
    books.pass(Millis(4000));
    EXPECT_EQ(books.survives(), 1);
    EXPECT_EQ(books.nodes[3].run().holdings.empty(), returns);
  }
}

TEST(Council, AFailedFlushIsToldToAllDiscardedAndNeverPublished) {
  Books books(2, 0, {.parity = 0});
  books.nodes[1].failure = Error{Code::kIo, "the disk is full"};
  books.save(1, Level::kStore);
  books.pass(kAWhile);
  EXPECT_EQ(rung(*books.nodes[0].orders.standing, Level::kStore).error, "n1: the disk is full");
  EXPECT_EQ(steps_done(books, Duty::Discard), std::vector<Step>({1}));
  books.nodes[1].failure.reset();
  books.save(2, Level::kStore);
  books.pass(Millis(2000));
  EXPECT_EQ(steps_done(books, Duty::Publish), std::vector<Step>({2}));
}

TEST(Council, TooFewNodesAreSaidSoAndGetNoParity) {
  Books books(2, 0, {.parity = 2});
  books.save(1, Level::kPeers, Level::kPeers);
  books.pass(kAWhile);
  EXPECT_TRUE(contains(books.council->pulse().peers_lacking, {"at least 3 nodes", "has 2"}));
  EXPECT_EQ(books.standing(Level::kPeers).failed.sequence, 1);
  EXPECT_TRUE(books.done.empty());
}

TEST(Council, DisksWaitForANodeThatIsAwayRatherThanGoWithoutParity) {
  Books books(1, 1, {.parity = 1});
  books.add_disks();
  books.nodes[1].report.node->draining = true;
  books.save(1, Level::kDisk);
  books.pass(kAWhile);
  EXPECT_TRUE(books.done.empty());
  EXPECT_TRUE(contains(books.standing(Level::kDisk).waiting, {"parity 1 needs 2 nodes"}));
  books.nodes[1].report.node->draining = false;
  books.pass(kAWhile);
  EXPECT_EQ(books.standing(Level::kDisk).step, 1);
  EXPECT_EQ(steps_done(books, Duty::Persist).size(), 2U);
}

TEST(Council, ARequiredSaveThatHasLostAPartFailsSoThatItsSlotsComeFree) {
  Books books(3, 0, {.parity = 1});
  books.save(1, Level::kPeers, Level::kPeers);
  books.nodes[2].run().holdings.clear();
  books.pass(Millis(5000));
  EXPECT_EQ(books.standing(Level::kPeers).failed.sequence, 0);
  books.pass(Millis(6000));
  EXPECT_EQ(books.standing(Level::kPeers).failed_step, 1);
}

TEST(Council, AReportThatIsRefusedChangesNothing) {
  Books books(3, 0, {.parity = 1});
  books.save(1, Level::kPeers);
  books.pass(kAWhile);
  const std::vector<std::function<void(proto::ReportT&)>> flaws = {
      [](auto& report) { report.node->domain.clear(); },
      [](auto& report) { report.runs.push_back(report.runs[0]); },
      [](auto& report) { report.runs[0]->run->root = "relative"; },
      [](auto& report) { report.runs[0]->wanted.pop_back(); },
      [](auto& report) { report.runs[0]->heard->rungs.pop_back(); },
      [](auto& report) { report.runs[0]->holdings.push_back(report.runs[0]->holdings[0]); },
      [](auto& report) { report.runs[0]->holdings[0]->parts[0].rank = 3; },
      [](auto& report) { report.runs[0]->holdings[0]->member = 3; },
      [](auto& report) { report.runs[0]->holdings[0]->group->parity = 3; },
      [](auto& report) { report.runs[0]->holdings[0]->group->members[1]->parts[0].rank = ~0U; }};
  for (const auto& spoil : flaws) {
    proto::ReportT report = books.nodes[0].report;
    report.runs[0]->holdings[0]->damaged = true;
    spoil(report);
    EXPECT_EQ(books.council->receive("1", report, books.now).code(), Code::kInvalid);
    EXPECT_EQ(books.survives(), 1);
  }
}

TEST(Council, ANodeThatDropsARunTakesItsPartsAlongAndIsNotMissed) {
  Books books(3, 0, {.parity = 1});
  books.save(1, Level::kPeers);
  books.pass(kAWhile);
  proto::ReportT report = books.nodes[2].report;
  report.runs.clear();
  must(books.council->receive("3", report, books.now));
  EXPECT_EQ(books.survives(), 0);
  EXPECT_EQ(books.overview().runs.at(0)->ranks, 2U);
  books.kill(2);
  books.kill(1);
  must(books.council->receive("1", proto::LocateT{.run = std::string(32, 'a')}, books.now));
  const auto sends = books.council->tick(books.term, books.now).sends;
  const auto census = must(cluster::decode_as<proto::CensusT>(sends.back().bytes));
  EXPECT_EQ(census.absent, std::vector<std::string>({"n1"}));
  ASSERT_EQ(census.inventories.size(), 1U);
  proto::CensusT expected = census;
  expected.inventories[0]->holdings = books.nodes[0].run().holdings;
  EXPECT_EQ(cluster::encode(census), cluster::encode(expected));
}

TEST(Council, OrdersForAWideGroupNameAllItsMembersAndUnfoldOnlySoFar) {
  Books books(40, 0, {.parity = 2, .group_size = 40});
  books.save(1, Level::kPeers);
  books.pass(Millis(150));
  books.kill(39);
  books.boot(39);
  books.nodes[39].report.node->realm = books.nodes[39].report.node->epoch = 1;
  must(books.council->receive("41", books.nodes[39].report, books.now));
  const auto sends = books.council->tick(books.term, books.now).sends;
  const auto sent = std::ranges::find(sends, "41", &coordinator::Effects::Send::caller);
  ASSERT_NE(sent, sends.end());
  const auto orders = must(cluster::decode_as<proto::OrdersT>(sent->bytes));
  ASSERT_EQ(orders.tasks.size(), 1U);
  ASSERT_EQ(orders.tasks[0]->sources.size(), 39U);
  for (const auto& source : orders.tasks[0]->sources)
    EXPECT_EQ(cluster::id_of(*source->holdings.at(0)->group),
              cluster::id_of(*orders.tasks[0]->group));
  EXPECT_LT(cluster::encode(orders).size(), 11 * sent->bytes.size());
}

TEST(Council, InALargeClusterCommitsAreToldAtOnceAndProgressLater) {
  Books books(3, 0, {.parity = 1, .paced_as = 12500});
  books.save(1, Level::kPeers);
  books.pass(Millis(150));
  EXPECT_EQ(rung(*books.nodes[0].orders.standing, Level::kPeers).step, 1);
  books.nodes[1].run().work = 7;
  books.pass(Millis(5000));
  EXPECT_EQ(books.nodes[0].orders.standing->work, 0U);
  books.now += Millis(books.nodes[0].orders.run->timeout_ms / 8);
  books.pass(Millis(50));
  EXPECT_EQ(books.nodes[0].orders.standing->work, 7U);
}

TEST(Membership, ANodeThatIsLongGoneIsForgottenAndAnotherTakesItsPlaceAfresh) {
  Books books(3, 0, {.parity = 1});
  books.save(1, Level::kPeers);
  books.pass(kAWhile);
  books.kill(1);
  books.now += std::chrono::hours(25);
  books.pass(kAWhile);
  EXPECT_EQ(books.overview().nodes.size(), 2U);
  books.boot(7);
  books.pass(Millis(4000));
  EXPECT_EQ(books.overview().nodes.at(2)->node->name, "n7");
  EXPECT_EQ(books.survives(), 1);
}

TEST(Membership, ASilentNodeIsLostAndItsNameIsFreeOnlyThen) {
  Books books(2, 0, {.node_timeout = Millis(3000)});
  books.nodes[1].up = false;
  proto::ReportT twin = books.nodes[1].report;
  twin.node->incarnation = 99;
  books.pass(Millis(2500));
  EXPECT_TRUE(books.overview().nodes.at(1)->alive);
  must(books.council->receive("twin", twin, books.now));
  EXPECT_NE(books.overview().nodes.at(1)->node->incarnation, 99U);
  books.pass(Millis(1000));
  EXPECT_FALSE(books.overview().nodes.at(1)->alive);
  must(books.council->receive("twin", twin, books.now));
  EXPECT_TRUE(books.overview().nodes.at(1)->alive);
}

}  // namespace
}  // namespace ckpt::test
