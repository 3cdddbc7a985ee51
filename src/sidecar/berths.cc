#include "sidecar/berths.h"

#include <algorithm>
#include <ranges>

namespace ckpt::sidecar {

std::shared_ptr<Berth> Berths::add(cluster::SharedSlot slot) {
  std::shared_ptr<Berth>& berth = berths_[slot.id()];
  if (berth) return nullptr;
  return berth = std::make_shared<Berth>(Berth{std::move(slot)});
}

std::shared_ptr<Berth> Berths::remove(std::uint64_t id) {
  auto found = berths_.extract(id);
  return found ? std::move(found.mapped()) : nullptr;
}

std::vector<std::shared_ptr<Berth>> Berths::by_age() const {
  std::multimap<cluster::Generation, std::shared_ptr<Berth>> sorted;
  for (const auto& [id, berth] : berths_) sorted.emplace(berth->slot.generation(), berth);
  const auto values = sorted | std::views::values;
  return {values.begin(), values.end()};
}

std::shared_ptr<Berth> Berths::take(const cluster::Save& save, std::uint64_t bytes,
                                    bool agent_is_gone) {
  std::vector<std::shared_ptr<Berth>> open = by_age();
  if (agent_is_gone) {
    const auto newest = std::ranges::find_if(open | std::views::reverse, [](const auto& berth) {
      return berth->is_sealed() && berth->layout;
    });
    const std::shared_ptr<Berth> kept = newest.base() == open.begin() ? nullptr : *newest;
    std::erase_if(open, [&](const auto& berth) {
      return berth == kept || (berth->is_sealed() && !berth->layout);
    });
  }
  for (const bool ignore_pin : {false, agent_is_gone}) {
    for (const std::shared_ptr<Berth>& berth : open) {
      if (!berth->ready || berth->leased || berth->slot.capacity() < bytes) continue;
      const std::optional<cluster::Stamp> stamp =
          berth->slot.take(save.generation.attempt, ignore_pin);
      if (!stamp) continue;
      berth->leased = true;
      berth->stamp = *stamp;
      berth->save = save;
      berth->part.reset();
      berth->held.reset();
      berth->layout = nullptr;
      return berth;
    }
  }
  return nullptr;
}

std::shared_ptr<Berth> Berths::find(std::uint64_t sequence) const {
  for (const auto& [id, berth] : berths_) {
    if (berth->save.generation.sequence == sequence) return berth;
  }
  return nullptr;
}

bool Berths::has_room_for(std::uint64_t bytes) const {
  return std::ranges::any_of(
      berths_, [&](const auto& entry) { return entry.second->slot.capacity() >= bytes; });
}

bool Berths::is_mapping() const {
  return std::ranges::any_of(berths_, [](const auto& entry) { return !entry.second->ready; });
}

}  // namespace ckpt::sidecar
