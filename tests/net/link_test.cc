// Control connections on loopback, and the messages that they carry.
#include "net/link.h"

#include <zmq.h>

#include "net/address.h"
#include "net/messages.h"
#include "support/support.h"

namespace ckpt::test {
namespace {

using namespace net;

// Polls both ends, since the hub lets guests in while it polls. Gives what `receiver` got.
std::vector<Arrival> receive(Link& receiver, Link& other, std::size_t count) {
  std::vector<Arrival> arrivals;
  for (const Time end = Clock::now() + kPatience; arrivals.size() < count && Clock::now() < end;) {
    EXPECT_TRUE(other.poll(-1, Millis(0)).empty());
    for (Arrival& arrival : receiver.poll(-1, Millis(5))) arrivals.push_back(std::move(arrival));
  }
  return arrivals;
}

TEST(Link, MessagesArriveInOrderWithTheirSendersRank) {
  constexpr std::size_t kCount = 3000;
  const Hub hub = must(listen(kLoopback, 3));
  const auto guest = must(connect(hub.invitation, 2));
  for (const bool upward : {true, false}) {
    Link& sender = upward ? *guest : *hub.link;
    for (std::size_t i = 0; i < kCount; ++i)
      ASSERT_TRUE(sender.send(upward ? 0 : 2, std::to_string(i)));
    const std::vector<Arrival> arrivals = receive(upward ? *hub.link : *guest, sender, kCount);
    ASSERT_EQ(arrivals.size(), kCount);
    for (std::size_t i = 0; i < kCount; ++i) {
      ASSERT_EQ(arrivals[i].rank, upward ? 2 : 0);
      ASSERT_EQ(arrivals[i].bytes, std::to_string(i));
    }
  }
}

TEST(Link, AGuestWithAnotherKeyIsTurnedAwayAndAnInvitedOneStillGetsIn) {
  const Hub hub = must(listen(kLoopback, 2));
  Invitation other = hub.invitation;
  ASSERT_EQ(zmq_curve_keypair(other.guest_public.data(), other.guest_secret.data()), 0);
  const auto stranger = must(connect(other, 1));
  stranger->send(0, "uninvited");
  EXPECT_FALSE(receive(*stranger, *hub.link, 1).at(0).bytes);

  const auto guest = must(connect(hub.invitation, 1));
  ASSERT_TRUE(guest->send(0, "invited"));
  EXPECT_EQ(receive(*hub.link, *guest, 1).at(0).bytes, "invited");
}

TEST(Link, EachEndLearnsThatTheOtherIsGone) {
  Hub hub = must(listen(kLoopback, 3));
  std::vector<std::unique_ptr<Link>> guests;
  for (const int rank : {1, 2}) {
    guests.push_back(must(connect(hub.invitation, rank)));
    ASSERT_TRUE(guests.back()->send(0, "here"));
    ASSERT_EQ(receive(*hub.link, *guests.back(), 1).size(), 1U);
  }
  const Time deadline = Clock::now() + kPatience;
  guests.pop_back();
  while (hub.link->send(2, "ping") && Clock::now() < deadline) hub.link->poll(-1, Millis(5));
  EXPECT_FALSE(hub.link->send(2, "ping"));

  hub.link.reset();
  std::vector<Arrival> arrivals;
  while (arrivals.empty() && Clock::now() < deadline) arrivals = guests[0]->poll(-1, Millis(5));
  EXPECT_FALSE(arrivals.at(0).bytes);
}

TEST(Messages, RoundTripAndAreRefusedWhenCutShort) {
  const std::string bytes =
      encode(wire::FailedT{.sequence = 3, .step = 30, .code = 5, .error = "full"});
  const auto failed = std::get<wire::FailedT>(must(decode_message(bytes)));
  EXPECT_EQ(failed.step, 30);
  EXPECT_TRUE(fails(status_of(failed), Code::kIo, {"full"}));
  // What follows the text's NUL is padding.
  for (std::size_t size = 0; size <= bytes.find("full") + 4; ++size) {
    ASSERT_TRUE(fails(decode_message(bytes.substr(0, size)), Code::kInvalid)) << size;
  }
}

TEST(Messages, HoldingsRoundTripAndImpossibleOnesAreRefused) {
  Tensor w = shard("w", {4, 6}, {2, 0}, {2, 6}, 0);
  const layout::Holdings good = must(layout::describe({{w.view()}, {{"count", Value()}}}));
  EXPECT_TRUE(must(decode_holdings(encode(good))) == good);
  std::vector<layout::Holdings> bad(3, good);
  bad[0][0].box.start = {3, 0};
  bad[1][0].tied_item = 1;
  bad[2][0].strides = {1};
  for (const layout::Holdings& holdings : bad) EXPECT_FALSE(decode_holdings(encode(holdings)));
}

}  // namespace
}  // namespace ckpt::test
