#include "membership.h"

#include <algorithm>

namespace ckpt::coordinator {
namespace {

constexpr Millis kRestartTime{10000};
// A dead agent's last messages have arrived within this.
constexpr Millis kLastWordsTime{300};
constexpr std::chrono::hours kRememberedFor{24};

}  // namespace

Result<bool> Membership::report(const Caller& caller, proto::ReportT report, Time now) {
  const std::string name = report.node->name;
  if (const auto known = names_.find(caller); known != names_.end() && known->second != name) {
    return fail(Code::kInvalid, "the node {} cannot change its name", in_quotes(known->second));
  }
  Member& member = members_[name];
  const bool joined = member.caller != caller;
  if (joined && member.is_alive()) {
    if (member.report.node->incarnation != report.node->incarnation) {
      if (member.heard <= rivals_.try_emplace(caller, now).first->second + kLastWordsTime)
        return false;
      return fail(Code::kExists, "another agent, at {}, is the node {}; give each its own --node",
                  printable(member.report.node->address), in_quotes(name));
    }
    names_.erase(member.caller);
  }
  member = {std::move(report), caller, now};
  names_[caller] = name;
  rivals_.erase(caller);
  return joined;
}

bool Membership::hear(const Caller& caller, Time now) {
  const auto known = names_.find(caller);
  if (known != names_.end()) members_.at(known->second).heard = now;
  return known != names_.end();
}

std::vector<std::string> Membership::hang_up(const Caller& caller, Time now) {
  rivals_.erase(caller);
  const auto known = names_.extract(caller);
  if (!known) return {};
  Member& member = members_.at(known.mapped());
  member.caller.clear();
  member.heard = now;
  return {known.mapped()};
}

std::vector<std::string> Membership::expire(Time now) {
  std::vector<std::string> lost;
  for (const auto& [name, member] : members_) {
    if (!member.is_alive() || now <= member.heard + timeout_) continue;
    hang_up(Caller(member.caller), now);
    lost.push_back(name);
  }
  std::erase_if(members_,
                [&](const auto& entry) { return now > entry.second.heard + kRememberedFor; });
  return lost;
}

std::size_t Membership::expected(Time now) const {
  return static_cast<std::size_t>(std::ranges::count_if(members_, [&](const auto& entry) {
    return entry.second.is_alive() || now < entry.second.heard + kRestartTime;
  }));
}

}  // namespace ckpt::coordinator
