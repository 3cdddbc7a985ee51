#include "sidecar/ascent.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace ckpt::sidecar {
namespace {

// A save that is quick to fail can do so before its own call has returned, and with it the ticket.
TEST(Ascent, ASavesOwnFailureIsLeftForALaterCallAndToldOnce) {
  proto::ProgressT progress;
  progress.standing = std::make_unique<proto::StandingT>();
  progress.standing->rungs.resize(cluster::kLevels.size());
  for (auto& rung : progress.standing->rungs) rung = std::make_unique<proto::RungT>();
  cluster::rung(*progress.standing, Level::kPeers) = {
      .failed = {1, 5},
      .failed_step = 50,
      .code = static_cast<std::uint8_t>(Code::kNoMemory),
      .error = "no room"};
  Ascent ascent(1, Millis(1000));
  ascent.hear(progress, Time());

  EXPECT_FALSE(ascent.report_until(4));
  EXPECT_FALSE(ascent.was_reported(Level::kPeers, 5));
  EXPECT_THAT(ascent.report_until(5).value_or(Error()).message,
              testing::StartsWith("step 50 has not reached the level 'peers': no room"));
  EXPECT_FALSE(ascent.report_until(6));
}

}  // namespace
}  // namespace ckpt::sidecar
