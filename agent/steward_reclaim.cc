// The steward's taking. A save that is not in the store is given up only after --retain.
#include <algorithm>

#include "base/log.h"
#include "codec/saved_step.h"
#include "steward.h"

namespace ckpt::agent {
namespace {

using cluster::Generation;

// A restarted trainer is back within this, and finds its slots ready.
constexpr Millis kSpareKeptFor{60000};
constexpr Millis kRootCheckedEvery{2000};

bool root_is_gone(Host& host, const proto::RunT& run) {
  const auto store = host.open_store(run.root);
  const Result<codec::Run> found = store ? codec::read_run(**store) : store.error();
  return found ? found->id != run.uuid : found.code() == Code::kNotFound;
}

bool is_idle(const Run& run) { return run.tenants.empty() && !run.orders.active; }

// Its rank has gone on to slots of another size.
bool is_outgrown(const Run& run, const Slot& slot) {
  return !slot.is_parity && std::ranges::any_of(run.tenants, [&](const Tenant* tenant) {
    return tenant->need > 0 && tenant->rank == slot.last_rank &&
           tenant->described->attempt == slot.last_attempt &&
           tenant->committed.reached > slot.shared.generation();
  });
}

}  // namespace

bool Steward::destroy(Run& run, const std::shared_ptr<Slot>& slot, bool force) {
  if (!pool_.destroy(slot, force)) return false;
  disown(*slot);
  std::erase(run.slots, std::shared_ptr(slot));  // `slot` may be one of them
  return true;
}

// Whether no trainer would miss what it has here.
bool Steward::is_superfluous(const Run& run) const {
  if (!is_idle(run)) return false;
  const auto check = root_checks_.find(run.info->id);
  if (check != root_checks_.end() && check->second.gone) return true;
  const auto is_stored = [&](const auto& entry) {
    return entry.first <= run.rung(Level::kStore).reached ||
           (!entry.second.has(cluster::Object::layout()) &&
            entry.first > run.rung(Level::kMemory).reached);
  };
  return std::ranges::all_of(run.in_memory, is_stored) &&
         std::ranges::all_of(run.on_disk, is_stored);
}

// Whether all of it may go when another run needs the room.
bool Steward::is_expendable(const Run& run) const {
  return run.errands.empty() && is_superfluous(run);
}

// Only a run with trainers waits, so no two wait for each other.
Code Steward::code_for_no_room(const Run& needy, Code otherwise) const {
  const bool coming = std::ranges::any_of(runs_, [&](const auto& entry) {
    return !entry.second.errands.empty() && is_superfluous(entry.second);
  });
  return coming && !is_idle(needy) ? Code::kBusy : otherwise;
}

void Steward::make_room(std::uint64_t bytes, Urgency urgency) {
  const auto destroy_where = [&](const auto& may_go) {
    for (auto& [id, run] : runs_) {
      std::vector<std::shared_ptr<Slot>> slots = run.slots;
      std::ranges::stable_sort(slots, {},
                               [](const auto& slot) { return slot->shared.generation(); });
      for (const auto& slot : slots) {
        if (commons_.memory.free() < bytes && may_go(run, *slot)) destroy(run, slot);
      }
    }
  };
  destroy_where([](Run& run, const Slot& slot) {
    return slot.owner == nullptr && (!slot.is_parity || is_idle(run));
  });
  if (urgency == Urgency::kSpareSlots) return;

  if (commons_.memory.free() < bytes) commons_.cache.clear();
  destroy_where([](Run& run, const Slot& slot) {
    return slot.owner == nullptr || run.slots_of(slot.owner) > 2;
  });
  if (urgency == Urgency::kExtraSlots) return;

  for (auto& [id, run] : runs_) {
    const bool expendable = is_expendable(run);
    const Generation stored = std::min(run.rung(Level::kStore).reached, {run.info->attempt, 0});
    for (auto at = run.in_memory.begin();
         at != run.in_memory.end() && commons_.memory.free() < bytes;) {
      if (!expendable && at->first > stored) break;
      at = run.drop_from_memory(at);
      destroy_where([](Run& /*run*/, const Slot& slot) { return slot.owner == nullptr; });
    }
  }
}

void Steward::reclaim(Run& run, Time now) {
  const bool expired = now > run.active_at + commons_.settings.retain;
  if (expired && !(run.in_memory.empty() && run.on_disk.empty())) {
    log_info(fmt::format("dropping {}, which has had no trainer for {}", printable(run.info->root),
                         duration_text(commons_.settings.retain)));
    while (!run.in_memory.empty()) run.drop_from_memory(run.in_memory.begin());
    while (!run.on_disk.empty()) run.drop_from_disk(run.on_disk.begin());
  }
  for (const auto& slot : std::vector(run.slots)) {
    if (slot->owner != nullptr || slot->pins() > 0 || (slot->is_parity && !is_idle(run))) {
      slot->needed_at = now;
    } else if (expired || is_outgrown(run, *slot) || now > slot->needed_at + kSpareKeptFor) {
      destroy(run, slot);
    }
  }

  RootCheck& check = root_checks_[run.info->id];
  if (check.running.valid() && is_done(check.running)) check.gone = check.running.get();
  if (!is_idle(run)) check.gone = false;
  if (!is_idle(run) || check.running.valid() || now < check.next) return;
  check.next = now + kRootCheckedEvery;
  check.running =
      in_background(commons_.host, "ckpt-root",
                    [&host = commons_.host, info = run.info] { return root_is_gone(host, *info); });
}

std::uint64_t Steward::disk_used() const {
  std::uint64_t bytes = 0;
  for (const auto& [id, run] : runs_) {
    std::map<std::string, std::uint64_t> files;
    for (const auto& [generation, holding] : run.on_disk) files.merge(holding.image->file_sizes());
    for (const auto& [name, size] : files) bytes += size;
    for (const Errand& errand : run.errands) bytes += errand.disk_bytes;
  }
  return bytes;
}

bool Steward::has_disk_room(std::uint64_t bytes) const {
  return commons_.settings.disk_bytes == 0 || disk_used() + bytes <= commons_.settings.disk_bytes;
}

Status Steward::make_disk_room(Run& run, const Job& job, std::uint64_t bytes,
                               cluster::Term leader) {
  const std::uint64_t limit = commons_.settings.disk_bytes;
  const auto has_room = [&] { return has_disk_room(bytes); };
  // This leader has abandoned its own saves between the last commit and this one. Another's may
  // have committed without its hearing of it.
  const Generation committed = run.rung(Level::kDisk).reached;
  for (auto at = run.on_disk.upper_bound(committed);
       at != run.on_disk.end() && at->first < job.task->save.generation;) {
    const bool stays = at->second.ordered_by != leader && (has_room() || run.on_disk.size() == 1);
    at = stays ? std::next(at) : run.drop_from_disk(at);
  }
  for (auto& [id, other] : runs_) {
    if (has_room() || job.task->repair || !is_expendable(other)) continue;
    while (!other.on_disk.empty()) other.drop_from_disk(other.on_disk.begin());
  }
  if (has_room()) return {};
  return fail(job.task->repair ? Code::kIo : code_for_no_room(run, Code::kIo),
              "{} more is needed on disk, and {} of the agent's --disk-limit {} is free",
              bytes_text(bytes), bytes_text(limit - std::min(limit, disk_used())),
              bytes_text(limit));
}

}  // namespace ckpt::agent
