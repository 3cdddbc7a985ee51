// What the ladder makes of saves that an earlier leader may have committed.
#include <algorithm>
#include <ranges>

#include "engine/ladder.h"

namespace ckpt::engine {

using cluster::Media;

// Whether nodes that it has not heard may yet be well.
bool Ladder::is_new() const { return began_ && now_ < *began_ + cluster::kRedialledWithin; }

bool Ladder::is_taking_over(Level level) const {
  return level != Level::kStore && !stage(level).started && is_new();
}

// The last leader may have committed a save whose parity is made wherever this one can look, and
// may have told only nodes that this one has not heard since. They have then dropped the one
// before.
const Stock* Ladder::in_doubt() const {
  if (!is_taking_over(Level::kPeers)) return nullptr;
  const auto may_be_complete = [&](const Stock& stock, const Squad& squad) {
    for (std::uint32_t member = 0; member < squad.group->members.size(); ++member) {
      const Site* site = scene_.roster.find(squad.group->members[member]->node);
      if (site != nullptr && site->alive && scene_.is_led(*site) &&
          !stock.has(cluster::Object::parity(squad.id, member), Media::kMemory))
        return false;
    }
    return true;
  };
  for (const auto& entry : scene_.survey() | std::views::reverse) {
    const Stock& stock = entry.second;
    if (entry.first > rung(Level::kPeers).reached && stock.is_grouped() &&
        std::ranges::all_of(stock.squads(Media::kMemory),
                            [&](const Squad& squad) { return may_be_complete(stock, squad); }))
      return &stock;
  }
  return nullptr;
}

// A node whose reports are all from the last leader's time, and may lack what that one committed.
const Site* Ladder::unheard(Level level) const {
  if (!is_taking_over(level)) return nullptr;
  const auto found = std::ranges::find_if(scene_.roster.by_name, [&](const Site* site) {
    return scene_.account(site->id) != nullptr && !scene_.is_led(*site);
  });
  return found == scene_.roster.by_name.end() ? nullptr : *found;
}

bool Ladder::is_complete_on_disk(const Stock& stock) const {
  return stock.is_whole(Media::kDisk) &&
         (stock.survives(Media::kDisk) >= scene_.parity || !stock.is_grouped());
}

// After a reboot or a change of leader, only the disks themselves tell what had reached them. Their
// reports count only if nobody can have ordered a share away since.
void Ladder::adopt_from_disks() {
  const auto is_current = [&](const Held* held) {
    return !held->facts.on_disk || scene_.is_led(*held->site);
  };
  for (const auto& [generation, stock] : scene_.survey()) {
    if (generation > rung(Level::kDisk).reached && generation >= scene_.last_persisted &&
        is_complete_on_disk(stock) && std::ranges::all_of(stock.holdings(), is_current))
      reach(Level::kDisk, generation, stock.save().step);
  }
}

}  // namespace ckpt::engine
