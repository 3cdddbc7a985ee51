#include "overview.h"

#include <algorithm>

namespace ckpt::coordinator {
namespace {

using cluster::Atlas;
using cluster::Media;

// The most nodes of one parity group that share a failure domain.
int largest_share(const Atlas& atlas, const engine::Scene& scene) {
  std::size_t most = 1;
  for (const auto& team : atlas.teams(Media::kBoth)) {
    std::map<std::string, std::set<std::string>> in_domain;
    for (std::uint32_t member = 0; member < team->group->members.size(); ++member) {
      for (const cluster::Object& object : team->objects_of(member)) {
        for (const cluster::Copy& copy : atlas.copies(object))
          in_domain[scene.sites.at(copy.node->node).node->domain].insert(copy.node->node);
      }
    }
    for (const auto& [domain, nodes] : in_domain) most = std::max(most, nodes.size());
  }
  return static_cast<int>(most);
}

proto::StepStatusT status_of(const Atlas& atlas, const proto::StandingT& standing,
                             const engine::Scene& scene) {
  const cluster::Save& save = atlas.save();
  proto::StepStatusT step{.step = save.step, .generation = save.generation};
  for (const auto& [rank, part] : atlas.parts()) step.bytes += part.bytes + part.index_bytes;
  const auto has_reached = [&](Level level) {
    return save.generation <= cluster::rung(standing, level).reached;
  };
  const auto add_if = [&](Level level, bool there) {
    if (there) step.levels.push_back(cluster::number_of(level));
  };
  const bool whole = atlas.is_whole(Media::kMemory);
  add_if(Level::kMemory, whole);
  add_if(Level::kPeers,
         atlas.is_restorable(Media::kMemory) &&
             (!whole || (has_reached(Level::kPeers) && atlas.survives(Media::kMemory) > 0)));
  add_if(Level::kDisk, atlas.is_restorable(Media::kDisk) && has_reached(Level::kDisk));
  step.survives = atlas.survives(Media::kBoth);
  step.survives_domain = step.survives >= largest_share(atlas, scene);
  return step;
}

}  // namespace

std::shared_ptr<proto::RunStatusT> status_of(const engine::Ladder& ladder,
                                             const engine::Scene& scene) {
  std::map<codec::Generation, proto::StepStatusT> steps;
  for (const auto& [generation, atlas] : ladder.survey()) {
    if (atlas.is_restorable(Media::kBoth))
      steps[generation] = status_of(atlas, *ladder.standing(), scene);
  }
  const proto::RungT& store = cluster::rung(*ladder.standing(), Level::kStore);
  if (store.reached != codec::Generation()) {
    const proto::StepStatusT alone{.step = store.step, .generation = store.reached, .survives = -1};
    steps.try_emplace(store.reached, alone)
        .first->second.levels.push_back(cluster::number_of(Level::kStore));
  }
  auto status = std::make_shared<proto::RunStatusT>();
  status->run = ladder.run();
  status->ranks = ladder.tenants();
  status->standing = ladder.standing();
  for (auto& [generation, step] : steps) {
    if (!step.levels.empty())
      status->steps.push_back(std::make_shared<proto::StepStatusT>(std::move(step)));
  }
  return status;
}

}  // namespace ckpt::coordinator
