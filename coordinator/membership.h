// Which nodes there are, and which of them are alive. Pure.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/thread.h"
#include "cluster/messages.h"

namespace ckpt::coordinator {

using Caller = std::string;

class Membership {
 public:
  struct Member {
    proto::ReportT report;  // its last
    Caller caller;          // empty while it is lost
    Time heard;

    [[nodiscard]] bool is_alive() const { return !caller.empty(); }
  };

  explicit Membership(Millis timeout) : timeout_(timeout) {}

  // True if the node was not alive on that connection before. A second agent of one name is passed
  // over, and refused once the first has shown that it still runs.
  Result<bool> report(const Caller& caller, proto::ReportT report, Time now);
  // False if the caller is no node that is alive.
  bool hear(const Caller& caller, Time now);
  // These give the nodes that they make lost.
  std::vector<std::string> hang_up(const Caller& caller, Time now);
  std::vector<std::string> expire(Time now);

  [[nodiscard]] const std::map<std::string, Member>& members() const { return members_; }
  // Those that are alive, or were so recently that they may be restarting.
  [[nodiscard]] std::size_t expected(Time now) const;

 private:
  Millis timeout_;
  std::map<std::string, Member> members_;
  std::map<Caller, std::string> names_;
  std::map<Caller, Time> rivals_;  // when each first claimed a name that was taken
};

}  // namespace ckpt::coordinator
