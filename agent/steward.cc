// The steward's giving. steward_reclaim.cc has its taking.
#include "steward.h"

#include <fmt/format.h>

#include <algorithm>

#include "net/messages.h"

namespace ckpt::agent {
namespace {

using cluster::Generation;
using cluster::Object;

constexpr std::size_t kLeastSlots = 2;
constexpr std::size_t kParitySlots = 2;
constexpr Millis kRestAfterShortage{2000};

// A little more than needed, so that a state that gains small entries keeps its slots.
std::uint64_t capacity_for(std::uint64_t need) {
  return round_up(need + std::clamp(need / 64, kBlockBytes, 4 * kMiB), kBlockBytes);
}

bool fits(const Slot& slot, std::uint64_t need) {
  const std::uint64_t capacity = slot.shared.capacity();
  return capacity >= need && capacity <= capacity_for(need) + need / 8 + kMiB;
}

bool is_free(Slot& slot) { return slot.pins() == 0 && !slot.shared.is_being_written(); }

void give(Slot& slot, Tenant& tenant) {
  slot.owner = &tenant;
  slot.last_attempt = tenant.described->attempt;
  slot.last_rank = tenant.rank;
}

// Fails while the slot has a save whose fate only its owner can tell.
bool take_back(Slot& slot, const Tenant& owner) {
  if (!slot.shared.assign(0)) return false;
  const Generation content = slot.shared.generation();
  const bool open =
      content.attempt == owner.described->attempt && content > owner.committed.reached;
  if (open) slot.shared.assign(owner.described->attempt);
  return !open;
}

// An earlier attempt's last save stays until every rank has made a new one. So if this rank has no
// slot for that, it gets the room of one that another rank has not begun to use.
std::shared_ptr<Slot> second_slot_for(const Tenant& needy) {
  const auto is_new = [&](const Slot& slot) {
    return slot.shared.generation().attempt == needy.described->attempt;
  };
  std::map<const Tenant*, int> usable;
  for (const auto& slot : needy.run->slots)
    usable[slot->owner] += slot->pins() == 0 || is_new(*slot) ? 1 : 0;
  const auto found = std::ranges::find_if(needy.run->slots, [&](const auto& slot) {
    return slot->owner != nullptr && usable[slot->owner] > 1 && is_free(*slot) && !is_new(*slot);
  });
  return usable[&needy] > 0 || found == needy.run->slots.end() ? nullptr : *found;
}

}  // namespace

Steward::Steward(Commons& commons, Runs& runs)
    : commons_(commons), runs_(runs), pool_(commons.host, commons.memory) {}

Result<std::shared_ptr<Slot>> Steward::make(Run& run, std::uint64_t capacity, Urgency urgency,
                                            std::uint64_t spare) {
  make_room(capacity + kPageBytes + spare, urgency);
  if (commons_.memory.free() < capacity + kPageBytes + spare) {
    return fail(
        urgency == Urgency::kStoredSaves ? code_for_no_room(run, Code::kNoMemory) : Code::kNoMemory,
        "{} more is needed, and {} of the agent's --memory {} is free ({})", bytes_text(capacity),
        bytes_text(commons_.memory.free()), bytes_text(commons_.memory.limit()), usage_text());
  }
  CKPT_LET(auto slot, pool_.make(capacity));
  return run.slots.emplace_back(std::move(slot));
}

std::string Steward::usage_text() const {
  std::vector<std::string> uses;
  for (const auto& [id, run] : runs_) {
    std::uint64_t bytes = 0;
    for (const auto& slot : run.slots) bytes += slot->shared.capacity();
    if (bytes > 0 && uses.size() < 8)
      uses.push_back(fmt::format("{} holds {}", printable(run.info->root), bytes_text(bytes)));
  }
  return uses.empty() ? "no run holds any" : fmt::format("{}", fmt::join(uses, "; "));
}

// ---- Trainers ----

void Steward::tend(bool has_peers, Time now) {
  for (auto& [id, run] : runs_) {
    reclaim(run, now);
    for (Tenant* tenant : run.tenants) {
      if (tenant->need == 0) continue;
      const Status supplied = supply(*tenant, now);
      if (supplied) supply_extra(*tenant, has_peers ? parity_to_come() : 0, now);
      promise(*tenant, supplied);
    }
  }
  std::erase_if(root_checks_, [&](const auto& entry) { return !runs_.contains(entry.first); });
}

void Steward::disown(Slot& slot) {
  if (slot.owner != nullptr && slot.granted)
    slot.owner->send(proto::RevokeT{.slot = slot.shared.id()});
  slot.owner = nullptr;
  slot.granted = false;
}

// Takes over a slot of an earlier attempt, content and all.
bool Steward::inherit(Tenant& tenant) {
  std::set<Generation> own;
  for (const auto& slot : tenant.run->slots) {
    if (slot->owner == &tenant && slot->pins() > 0) own.insert(slot->shared.generation());
  }
  std::vector<Slot*> orphans;
  for (const auto& slot : tenant.run->slots) {
    // Two slots that one save pins would never be free in turn.
    if (slot->owner == nullptr && !slot->is_parity && fits(*slot, tenant.need) &&
        (slot->last_attempt < tenant.described->attempt || slot->last_rank == tenant.rank) &&
        (slot->pins() == 0 || !own.contains(slot->shared.generation()))) {
      orphans.push_back(slot.get());
    }
  }
  std::ranges::stable_sort(orphans, {}, [&](Slot* slot) {
    return std::pair(slot->last_rank != tenant.rank, slot->pins() > 0);
  });
  const auto found = std::ranges::find_if(
      orphans, [&](Slot* slot) { return slot->shared.assign(tenant.described->attempt); });
  if (found != orphans.end()) give(**found, tenant);
  return found != orphans.end();
}

Status Steward::supply(Tenant& tenant, Time now) {
  Run& run = *tenant.run;
  for (const auto& slot : std::vector(run.slots)) {
    if (slot->owner != &tenant) continue;
    slot->drop_stale_pin();
    if (slot->is_ready() && !slot->ready.get()) {
      tenant.shortage = slot->ready.get().error();
      tenant.make_slots_after = now + kRestAfterShortage;
      destroy(run, slot, true);
    } else if (!fits(*slot, tenant.need) && take_back(*slot, tenant)) {
      disown(*slot);
    }
  }
  if (run.slots_of(&tenant) >= kLeastSlots) return {};
  if (now < tenant.make_slots_after && tenant.shortage) return *tenant.shortage;

  const std::uint64_t capacity = capacity_for(tenant.need);
  std::uint64_t promised = 0;
  for (const auto& [id, each] : runs_) {
    for (const Tenant* other : each.tenants) {
      if (other != &tenant && each.slots_of(other) > 0)
        promised += kLeastSlots * (capacity_for(other->need) + kPageBytes);
    }
  }
  const std::uint64_t limit = commons_.memory.limit();
  if (promised + kLeastSlots * (capacity + kPageBytes) > limit) {
    return fail(Code::kNoMemory,
                "two slots of {} need {} bytes, and the agent's --memory {} has {} bytes free of "
                "other ranks",
                bytes_text(capacity), kLeastSlots * (capacity + kPageBytes), bytes_text(limit),
                limit - std::min(limit, promised));
  }
  while (run.slots_of(&tenant) < kLeastSlots) {
    if (inherit(tenant)) continue;
    const Result<std::shared_ptr<Slot>> slot = make(run, capacity, Urgency::kStoredSaves);
    if (const auto second = slot ? nullptr : second_slot_for(tenant);
        second && destroy(run, second))
      continue;
    // The run's own older saves give way once it commits anew.
    const bool passing =
        std::ranges::any_of(run.slots, [](const auto& s) { return s->owner == nullptr; });
    if (!slot) return Error{passing ? Code::kBusy : slot.code(), slot.error().message};
    (*slot)->shared.assign(tenant.described->attempt);
    give(**slot, tenant);
  }
  return {};
}

// What the runs that are saving will yet need for parity. Before the first, a mirror is assumed.
std::uint64_t Steward::parity_to_come() const {
  std::uint64_t total = 0;
  for (const auto& [id, run] : runs_) {
    std::uint64_t each = 0;
    for (const Tenant* tenant : run.tenants) each += capacity_for(tenant->need);
    std::size_t count = 0;
    for (const auto& slot : run.slots) {
      if (!slot->is_parity) continue;
      ++count;
      each = slot->shared.capacity();
    }
    // The largest node of a group may be given no parity at all.
    const auto is_member = [](const auto& entry) { return entry.second.group != nullptr; };
    if (run.tenants.empty() || (count == 0 && std::ranges::any_of(run.in_memory, is_member)))
      continue;
    total += (kParitySlots - std::min(count, kParitySlots)) * (each + kPageBytes);
  }
  return total;
}

// Only after a commit, when every rank of the node has its two, and one at a time.
void Steward::supply_extra(Tenant& tenant, std::uint64_t reserved, Time now) {
  Run& run = *tenant.run;
  const std::size_t count = run.slots_of(&tenant);
  const auto is_coming = [&](const auto& slot) {
    return slot->owner == &tenant && !slot->is_ready();
  };
  if (tenant.committed.reached == Generation() ||
      std::cmp_greater_equal(count, commons_.settings.slots) || now < tenant.make_slots_after ||
      std::ranges::any_of(run.slots, is_coming) || inherit(tenant)) {
    return;
  }
  const auto slot = make(run, capacity_for(tenant.need), Urgency::kSpareSlots,
                         reserved + commons_.memory.margin());
  if (!slot) return;
  (*slot)->shared.assign(tenant.described->attempt);
  give(**slot, tenant);
}

void Steward::promise(Tenant& tenant, const Status& status) {
  const auto is_coming = [&](const auto& slot) { return slot->owner == &tenant && !slot->granted; };
  const auto announce = [&] {
    const auto coming =
        static_cast<std::uint32_t>(std::ranges::count_if(tenant.run->slots, is_coming));
    const cluster::Message message =
        net::with_status(proto::PromiseT{.bytes = tenant.need, .coming = coming}, status);
    if (std::string bytes = cluster::encode(message); bytes != tenant.last_promise) {
      tenant.last_promise = std::move(bytes);
      tenant.send(message);
    }
  };
  announce();  // or a trainer would take the first slot that it gets for the only one
  for (const auto& slot : tenant.run->slots) {
    if (!is_coming(slot)) continue;
    slot->granted = slot->is_ready() && slot->ready.get();
    if (slot->granted) tenant.send(proto::GrantT(), slot->shared.descriptor());
  }
  announce();
}

Status Steward::adopt(Tenant& tenant, Descriptor file) {
  Run& run = *tenant.run;
  CKPT_LET(cluster::SharedSlot shared, cluster::SharedSlot::attach(std::move(file)));
  const std::uint64_t id = shared.id();
  std::shared_ptr<Slot> slot;
  if (const auto known =
          std::ranges::find(run.slots, id, [](const auto& s) { return s->shared.id(); });
      known != run.slots.end()) {
    if ((*known)->owner == nullptr && !(*known)->is_parity &&
        (*known)->shared.assign(tenant.described->attempt))
      slot = *known;
  } else if (!shared.is_retired()) {
    make_room(shared.pages().size(), Urgency::kStoredSaves);
    if (auto adopted = pool_.adopt(std::move(shared))) slot = run.slots.emplace_back(*adopted);
  }
  if (!slot) {
    tenant.send(proto::RevokeT{.slot = id});
    return {};
  }
  give(*slot, tenant);
  slot->granted = true;
  return {};
}

void Steward::release(Tenant& tenant) {
  for (const auto& slot : std::vector(tenant.run->slots)) {
    if (slot->owner != &tenant) continue;
    disown(*slot);
    slot->drop_stale_pin();
    // Its writer, or that one's GPU, may not have stopped. So it is never used again.
    if (!slot->shared.assign(0)) destroy(*tenant.run, slot, true);
  }
}

// ---- The agent's own writing ----

Result<std::shared_ptr<Room>> Steward::take_room(Run& run, const Job& job, const Object& object) {
  const bool is_parity = object.kind == Object::Kind::kParity;
  const std::uint64_t need = job.atlas.bytes_of(object);
  const auto take = [&](const std::shared_ptr<Slot>& slot) -> std::shared_ptr<Room> {
    const std::optional<cluster::Stamp> stamp = slot->shared.take(0);
    return stamp ? std::make_shared<Room>(slot, *stamp) : nullptr;
  };
  if (is_parity) {
    // Only the protected save's parity stays beside the new.
    for (auto& [generation, holding] : run.in_memory) {
      const bool kept =
          generation == run.rung(Level::kPeers).reached && generation != job.task->save.generation;
      if (const auto parity = holding.parity(); parity && !kept) run.drop(holding, *parity);
    }
  }
  std::size_t in_use = 0;
  for (const auto& slot : std::vector(run.slots)) {
    if (slot->is_parity != is_parity || slot->owner != nullptr) continue;
    if (fits(*slot, need) && (!slot->is_ready() || slot->ready.get())) {
      if (auto room = take(slot)) return room;
    }
    if (is_parity && !(is_free(*slot) && destroy(run, slot))) ++in_use;
  }
  if (in_use >= kParitySlots) return fail(Code::kBusy, "both slots for parity are in use");
  const Urgency urgency = job.task->repair ? Urgency::kExtraSlots : Urgency::kStoredSaves;
  const Result<std::shared_ptr<Slot>> slot = make(run, capacity_for(need), urgency);
  if (!slot) return with_context("there is no room for " + object_text(object), slot.error());
  (*slot)->is_parity = is_parity;
  (*slot)->last_rank = object.index;
  return take(*slot);
}

}  // namespace ckpt::agent
