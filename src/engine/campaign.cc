#include "engine/campaign.h"

#include <algorithm>

#include "base/text.h"
#include "cluster/grouping.h"
#include "net/messages.h"

namespace ckpt::engine {
namespace {

using cluster::Atlas;
using cluster::Media;
using cluster::Object;
using cluster::Part;
using cluster::Team;
using proto::Duty;
using Teams = std::vector<std::shared_ptr<const Team>>;
using Shares = std::map<std::string, std::vector<Part>>;

const proto::OutcomeT* outcome_of(const Scene& scene, const Campaign::Post& post) {
  const auto site = scene.sites.find(post.node);
  if (site == scene.sites.end() || site->second.report == nullptr) return nullptr;
  for (const auto& outcome : site->second.report->outcomes) {
    if (outcome->task == post.task->id) return outcome.get();
  }
  return nullptr;
}

proto::TaskT& post(Campaign& campaign, const Scene& scene, const std::string& node) {
  auto task = std::make_shared<proto::TaskT>();
  task->duty = campaign.duty;
  task->save = campaign.save;
  task->stored_as = campaign.stored_as;
  campaign.posts.push_back({node, scene.sites.at(node).node->incarnation, task});
  return *task;
}

void post_parts(Campaign& campaign, const Scene& scene, const Atlas& atlas, const Shares& shares) {
  for (const auto& [node, parts] : shares) {
    std::vector<Object> objects;
    objects.reserve(parts.size());
    for (const Part& part : parts) objects.push_back(Object::part(part.rank));
    proto::TaskT& task = post(campaign, scene, node);
    task.parts = parts;
    task.sources = atlas.sources_for(objects);
  }
}

// The node that gets at each part most cheaply: one with a copy, else one in its parity group.
Shares nearest_nodes(const Atlas& atlas) {
  Shares shares;
  for (const auto& [rank, part] : atlas.parts()) {
    const Object object = Object::part(rank);
    const auto copies = atlas.copies(object);
    const auto best = std::ranges::min_element(
        copies, {}, [](const cluster::Copy& copy) { return copy.holding->on_disk; });
    if (best != copies.end()) {
      shares[best->node->node].push_back(part);
    } else {
      const cluster::Inventories near = atlas.sources_for({&object, 1});
      shares[near[rank % near.size()]->node].push_back(part);
    }
  }
  return shares;
}

// Finds a node for each member that lacks something. No node gets two members of one save.
class Placement {
 public:
  Placement(const Scene& scene, const Atlas& atlas, Media media, bool spares)
      : scene_(scene), atlas_(atlas), media_(media), spares_(spares) {}

  Result<Campaign> plan(const Teams& teams) {
    std::vector<std::vector<std::string>> seats;
    for (const auto& team : teams) seats.emplace_back(team->group->members.size());
    // A node first keeps the member that it has on this medium, which another would overwrite.
    for (const Media where : {media_, Media::kBoth}) {
      for (std::size_t i = 0; i < teams.size(); ++i) {
        for (std::uint32_t member = 0; member < seats[i].size(); ++member) {
          if (seats[i][member].empty()) seats[i][member] = holder(*teams[i], member, where);
        }
      }
    }
    Campaign campaign{.duty = media_ == Media::kDisk ? Duty::Persist : Duty::Build,
                      .save = atlas_.save(),
                      .parity = teams[0]->parity()};
    std::vector<std::string> unfilled;
    for (std::size_t i = 0; i < teams.size(); ++i) {
      for (std::uint32_t member = 0; member < seats[i].size(); ++member) {
        const std::string& name = teams[i]->group->members[member]->node;
        if (seats[i][member].empty()) seats[i][member] = stand_in(name, seats[i]);
        if (seats[i][member].empty()) {
          unfilled.push_back(name);
        } else {
          complete(campaign, seats[i][member], *teams[i], member);
        }
      }
    }
    if (campaign.posts.empty() && !unfilled.empty()) {
      return fail(Code::kPeerLost, "step {} needs a node in place of {}", atlas_.save().step,
                  names_text(unfilled));
    }
    return campaign;
  }

 private:
  [[nodiscard]] bool is_free(const std::string& node) const {
    const auto site = scene_.sites.find(node);
    return site != scene_.sites.end() && !taken_.contains(node) &&
           (media_ != Media::kDisk || site->second.node->has_disk);
  }

  std::string holder(const Team& team, std::uint32_t member, Media where) {
    for (const Object& object : team.objects_of(member)) {
      for (const cluster::Copy& copy : atlas_.copies(object)) {
        if (copy.is_in(where) && is_free(copy.node->node))
          return *taken_.insert(copy.node->node).first;
      }
    }
    return "";
  }

  std::string stand_in(const std::string& lost, const std::vector<std::string>& mates) {
    if (is_free(lost)) return *taken_.insert(lost).first;
    std::map<std::string, int> in_domain;
    for (const std::string& mate : mates) {
      if (!mate.empty()) ++in_domain[scene_.sites.at(mate).node->domain];
    }
    std::optional<std::tuple<int, bool, std::string>> best;
    for (const auto& [name, site] : scene_.sites) {
      if (!spares_ || !is_free(name) || site.node->draining) continue;
      const std::tuple rank(in_domain[site.node->domain], site.report == nullptr, name);
      best = std::min(best.value_or(rank), rank);
    }
    return best ? *taken_.insert(std::get<std::string>(*best)).first : "";
  }

  void complete(Campaign& campaign, const std::string& node, const Team& team,
                std::uint32_t member) const {
    const std::vector<Object> objects = team.objects_of(member);
    if (std::ranges::all_of(objects, [&](const Object& o) { return atlas_.has(o, media_, true); }))
      return;
    proto::TaskT& task = post(campaign, scene_, node);
    task.parts = team.group->members[member]->parts;
    task.group = team.group;
    task.member = member;
    task.sources = atlas_.sources_for(objects);
  }

  const Scene& scene_;
  const Atlas& atlas_;
  Media media_;
  bool spares_;
  std::set<std::string> taken_;
};

}  // namespace

cluster::Inventories Scene::inventories() const {
  cluster::Inventories all;
  for (const auto& [name, site] : sites) {
    if (site.report == nullptr) continue;
    proto::InventoryT& inventory = *all.emplace_back(std::make_shared<proto::InventoryT>());
    inventory.node = name;
    inventory.address = site.node->address;
    inventory.holdings = site.report->holdings;
  }
  return all;
}

std::optional<Status> Campaign::result(const Scene& scene) const {
  std::optional<Status> so_far = Status();
  for (const Post& each : posts) {
    const auto site = scene.sites.find(each.node);
    if (site == scene.sites.end() || site->second.node->incarnation != each.incarnation) {
      return fail(Code::kPeerLost, "{} was lost", printable(each.node));
    }
    const proto::OutcomeT* outcome = outcome_of(scene, each);
    if (outcome == nullptr) {
      so_far.reset();
    } else if (const Status status = net::status_of(*outcome); !status) {
      return with_context(printable(each.node), status.error());
    }
  }
  return so_far;
}

std::string Campaign::waiting_text(const Scene& scene) const {
  std::vector<std::string> busy;
  for (const Post& each : posts) {
    if (outcome_of(scene, each) == nullptr) busy.push_back(each.node);
  }
  constexpr std::array kDoing = {"encoded", "written", "written", "published", "discarded"};
  const bool repair = !posts.empty() && posts[0].task->repair;
  return fmt::format("step {} is being {} by {}", save.step,
                     repair ? "repaired" : kDoing.at(static_cast<std::size_t>(duty)),
                     names_text(busy));
}

Result<Campaign> plan_protection(const Scene& scene, Atlas atlas, Media media) {
  const Shares shares = nearest_nodes(atlas);
  std::vector<cluster::Candidate> nodes;
  for (const auto& [name, site] : scene.sites) {
    const auto share = shares.find(name);
    if (media == Media::kDisk && !site.node->has_disk) {
      if (share != shares.end())
        return fail(Code::kUnsupported, "{} has no --disk", printable(name));
    } else if (share != shares.end()) {
      nodes.push_back({name, site.node->domain, share->second});
    } else if (!site.node->draining) {
      nodes.push_back({name, site.node->domain, {}});
    }
  }
  Teams teams;
  if (scene.peers_lacking.empty()) {
    for (const auto& group : cluster::form_groups(nodes, scene.parity, scene.group_size))
      teams.push_back(atlas.add(group));
  }
  if (!teams.empty()) return Placement(scene, atlas, media, false).plan(teams);
  // Disks without parity still survive a reboot.
  if (media == Media::kDisk && (!scene.peers_lacking.empty() || scene.absent.empty())) {
    Campaign campaign{.duty = Duty::Persist, .save = atlas.save()};
    post_parts(campaign, scene, atlas, shares);
    return campaign;
  }
  return fail(Code::kPeerLost, "parity {} needs {} nodes, and {} can take part", scene.parity,
              scene.parity + 1, nodes.size());
}

Result<Campaign> plan_repair(const Scene& scene, const Atlas& atlas, Media media, bool spares) {
  // What only the disks can give stays there: they protect it, and a restore names them.
  if (media == Media::kMemory && !atlas.is_restorable(media) && atlas.is_restorable(Media::kDisk))
    return Campaign{.save = atlas.save()};
  const Teams teams = atlas.teams(media);
  Result<Campaign> campaign =
      fail(Code::kPeerLost, "step {} has lost its parity", atlas.save().step);
  if (!teams.empty()) {
    campaign = Placement(scene, atlas, media, spares).plan(teams);
  } else if (atlas.is_whole(Media::kMemory)) {
    campaign = plan_protection(scene, atlas, media);
    // With no parity to add, writing a sound copy again mends nothing.
    if (campaign && campaign->parity == 0 && atlas.is_whole(media) && !atlas.is_damaged(media))
      campaign->posts.clear();
  }
  if (!campaign) return campaign;
  for (Campaign::Post& each : campaign->posts) each.task->repair = true;
  return campaign;
}

Campaign plan_flush(const Scene& scene, const Atlas& atlas, codec::Generation stored_as) {
  Campaign campaign{.duty = Duty::Flush, .save = atlas.save(), .stored_as = stored_as};
  post_parts(campaign, scene, atlas, nearest_nodes(atlas));
  return campaign;
}

Campaign plan_sequel(const Scene& scene, const Campaign& flush, Duty duty) {
  Campaign campaign{.duty = duty, .save = flush.save, .stored_as = flush.stored_as};
  proto::TaskT& task = post(campaign, scene, flush.posts[0].node);
  if (duty != Duty::Publish) return campaign;
  task.sources = flush.posts[0].task->sources;
  for (const Campaign::Post& each : flush.posts) {
    std::ranges::copy(outcome_of(scene, each)->parts, std::back_inserter(task.parts));
  }
  std::ranges::sort(task.parts, {}, &Part::rank);
  return campaign;
}

}  // namespace ckpt::engine
