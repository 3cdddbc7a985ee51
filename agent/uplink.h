// The agent's side of the control plane. It reports to every coordinator, and obeys the one in the
// highest epoch.
#pragma once

#include <map>

#include "cluster/pace.h"
#include "cluster/term.h"
#include "host.h"
#include "net/switchboard.h"

namespace ckpt::agent {

// For the main thread.
class Uplink {
 public:
  Uplink(Host& host, std::unique_ptr<net::Lines> lines, const std::vector<std::string>& addresses);

  // Waits as Lines::poll does, and gives the leader's Orders and Census messages.
  std::vector<cluster::Message> poll(std::span<const pollfd> others, Millis timeout);
  // Adds whom this node follows. Sends it where it is news, and otherwise a sign of life.
  void report(proto::ReportT report, Time now);
  void ask_leader(const cluster::Message& question);

  [[nodiscard]] bool has_leader() const { return leader_.has_value(); }
  // Of the last leader; its epoch is 0 before the first.
  [[nodiscard]] cluster::Term term() const { return term_; }
  [[nodiscard]] const std::string& peers_lacking() const { return peers_lacking_; }

 private:
  struct Line {
    std::string address;
    Time heard;
    Time next_beat;
    std::uint64_t reported = 0;  // the edition
    bool missed_orders = false;
    std::string complaint;  // the last that was logged
  };
  bool is_leader(std::size_t line, cluster::Term term, Time now);
  void complain(Line& line, const std::string& text);

  Host& host_;
  std::unique_ptr<net::Lines> connections_;
  std::vector<Line> lines_;
  std::optional<std::size_t> leader_;
  Time leader_heard_;
  cluster::Term term_;
  std::map<std::uint64_t, std::uint64_t> epochs_;  // the highest in each realm
  std::string peers_lacking_;
  cluster::Pace pace_;
  cluster::Crier crier_;
};

}  // namespace ckpt::agent
