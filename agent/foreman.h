// Starts the tasks that the coordinator orders, watches them, and gathers what they make.
#pragma once

#include "steward.h"
#include "uplink.h"

namespace ckpt::agent {

// For the main thread. A run has one task at a time for each of memory, disk and store, so one that
// is stuck holds up its own level only.
class Foreman {
 public:
  Foreman(Commons& commons, Steward& steward, const Uplink& uplink, Disk* disk)
      : commons_(commons), steward_(steward), uplink_(uplink), disk_(disk) {}

  // Tasks that are no longer listed are cancelled.
  void assign(Run& run, cluster::Term term,
              const std::vector<std::shared_ptr<proto::TaskT>>& tasks);
  void tend(Run& run, Time now);

 private:
  Status start(Run& run, Errand& errand);
  Status take_rooms(Run& run, Errand& errand);
  static void gather(Run& run, Errand& errand);
  static void conclude(Run& run, Errand& errand, const Status& status);

  Commons& commons_;
  Steward& steward_;
  const Uplink& uplink_;
  Disk* disk_;
  std::future<bool> purging_;
};

}  // namespace ckpt::agent
