// The tasks that take one save to one level, and the nodes that they are given to. Pure.
#pragma once

#include <map>
#include <optional>

#include "cluster/atlas.h"

namespace ckpt::engine {

// The cluster as one run sees it.
struct Scene {
  struct Site {
    const proto::NodeT* node = nullptr;
    const proto::RunReportT* report = nullptr;  // null if the node knows nothing of the run
  };
  std::map<std::string, Site> sites;  // those that are alive
  std::vector<std::string> absent;    // those that had the run, and are lost
  int parity = 0;
  int group_size = 0;
  std::string peers_lacking;

  [[nodiscard]] cluster::Inventories inventories() const;
};

struct Campaign {
  struct Post {
    std::string node;
    std::uint64_t incarnation = 0;
    std::shared_ptr<proto::TaskT> task;
  };
  proto::Duty duty = proto::Duty::Build;
  cluster::Save save;
  codec::Generation stored_as;
  int parity = 0;  // what it survives once it is done
  std::vector<Post> posts;

  // Nothing while it is under way. A node that is lost or restarted ends it with kPeerLost.
  [[nodiscard]] std::optional<Status> result(const Scene& scene) const;
  [[nodiscard]] std::string waiting_text(const Scene& scene) const;
};

// Each fails with a sentence on what it would have to wait for.

// Parity in memory, or data and parity on disk, for a save that is whole in memory.
Result<Campaign> plan_protection(const Scene& scene, cluster::Atlas atlas, cluster::Media media);
// Restores what a protected save has lost. With `spares`, other nodes may stand in for lost ones.
Result<Campaign> plan_repair(const Scene& scene, const cluster::Atlas& atlas, cluster::Media media,
                             bool spares);
Campaign plan_flush(const Scene& scene, const cluster::Atlas& atlas, codec::Generation stored_as);
// What follows a flush: Publish if it succeeded, else Discard.
Campaign plan_sequel(const Scene& scene, const Campaign& flush, proto::Duty duty);

}  // namespace ckpt::engine
