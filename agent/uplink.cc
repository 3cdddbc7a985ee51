#include "uplink.h"

#include "base/log.h"

namespace ckpt::agent {
namespace {

constexpr Millis kLeaderSilence{2000};
constexpr Millis kRedialAfter{5000};

}  // namespace

Uplink::Uplink(Host& host, std::unique_ptr<net::Lines> lines,
               const std::vector<std::string>& addresses)
    : host_(host), connections_(std::move(lines)) {
  for (const std::string& address : addresses) lines_.push_back({address, host.now()});
}

void Uplink::complain(Line& line, const std::string& text) {
  if (text != std::exchange(line.complaint, text))
    log_warning(fmt::format("the coordinator at {} {}", printable(line.address), printable(text)));
}

bool Uplink::is_leader(std::size_t line, cluster::Term term, Time now) {
  const auto [realm, epoch] = term;
  const auto known = epochs_.find(realm);
  if (known != epochs_.end() && epoch < known->second) {
    complain(lines_[line], fmt::format("is fenced: its epoch {} is older than {}; if its --state "
                                       "or etcd was put back from a copy, empty it",
                                       epoch, known->second));
    return false;
  }
  // Epochs of two realms cannot be compared, so the one that came first keeps the lead.
  if (leader_ && realm != term_.realm && line != *leader_) {
    complain(lines_[line], "is ignored: it shares no etcd with the one that leads");
    return false;
  }
  if (leader_ != line || known == epochs_.end() || epoch != known->second) {
    log_info(fmt::format("following the coordinator at {}, in epoch {}",
                         printable(lines_[line].address), epoch));
    lines_[line].complaint.clear();
    crier_.hurry();
  }
  if (std::exchange(lines_[line].missed_orders, false))
    connections_->redial(line);  // it then repeats them
  leader_ = line;
  leader_heard_ = now;
  term_ = term;
  epochs_[realm] = epoch;
  return true;
}

std::vector<cluster::Message> Uplink::poll(std::span<const pollfd> others, Millis timeout) {
  std::vector<cluster::Message> messages;
  const std::vector<net::Lines::Arrival> arrivals = connections_->poll(others, timeout);
  const Time now = host_.now();
  for (const auto& [index, bytes] : arrivals) {
    Line& line = lines_[index];
    line.heard = now;
    Result<cluster::Message> message = cluster::decode(bytes);
    if (!message) {
      complain(line, "cannot be understood: " + message.error().message);
    } else if (const auto* pulse = std::get_if<proto::PulseT>(&*message)) {
      if (!pulse->leading && leader_ == index) leader_heard_ = Time();
      if (pulse->leading && is_leader(index, cluster::term_of(*pulse), now)) {
        peers_lacking_ = pulse->peers_lacking;
        pace_ = cluster::Pace::of(*pulse);
      }
    } else if (const auto* orders = std::get_if<proto::OrdersT>(&*message)) {
      const bool obeyed = is_leader(index, cluster::term_of(*orders), now);
      line.missed_orders = !obeyed;
      if (obeyed) messages.push_back(*std::move(message));
    } else if (const auto* refused = std::get_if<proto::RefusedT>(&*message)) {
      complain(line, "refuses this agent: " + refused->error);
    } else if (std::holds_alternative<proto::ResendT>(*message)) {
      line.reported = 0;
    } else if (leader_ == index) {
      messages.push_back(*std::move(message));
    }
  }
  if (leader_ && now > leader_heard_ + kLeaderSilence) {
    log_warning("no coordinator leads; saves go on, but only to this node's memory");
    leader_.reset();
    peers_lacking_.clear();
    pace_ = {};
  }
  return messages;
}

void Uplink::report(proto::ReportT report, Time now) {
  report.node->realm = term_.realm;
  report.node->epoch = term_.epoch;
  const std::string& bytes = crier_.offer(std::move(report), pace_, now);
  for (std::size_t index = 0; index < lines_.size(); ++index) {
    Line& line = lines_[index];
    if (now > line.heard + kRedialAfter) {
      complain(line, "does not answer; check its address, and that both sides have the same --key");
      connections_->redial(index);
      line.heard = now;
    }
    if (line.reported != crier_.edition()) {
      line.reported = connections_->send(index, bytes) ? crier_.edition() : 0;
    } else if (now >= line.next_beat) {
      connections_->send(index, cluster::encode(proto::BeatT()));
      // A coordinator that has restarted learns of this node only from its next beat.
      line.next_beat = now + (now > line.heard + pace_.beat ? cluster::Pace() : pace_).beat;
    }
  }
}

void Uplink::ask_leader(const cluster::Message& question) {
  if (leader_) connections_->send(*leader_, cluster::encode(question));
}

}  // namespace ckpt::agent
