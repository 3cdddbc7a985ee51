// ckpt-coordinator: its options, and the loop between its socket and its logic.
#include "base/log.h"
#include "daemon/command_line.h"
#include "daemon/process.h"
#include "election.h"
#include "net/switchboard.h"

namespace ckpt::coordinator {
namespace {

constexpr Millis kPulseEvery{100};

struct Settings {
  std::string listen;
  std::string state;
  std::string key;
  EtcdSettings etcd;
  Policy policy;
};

void take_calls(net::Switchboard& board, Council& council, int wake, Millis timeout) {
  for (net::Switchboard::Call& call : board.poll(wake, timeout)) {
    const auto take = [&]() -> Status {
      CKPT_TRY(call.bytes);
      CKPT_LET(cluster::Message message, cluster::decode(*call.bytes));
      return council.receive(call.caller, std::move(message), Clock::now());
    };
    const Status taken = take();
    if (taken) continue;
    log_refusal("a message", taken.error().message);
    board.send(call.caller, cluster::encode(cluster::refusal(taken.error())));
  }
}

Status serve(const Settings& settings) {
  if (settings.policy.parity >= settings.policy.group_size) {
    return fail(Code::kInvalid,
                "--group-size counts the parity too, so it must be over --parity {}",
                settings.policy.parity);
  }
  if (settings.etcd.urls.empty() && settings.state.empty())
    return fail(Code::kInvalid, "--state DIR is needed, or else --etcd URL");
  const daemon::StopSignals signals;
  CKPT_LET(const auto key, net::Key::load(settings.key));
  CKPT_LET(const net::Endpoint endpoint, net::Endpoint::parse(settings.listen));
  CKPT_LET(const auto board, net::Switchboard::listen(endpoint, key));
  CKPT_LET(const auto election,
           settings.etcd.urls.empty() ? elect_alone(settings.state) : elect_by_etcd(settings.etcd));
  log_info("the coordinator listens on " + board->address());

  Council council(settings.policy, Clock::now());
  Time next_pulse;
  for (proto::PulseT last; !signals.arrived();) {
    take_calls(*board, council, signals.descriptor(), kPulseEvery);
    const Time now = Clock::now();
    const Effects effects = council.tick(election->term(now), now);
    for (const std::string& line : effects.news) log_info(line);
    // Sending is also how a closed connection is noticed.
    const proto::PulseT pulse = council.pulse();
    if (now >= next_pulse || pulse.epoch != last.epoch ||
        pulse.peers_lacking != last.peers_lacking) {
      next_pulse = now + kPulseEvery;
      last = pulse;
      for (const Caller& gone : board->broadcast(cluster::encode(pulse)))
        council.hang_up(gone, now);
    }
    for (const Effects::Send& send : effects.sends) {
      if (!board->send(send.caller, send.bytes)) council.hang_up(send.caller, now);
    }
  }
  return {};
}

}  // namespace
}  // namespace ckpt::coordinator

int main(int argc, char** argv) {
  using ckpt::Millis;
  ckpt::coordinator::Settings settings;
  ckpt::daemon::CommandLine line(
      "ckpt-coordinator", "Decides which saves a cluster's agents protect, write and repair.");
  line.add_required("--listen", "HOST:PORT", settings.listen, "Where agents reach it");
  line.add("--state", "DIR", settings.state, "Holds its epoch; needed without --etcd");
  line.add("--key", "FILE", settings.key, "From `ckpt keygen`; needed beyond loopback");
  line.add_number("--parity", settings.policy.parity, 0, 127,
                  "Node losses that a parity group survives");
  line.add_number("--group-size", settings.policy.group_size, 1, 255,
                  "Nodes in a parity group, the parity included");
  line.add_seconds("--node-timeout", settings.policy.node_timeout, Millis(1000),
                   "Silence after which a node counts as lost");
  line.add_list("--etcd", "URL", settings.etcd.urls,
                "Elects one leader among several coordinators");
  line.add("--etcd-prefix", "KEY", settings.etcd.prefix, "Tells clusters in one etcd apart");
  line.add_seconds("--lease", settings.etcd.lease, Millis(2000),
                   "After how long a silent leader is replaced");
  return line.run(argc, argv, [&] { return ckpt::coordinator::serve(settings); });
}
