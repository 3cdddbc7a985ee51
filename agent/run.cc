#include "run.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"

namespace ckpt::agent {
namespace {

using cluster::Generation;
using cluster::Object;

// Saves that come faster than messages travel would each be replaced before a level can ask for it.
constexpr Millis kLinger{100};
constexpr Millis kWorkReportedEvery{250};

}  // namespace

void Tenant::send(const cluster::Message& message, int attached) {
  if (gone) return;
  // What it sent before it closed is still to be read, so that is left to the reading side.
  const Status sent = channel->send(cluster::encode(message), attached);
  if (!sent && sent.code() != Code::kPeerLost) dismiss(sent.error());
}

void Tenant::dismiss(const Error& reason) {
  if (std::exchange(gone, true)) return;
  log_refusal("a trainer's connection", reason.message);
  std::ignore = channel->send(cluster::encode(cluster::refusal(reason)), -1);
}

Run::Run(Commons& commons, Disk* disk, std::shared_ptr<proto::RunT> described)
    : info(std::move(described)),
      active_at(commons.host.now()),
      figures(active_at),
      commons_(commons),
      disk_(disk) {
  orders.standing = cluster::blank_standing();
}

// ---- Holdings ----

void Run::shelve(const Holding& holding) {
  for (const auto& [object, blob] : holding.blobs)
    commons_.shelf.put({info->id, holding.save.generation, object, !holding.stem.empty()}, blob);
}

void Run::add_in_memory(Holding more) {
  Holding& holding = in_memory[more.save.generation];
  if (!holding.has(Object::layout())) holding.save = more.save;
  if (more.parity()) {
    if (const auto old = holding.parity()) drop(holding, *old);
    holding.group = more.group;
    holding.member = more.member;
  }
  for (const auto& [object, blob] : more.blobs) {
    holding.blobs[object] = blob;
    holding.pins[object] = Hold(blob).pin;
  }
  holding.parts.merge(more.parts);
  if (!holding.confirmed && holding.has(Object::layout())) holding.confirmed = commons_.host.now();
  shelve(holding);
}

void Run::add_on_disk(Holding holding) {
  const Generation generation = holding.save.generation;
  if (const auto old = on_disk.find(generation); old != on_disk.end()) {
    disk_->doom(old->second.stem);
    holding.ordered_by = old->second.ordered_by;
  }
  shelve(holding);
  on_disk[generation] = std::move(holding);
}

void Run::drop(Holding& holding, const Object& object) {
  commons_.shelf.remove({info->id, holding.save.generation, object, !holding.stem.empty()});
  if (object.kind == Object::Kind::kPart) holding.parts.erase(object.index);
  if (object.kind == Object::Kind::kParity) holding.group = nullptr;
  holding.pins.erase(object);
  holding.blobs.erase(Object(object));
}

Holdings::iterator Run::drop_from_memory(Holdings::iterator holding) {
  while (!holding->second.blobs.empty())
    drop(holding->second, holding->second.blobs.begin()->first);
  return in_memory.erase(holding);
}

Holdings::iterator Run::drop_from_disk(Holdings::iterator holding) {
  disk_->doom(holding->second.stem);
  while (!holding->second.blobs.empty())
    drop(holding->second, holding->second.blobs.begin()->first);
  return on_disk.erase(holding);
}

const Holding* Run::newest_committed() const {
  for (const auto& [generation, holding] : in_memory | std::views::reverse) {
    if (holding.confirmed && !holding.parts.empty()) return &holding;
  }
  return nullptr;
}

Base Run::base() const {
  Base base;
  for (const auto& [generation, holding] : in_memory) {
    if (const auto parity = holding.parity()) base.parity = holding.blobs.at(*parity);
  }
  if (!on_disk.empty() && !on_disk.rbegin()->second.is_damaged()) {
    base.image = on_disk.rbegin()->second.image;
    base.is_recent = !on_disk.rbegin()->second.inherited;
  }
  return base;
}

std::optional<cluster::Save> Run::to_drain() const {
  // A trainer may be writing the next save over its last one. The next then takes its place.
  if (!tenants.empty() && last_commit.generation.attempt == info->attempt &&
      last_commit.ceiling > Level::kMemory) {
    return last_commit;
  }
  for (const auto& [generation, holding] : in_memory | std::views::reverse) {
    const bool committed = holding.confirmed || generation == rung(Level::kMemory).reached;
    if (committed && !holding.parts.empty() && holding.save.ceiling > Level::kMemory)
      return holding.save;
  }
  return std::nullopt;
}

bool Run::is_in_doubt() const {
  return tenants.empty() && std::ranges::any_of(in_memory, [&](const auto& entry) {
           return !entry.second.confirmed && !entry.second.parts.empty() &&
                  entry.first > rung(Level::kMemory).reached;
         });
}

void Run::forget_the_useless() {
  std::erase_if(readers_, [](const auto& reader) { return reader.second.expired(); });
  const std::set<Generation> held = held_for_others(true);
  for (auto at = in_memory.begin(); at != in_memory.end();) {
    auto& [generation, holding] = *at;
    // Nothing newer than the last commit that was heard of goes, as it may be committed unheard.
    const bool outdated = generation <= rung(Level::kPeers).reached && !held.contains(generation);
    for (const auto& [object, blob] : decltype(holding.blobs)(holding.blobs)) {
      if (!blob->is_there() || (outdated && object.kind == Object::Kind::kParity))
        drop(holding, object);
    }
    at = holding.parts.empty() && !holding.group ? drop_from_memory(at) : std::next(at);
  }
  for (auto at = on_disk.begin(); at != on_disk.end();) {
    const bool outdated = at->first < rung(Level::kDisk).reached && !held.contains(at->first);
    at = outdated ? drop_from_disk(at) : std::next(at);
  }
}

// Without a coordinator no campaign can end, so only the protected save is kept for it. But that
// may by now be the one whose parity this node has made, and the others may have dropped the last.
std::set<Generation> Run::held_for_others(bool coordinated) const {
  std::set<Generation> held;
  for (const Generation generation : orders.hold) {
    const auto found = in_memory.find(generation);
    const bool encoded = found != in_memory.end() && found->second.group != nullptr;
    if (coordinated || encoded || generation == rung(Level::kPeers).reached)
      held.insert(generation);
  }
  for (const auto& [generation, token] : readers_) held.insert(generation);
  return held;
}

// Whether those pins would leave a trainer no slot to write to.
bool Run::is_starved(const std::set<Generation>& pinned) const {
  std::map<const Slot*, int> change;  // in the number of pins
  for (const auto& [generation, holding] : in_memory) {
    for (const auto& [object, blob] : holding.blobs) {
      change[blob->slot.get()] +=
          (pinned.contains(generation) ? 1 : 0) - (holding.pins.contains(object) ? 1 : 0);
    }
  }
  return std::ranges::any_of(tenants, [&](const Tenant* tenant) {
    return tenant->need > 0 && std::ranges::none_of(slots, [&](const auto& slot) {
             return slot->owner == tenant && slot->pins() + change[slot.get()] <= 0;
           });
  });
}

Time Run::tend(bool coordinated, Time now) {
  if (!tenants.empty() || (coordinated && orders.active)) active_at = now;
  figures.ages.note(Level::kMemory, last_commit.generation, now);
  for (const Level level : cluster::kLevels) figures.ages.note(level, rung(level).reached, now);
  forget_the_useless();
  const bool saving = std::ranges::any_of(tenants, [](const Tenant* t) { return t->need > 0; });
  const Holding* newest = newest_committed();
  const auto hungry = static_cast<Level>(coordinated ? orders.hungry : 0);

  std::set<Generation> pinned = held_for_others(coordinated);
  std::set<Generation> if_possible;
  const bool has_fallback = std::ranges::any_of(in_memory, [&](const auto& entry) {
    return pinned.contains(entry.first) && entry.second.confirmed && !entry.second.parts.empty();
  });
  Time next = Time::max();
  for (const auto& [generation, holding] : in_memory) {
    const cluster::Save& save = holding.save;
    const bool current = generation.attempt == info->attempt;
    if (!holding.confirmed) {
      // Other nodes may know it to be committed, until a new attempt has chosen what to restore.
      if ((current || !saving) && (newest == nullptr || generation > newest->save.generation))
        pinned.insert(generation);
      continue;
    }
    if (&holding == newest) (has_fallback ? if_possible : pinned).insert(generation);
    if (save.required > Level::kMemory &&
        generation > std::max(rung(save.required).reached, rung(save.required).failed))
      (current ? pinned : if_possible).insert(generation);
    if (hungry > Level::kMemory && hungry <= save.ceiling && generation > rung(hungry).reached &&
        now < *holding.confirmed + kLinger) {
      pinned.insert(generation);
      next = std::min(next, *holding.confirmed + kLinger);
    }
  }
  if_possible.insert(pinned.begin(), pinned.end());
  if (!is_starved(if_possible)) pinned = std::move(if_possible);

  for (auto& [generation, holding] : in_memory) {
    for (const auto& [object, blob] : holding.blobs) {
      if (!pinned.contains(generation) && object.kind == Object::Kind::kPart) {
        holding.pins.erase(object);
      } else if (!holding.pins.contains(object)) {
        holding.pins[object] = Hold(blob).pin;
      }
    }
  }
  forget_the_useless();  // a pin may have come too late
  return next;
}

// ---- The coordinator ----

void Run::want(Level level, Generation generation) {
  Generation& wanted = wanted_[cluster::number_of(level)];
  wanted = std::max(wanted, generation);
}

std::shared_ptr<void> Run::start_reading(Generation generation) {
  std::shared_ptr<void> token(this, [&host = commons_.host](void*) { host.wake(); });
  readers_.emplace_back(generation, token);
  return token;
}

std::size_t Run::slots_of(const Tenant* tenant) const {
  return static_cast<std::size_t>(
      std::ranges::count(slots, tenant, [](const auto& slot) { return slot->owner; }));
}

std::shared_ptr<proto::RunReportT> Run::report(Time now) {
  auto report = std::make_shared<proto::RunReportT>();
  report->run = info;
  for (const Holdings* some : {&in_memory, &on_disk}) {
    for (const auto& [generation, holding] : *some) report->holdings.push_back(holding.describe());
  }
  report->tenants = static_cast<std::uint32_t>(tenants.size());
  for (const Tenant* tenant : tenants) {
    const auto count = static_cast<std::uint32_t>(slots_of(tenant));
    if (count > 0 && (report->slots == 0 || count < report->slots)) report->slots = count;
  }
  report->wanted = {wanted_.begin(), wanted_.end()};
  report->heard = cluster::blank_standing();
  for (const Level level : cluster::kLevels) {
    cluster::rung(*report->heard, level) = {.reached = rung(level).reached,
                                            .step = rung(level).step};
  }
  for (const auto& [generation, token] : readers_) report->reading.push_back(generation);
  for (const Errand& errand : errands) {
    if (errand.outcome && !errand.withdrawn)
      report->outcomes.push_back(std::make_shared<proto::OutcomeT>(*errand.outcome));
  }
  if (now >= work_reported_at_ + kWorkReportedEvery) {
    reported_work_ = work;
    work_reported_at_ = now;
  }
  report->work = reported_work_;
  return report;
}

}  // namespace ckpt::agent
