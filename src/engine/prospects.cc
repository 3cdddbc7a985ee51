#include "engine/prospects.h"

#include <algorithm>
#include <ranges>

#include "base/text.h"

namespace ckpt::engine {
namespace {

using cluster::Media;
using codec::Generation;

struct Known {
  Step step = 0;
  std::optional<codec::StepId> stored;
  std::shared_ptr<const cluster::Atlas> atlas;
};

// A node's own word is newer than the coordinator's.
cluster::Inventories merge(const std::vector<proto::CensusT>& censuses,
                           std::vector<std::string>& sharers) {
  std::map<std::string, std::shared_ptr<proto::InventoryT>> nodes;
  for (const proto::CensusT& census : censuses) {
    if (!census.inventories.empty()) nodes[census.inventories[0]->node] = census.inventories[0];
  }
  for (const auto& [name, inventory] : nodes) sharers.push_back(inventory->address);
  for (const proto::CensusT& census : censuses) {
    for (const auto& inventory : census.inventories) nodes.emplace(inventory->node, inventory);
  }
  const auto all = nodes | std::views::values;
  return {all.begin(), all.end()};
}

std::string loss_text(const Known& save, const std::vector<std::string>& absent) {
  const std::string what = save.atlas
                               ? fmt::format("no copy is left of {}, and too little parity",
                                             ranks_text(save.atlas->lost_ranks(Media::kBoth)))
                               : "no agent has it any more";
  return fmt::format("step {} {}: {}{}", save.step, kLostToAgents, what,
                     absent.empty() ? "" : "; lost nodes: " + names_text(absent));
}

}  // namespace

Prospects find_prospects(const std::vector<StoredStep>& stored,
                         const std::vector<proto::CensusT>& censuses, bool use_agents,
                         std::optional<Step> step) {
  Prospects found;
  const cluster::Inventories inventories = merge(censuses, found.sharers);
  std::map<Generation, Known> saves;
  std::vector<std::string> absent;
  if (use_agents && !censuses.empty()) {
    found.saw_all_nodes = std::ranges::any_of(censuses, &proto::CensusT::complete);
    for (const proto::CensusT& census : censuses) {
      if (census.newest != Generation()) saves[census.newest].step = census.newest_step;
      if (census.complete) absent = census.absent;
    }
    for (auto& [generation, atlas] : cluster::survey(inventories)) {
      saves[generation].step = atlas.save().step;
      saves[generation].atlas = std::make_shared<const cluster::Atlas>(std::move(atlas));
    }
  }
  for (const StoredStep& each : stored) {
    saves[each.origin].step = each.id.step;
    saves[each.origin].stored = each.id;
  }

  for (const auto& [generation, save] : saves | std::views::reverse) {
    if (step && (save.step != *step || !found.list.empty())) continue;
    const bool in_agents = save.atlas && save.atlas->is_restorable(Media::kBoth);
    if (in_agents)
      found.list.push_back(
          {{generation, save.step}, false, save.atlas, std::exchange(found.lost, {})});
    if (!in_agents && save.stored && save.atlas && found.list.empty())
      found.lost.push_back(loss_text(save, absent) + "; the store has it");
    if (save.stored)
      found.list.push_back({*save.stored, true, save.atlas, std::exchange(found.lost, {})});
    if (!in_agents && !save.stored) found.lost.push_back(loss_text(save, absent));
  }
  return found;
}

}  // namespace ckpt::engine
