// Who leads. Agents follow the highest epoch, and so fence a leader that has been replaced.
#pragma once

#include <memory>

#include "council.h"

namespace ckpt::coordinator {

class Election {
 public:
  virtual ~Election() = default;
  // Nothing unless this process is sure to be the only leader at that time.
  virtual std::optional<Term> term(Time now) = 0;
};

// Leads at once, in the next epoch of a folder that it locks.
Result<std::unique_ptr<Election>> elect_alone(const std::string& folder);

struct EtcdSettings {
  std::vector<std::string> urls;
  std::string prefix = "/ckpt";
  Millis lease{3000};
};
// Campaigns on a thread of its own, and resigns when destroyed.
Result<std::unique_ptr<Election>> elect_by_etcd(const EtcdSettings& settings);

}  // namespace ckpt::coordinator
