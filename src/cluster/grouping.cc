#include "cluster/grouping.h"

#include <algorithm>
#include <map>

namespace ckpt::cluster {

std::vector<std::shared_ptr<proto::GroupT>> form_groups(std::vector<Candidate> nodes, int parity,
                                                        int size) {
  const auto least = static_cast<std::size_t>(parity) + 1;
  if (nodes.size() < least) return {};
  std::ranges::sort(nodes, {}, [](const Candidate& c) { return std::tie(c.domain, c.node); });
  auto spares = std::ranges::stable_partition(nodes, [](const Candidate& c) {
                  return !c.parts.empty();
                }).begin();
  std::map<std::string, int> in_domain;
  std::for_each(nodes.begin(), spares, [&](const Candidate& c) { ++in_domain[c.domain]; });
  for (; spares < nodes.begin() + static_cast<std::ptrdiff_t>(least); ++spares) {
    const auto best = std::ranges::min_element(
        spares, nodes.end(), {}, [&](const Candidate& c) { return in_domain[c.domain]; });
    std::rotate(spares, best, best + 1);
    ++in_domain[spares->domain];
  }
  nodes.erase(spares, nodes.end());

  std::vector<std::shared_ptr<proto::GroupT>> groups(
      std::min<std::size_t>(divide_up(nodes.size(), size), nodes.size() / least));
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    std::shared_ptr<proto::GroupT>& group = groups[i % groups.size()];
    if (!group) group = std::make_shared<proto::GroupT>();
    group->parity = parity;
    group->members.push_back(std::make_shared<proto::MemberT>(
        proto::MemberT{.node = std::move(nodes[i].node), .parts = std::move(nodes[i].parts)}));
  }
  return groups;
}

}  // namespace ckpt::cluster
