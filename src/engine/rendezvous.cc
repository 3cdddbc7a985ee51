#include "engine/rendezvous.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/sizes.h"
#include "net/address.h"

namespace ckpt::engine {
namespace {

// These go through the trainer's all-gather as plain bytes.
struct Outcome {
  std::uint64_t code = 0;
  std::array<char, 504> message{};
};
struct Greeting {
  std::uint64_t wire_version = net::kWireVersion;
  std::int64_t rank = 0;
  Hash network;
  Outcome outcome;
};
struct Welcome {
  Outcome outcome;
  std::uint64_t attempt = 0;
  std::array<char, 64> run_id{};
  net::Invitation invitation;
};

template <std::size_t kSize>
void put_text(std::array<char, kSize>& field, const std::string& text) {
  text.copy(field.data(), kSize - 1);
}

Outcome outcome_of(const Status& status) {
  Outcome outcome{static_cast<std::uint64_t>(status.code())};
  if (!status) put_text(outcome.message, status.error().message);
  return outcome;
}

Status status_of(const Outcome& outcome, std::size_t rank) {
  if (outcome.code == 0) return {};
  return fail(static_cast<Code>(outcome.code), "rank {}: {}", rank, outcome.message.data());
}

template <typename T>
Result<std::vector<T>> gather(const Options& options, const T& mine) {
  std::vector<T> all(options.world_size);
  CKPT_TRY(options.all_gather(std::as_bytes(std::span(&mine, 1)),
                              std::as_writable_bytes(std::span(all))));
  return all;
}

Status check_options(const Options& options) {
  const auto refuse = [](const char* rule) { return fail(Code::kInvalid, "{}", rule); };
  constexpr Millis kYear = std::chrono::hours(24 * 366);
  if (options.keep < 0 || options.keep_every < 0)
    return refuse("keep and keep_every cannot be negative");
  if (options.slots < 2 || options.slots > 4) return refuse("slots must be 2, 3 or 4");
  if (options.threads < 0 || options.threads > 256) return refuse("threads must be from 0 to 256");
  if (options.compare_every < 1) return refuse("compare_every must be at least 1");
  if (options.timeout <= Millis(0) || options.timeout > kYear) {
    return refuse("timeout must be positive, and at most a year");
  }
  for (const Millis time : {options.store_interval, options.drain_timeout}) {
    if (time < Millis(0) || time > kYear) {
      return refuse("store_interval and drain_timeout must be from 0 to a year");
    }
  }
  if (const char* agent = std::getenv("CKPT_AGENT"); agent != nullptr && *agent != '\0') {
    return fail(Code::kUnsupported, "CKPT_AGENT is set, but this version has no agent; unset it");
  }
  return {};
}

Status prepare(const std::string& root, const Options& options, Meeting& meeting) {
  CKPT_TRY(check_options(options));
  CKPT_LET(meeting.store, store::open_store(root));
  return {};
}

Status claim(const Options& options, Meeting& meeting) {
  CKPT_LET(meeting.claim,
           with_deadline(options.timeout, "opening " + printable(meeting.store->path("")),
                         [store = meeting.store] { return claim_attempt(*store); }));
  return {};
}

Status host(const Options& options, bool one_network, Meeting& meeting, Welcome& welcome) {
  CKPT_LET(const std::string address,
           one_network ? Result<std::string>(net::kLoopback) : net::outward_address());
  CKPT_LET(net::Hub hub, net::listen(address, options.world_size));
  CKPT_TRY(claim(options, meeting));
  meeting.link = std::move(hub.link);
  welcome.invitation = hub.invitation;
  welcome.attempt = meeting.claim.attempt;
  put_text(welcome.run_id, meeting.claim.run_id);
  return {};
}

Status join(const Options& options, const Welcome& welcome, Meeting& meeting) {
  meeting.claim = {welcome.run_id.data(), welcome.attempt};
  CKPT_TRY(with_deadline(
      options.timeout, "opening " + printable(meeting.store->path("")),
      [store = meeting.store, run = meeting.claim] { return check_claim(*store, run); }));
  CKPT_LET(meeting.link, net::connect(welcome.invitation, options.rank));
  return {};
}

}  // namespace

Result<Meeting> meet(const std::string& root, const Options& options) {
  if (options.world_size < 1 || options.world_size > kMaxRanks || options.rank < 0 ||
      options.rank >= options.world_size) {
    return fail(Code::kInvalid, "rank {} of world size {} is out of range", options.rank,
                options.world_size);
  }
  Meeting meeting;
  const Status prepared = prepare(root, options, meeting);
  if (options.world_size == 1) {
    CKPT_TRY(prepared);
    CKPT_TRY(claim(options, meeting));
    return meeting;
  }
  if (!options.all_gather) return fail(Code::kInvalid, "several ranks need an all_gather callback");

  const Greeting mine{
      .rank = options.rank, .network = net::network_identity(), .outcome = outcome_of(prepared)};
  CKPT_LET(const std::vector<Greeting> greetings, gather(options, mine));
  bool one_network = true;
  for (std::size_t rank = 0; rank < greetings.size(); ++rank) {
    if (greetings[rank].wire_version != net::kWireVersion ||
        std::cmp_not_equal(greetings[rank].rank, rank)) {
      return fail(Code::kInvalid,
                  "rank {} runs another version of ckpt, or all_gather is out of order", rank);
    }
    CKPT_TRY(status_of(greetings[rank].outcome, rank));
    one_network = one_network && greetings[rank].network == mine.network;
  }

  Welcome welcome{};
  if (options.rank == 0) welcome.outcome = outcome_of(host(options, one_network, meeting, welcome));
  CKPT_LET(const std::vector<Welcome> welcomes, gather(options, welcome));
  CKPT_TRY(status_of(welcomes[0].outcome, 0));

  const Status joined = options.rank == 0 ? Status() : join(options, welcomes[0], meeting);
  CKPT_LET(const std::vector<Outcome> outcomes, gather(options, outcome_of(joined)));
  for (std::size_t rank = 0; rank < outcomes.size(); ++rank)
    CKPT_TRY(status_of(outcomes[rank], rank));
  return meeting;
}

}  // namespace ckpt::engine
