// Epochs, leaders, joining and leaving.
#include "replica_scenario.h"

namespace ckpt::sim::replicated {
namespace {

class Epochs : public testing::Test {
 protected:
  void SetUp() override { ASSERT_TRUE(world.advance(3)); }

  Checked world{{.ranks = 2}};
  Group& a = world.start("a");
  Group& b = world.start("b");
  Group& c = world.start("c");
};

TEST_F(Epochs, AChangeOfLeaderCostsNoGroupItsState) {
  const int loads = a.loads + b.loads + c.loads;
  for (int round = 0; round < 30; ++round) {
    world.pass(Millis(10 * round));
    world.replace_leader();
    ASSERT_TRUE(world.advance(1));
  }
  EXPECT_EQ(a.loads + b.loads + c.loads, loads);
  EXPECT_EQ(world.history.foundings(), 1);
}

TEST_F(Epochs, AGroupThatWasLeftBehindNeverGoesOnFromItsOwnState) {
  a.frozen = true;
  ASSERT_TRUE(world.advance(10));
  const Step left_at = step_of(a);
  world.kill(b);
  world.kill(c);
  world.replace_leader();
  a.frozen = false;
  world.pass(Millis(4000));
  EXPECT_LE(step_of(a), left_at + 1);
  EXPECT_THAT(a.sight().view->waiting,
              AllOf(HasSubstr("'b', 'c'"), HasSubstr("may yet come back")));
  ASSERT_TRUE(world.advance(1));
  EXPECT_EQ(world.history.foundings(), 2);
  EXPECT_GT(step_of(a), left_at + 4);  // from the others' checkpoint
}

TEST_F(Epochs, ANewcomerWaitsWhileTheOnlyGroupsWithTheStateAreSilent) {
  a.frozen = b.frozen = c.frozen = true;
  const Group& d = world.start("d");
  world.pass(Millis(4000));
  EXPECT_FALSE(d.sight().mark);
  b.frozen = false;
  ASSERT_TRUE(world.advance(2));
  EXPECT_EQ(world.history.foundings(), 1);
}

TEST_F(Epochs, WithoutItsRecordsALeaderWaitsForEveryMemberOfTheLastEpoch) {
  c.frozen = true;
  world.coordinators.stored[world.coordinators.stored.size() / 2] ^= 1;
  world.replace_leader();
  world.pass(Millis(500));
  const Step before = step_of(a);
  world.pass(Millis(3000));
  EXPECT_EQ(count_news(world, "cannot be read"), 1);
  EXPECT_EQ(step_of(a), before);
  c.frozen = false;
  ASSERT_TRUE(world.advance(2));
  EXPECT_EQ(world.history.foundings(), 1);
}

TEST_F(Epochs, ANameInUseIsRefusedAndThatOfADeadGroupIsNot) {
  const int epochs = count_news(world, "begins epoch");
  const Group& twin = world.start("a");
  world.pass(Millis(1500));
  EXPECT_EQ(twin.error.value().code, Code::kExists);
  EXPECT_EQ(count_news(world, "begins epoch"), epochs);
  b.frozen = true;
  const Group& successor = world.start("b");
  ASSERT_TRUE(world.advance(2));
  EXPECT_FALSE(successor.error);
  b.frozen = false;
  world.pass(Millis(1500));
  EXPECT_EQ(b.error.value().code, Code::kExists);
}

TEST(Namesakes, OneThatReachesANewLeaderFirstDoesNotTakeTheRunFromAHealthyGroup) {
  Checked world({});
  Group& a = world.start("a");
  ASSERT_TRUE(world.advance(3));
  world.replace_leader();
  a.frozen = true;
  const Group& twin = world.start("a");
  world.pass(Millis(500));
  a.frozen = false;
  ASSERT_TRUE(world.pass_until([&] { return twin.has_ended() || a.has_ended(); }));
  EXPECT_EQ(twin.error.value().code, Code::kExists);
  EXPECT_TRUE(world.advance(2));
  EXPECT_EQ(world.history.foundings(), 1);
}

TEST_F(Epochs, TheOddOneOfThreeIsHealedAndOfTwoBothAreStopped) {
  const int loads = b.loads;
  world.flip_a_bit(b);
  ASSERT_TRUE(world.advance(12));
  EXPECT_EQ(b.loads, loads + 1);
  EXPECT_THAT(a.sight().view->divergence, AllOf(HasSubstr("state of 'b'"), HasSubstr("in 'w'")));
  world.kill(c);
  world.flip_a_bit(a);
  world.pass(Millis(3000));
  for (const Group* group : {&a, &b})
    EXPECT_THAT(group->error.value().message,
                AllOf(HasSubstr("in 'w'"), HasSubstr("no state has a majority")));
}

TEST_F(Epochs, TheLastToLeaveHandsItsStateOver) {
  const Group& d = world.start("d");
  ASSERT_TRUE(world.pass_until([&] { return d.sight().view->admitted; }));
  a.leaves = b.leaves = c.leaves = true;
  ASSERT_TRUE(world.advance(2));
  EXPECT_EQ(count_news(world, "has left"), 3);
  EXPECT_EQ(world.history.foundings(), 1);
}

TEST_F(Epochs, TheLastGroupsStayUntilTheLastStepIsSaved) {
  world.saves_end = false;
  a.leaves = b.leaves = c.leaves = true;
  world.pass(Millis(3000));
  EXPECT_EQ(world.groups.size(), 1 + std::ranges::count_if(world.groups, [](const auto& group) {
                                   return group.sight().view->scribe == 0;
                                 }));
  world.saves_end = true;
  world.pass(Millis(1000));
  EXPECT_TRUE(world.groups.empty());
}

TEST_F(Epochs, ANewLeaderFindsAStepThatOnlyItsRecordAndTheVotesTellOf) {
  ASSERT_TRUE(world.pass_until([&] {
    return a.is_computing() && b.is_computing() && c.is_computing() && step_of(a) == step_of(b) &&
           step_of(a) == step_of(c);
  }));
  for (Group* group : {&a, &b, &c}) group->deaf_after_voting = true;
  c.last_step = true;
  const int epochs = count_news(world, "begins epoch");
  const std::string before = world.coordinators.stored;
  ASSERT_TRUE(world.pass_until([&] { return world.coordinators.stored != before; }));
  ASSERT_EQ(count_news(world, "begins epoch"), epochs + 1);
  ASSERT_TRUE(a.has_voted() && b.has_voted());
  world.kill(c);
  for (Group* group : {&a, &b}) {
    group->deaf_after_voting = false;
    group->break_connections(Millis(0));
  }
  world.replace_leader();
  ASSERT_TRUE(world.advance(2));
  EXPECT_EQ(world.history.foundings(), 1);
}

TEST_F(Epochs, AJoinerThatHangsHoldsUpNoOtherAndIsCheckedAgainWhenItWakes) {
  Group& hung = world.start("d");
  hung.hangs = true;
  world.pass(world.settings.patience + Millis(500));
  const Group& successor = world.start("d");
  world.pass(Millis(2000));
  EXPECT_TRUE(successor.sight().is_seated());
  hung.hangs = false;
  world.pass(Millis(1000));
  EXPECT_EQ(hung.error.value().code, Code::kExists);
}

TEST_F(Epochs, AfterThreeWithoutAStepTheGroupThatCameLastIsRefused) {
  Group& d = world.start("d");
  ASSERT_TRUE(world.advance(2));
  ASSERT_TRUE(world.pass_until([&] { return d.is_computing(); }));
  const int epochs = count_news(world, "begins epoch");
  d.isolated = true;
  ASSERT_TRUE(world.pass_until([&] { return d.has_ended(); }));
  EXPECT_THAT(d.error.value().message, HasSubstr("the exchange keeps failing: a peer is out of"));
  EXPECT_EQ(count_news(world, "could not exchange"), 3);
  EXPECT_EQ(count_news(world, "begins epoch"), epochs + 3);
  EXPECT_TRUE(world.advance(2));
  EXPECT_EQ(count_news(world, "is refused"), 1);
}

TEST(Newcomers, OneThatDrawsLevelEarlyInAStepHasAShareInItsFirst) {
  for (const bool slow : {false, true}) {
    Checked world({}, 3);
    Group& a = world.start("a");
    ASSERT_TRUE(world.advance(2));
    Group& b = world.start("b");
    ASSERT_TRUE(
        world.pass_until([&] { return a.is_computing() && a.sight().view->snapshot != 0; }));
    a.hangs = true;  // a long step
    b.hangs = slow;
    world.pass(Millis(3000));
    b.hangs = false;
    world.pass(Millis(300));
    a.hangs = false;
    ASSERT_TRUE(world.pass_until([&] { return b.sight().is_seated(); }));
    EXPECT_EQ(b.sight().view->sharers, slow ? 1 : 2);
    EXPECT_TRUE(world.advance(2));
  }
}

TEST(Newcomers, OneThatDiffersIsRefusedBeforeItsFirstStepThoughTheLeaderChanges) {
  for (Step earlier = 1; earlier <= kCompareEvery; ++earlier) {
    Checked world({.ranks = 2, .longest_step = Millis(200)});
    const Group& a = world.start("a");
    ASSERT_TRUE(world.advance(earlier));
    Group& b = world.start("b");
    ASSERT_TRUE(world.pass_until([&] { return b.loads == 1; }));
    world.flip_a_bit(b);
    ASSERT_TRUE(world.pass_until([&] { return b.is_computing() && step_of(a) == step_of(b); }));
    const Step seated_at = step_of(b);
    world.replace_leader();
    ASSERT_TRUE(world.pass_until([&] { return b.has_ended(); }));
    EXPECT_EQ(step_of(b), seated_at);
    EXPECT_THAT(b.error.value().message, HasSubstr("though it has just caught up"));
    EXPECT_FALSE(a.error);
    EXPECT_TRUE(world.advance(2));
  }
}

TEST(Founders, OneThatWasWaitingToSaveStopsWaiting) {
  Checked world({.min_replicas = 2});
  Group& a = world.start("a");
  Group& b = world.start("b");
  ASSERT_TRUE(world.advance(10));
  world.coordinators.store_hangs = true;
  world.kill(b);
  const Group& c = world.start("c");
  ASSERT_TRUE(world.pass_until([&] { return c.sight().is_seated(); }));
  world.kill(a);
  Group& d = world.start("d");
  ASSERT_TRUE(world.pass_until([&] { return c.is_at_save(); }));
  world.kill(d);
  world.replace_leader();
  world.coordinators.store_hangs = false;
  ASSERT_TRUE(world.pass_until([&] { return world.history.foundings() == 2; }));
  world.start("e");
  EXPECT_TRUE(world.advance(2));
}

TEST(MinReplicas, TooFewGroupsTakeNoStep) {
  Checked world({.min_replicas = 2});
  const Group& a = world.start("a");
  world.pass(Millis(3000));
  EXPECT_THAT(a.sight().view->waiting, HasSubstr("min_replicas is 2, and 1"));
  Group& b = world.start("b");
  ASSERT_TRUE(world.advance(3));
  world.kill(b);
  world.pass(Millis(500));
  const Step before = a.sight().mark.step;
  world.pass(Millis(3000));
  EXPECT_EQ(a.sight().mark.step, before);
}

}  // namespace
}  // namespace ckpt::sim::replicated
