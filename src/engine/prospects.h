// The choice of what to restore: the saves that the store and the agents can give, best first.
// Pure, so ranks that have the same lists make the same choice.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cluster/atlas.h"

namespace ckpt::engine {

// In the warning about a save that the agents once had.
inline constexpr std::string_view kLostToAgents = "is lost to the agents";

struct StoredStep {
  codec::StepId id;
  codec::Generation origin;  // the save that it is a copy of; mostly its own generation
};

struct Prospect {
  codec::StepId id;
  bool in_store = false;
  std::shared_ptr<const cluster::Atlas> atlas;  // what the agents have of it, if anything
  std::vector<std::string> passed;              // a sentence for each newer save that is lost
};

struct Prospects {
  std::vector<Prospect> list;
  // Those that are older than all in the list, or all if it is empty.
  std::vector<std::string> lost;
  std::vector<std::string> sharers;  // the bulk addresses of the job's nodes
  bool saw_all_nodes = true;
};

// `censuses` are the ranks' agents' answers; none when embedded. Without `use_agents` they only
// name the sharers. With a step, only the latest save of that step counts.
Prospects find_prospects(const std::vector<StoredStep>& stored,
                         const std::vector<proto::CensusT>& censuses, bool use_agents,
                         std::optional<Step> step);

}  // namespace ckpt::engine
