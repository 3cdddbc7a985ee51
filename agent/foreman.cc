#include "foreman.h"

#include <algorithm>

#include "base/log.h"
#include "net/messages.h"

namespace ckpt::agent {
namespace {

using proto::Duty;

constexpr Millis kPatienceBehindStuck{2000};

Level level_of(const Errand& errand) {
  const Duty duty = errand.job->task->duty;
  return duty == Duty::Build ? Level::kPeers : duty == Duty::Persist ? Level::kDisk : Level::kStore;
}

// Before the trainers' own deadline, so that they hear the cause.
Millis patience_of(const Run& run) { return Millis(run.info->timeout_ms) * 3 / 4; }

// Its thread was cancelled, and has not returned. Nothing that it makes is ever committed.
bool is_stuck(const Run& run, const Errand& errand, Time now) {
  return errand.harvest.valid() && errand.job->cancelled && now > errand.moved + patience_of(run);
}

// Or trainers would be a slot short for good.
void free_slots_of(Run& run, const Errand& stuck) {
  const auto holding = run.in_memory.find(stuck.job->task->save.generation);
  if (holding == run.in_memory.end()) return;
  for (const auto& [object, blob] : holding->second.blobs) {
    if (blob->slot && blob->is_there() && !holding->second.pins.contains(object))
      blob->slot->break_pins();
  }
}

Errand::Harvest work(Job& job, const Rooms& rooms, Disk* disk, Registrar& registrar) {
  const auto of = [](Result<Holding> made) {
    return made ? Errand::Harvest{.holding = *std::move(made)} : Errand::Harvest{made.error()};
  };
  switch (job.task->duty) {
    case Duty::Build:
      return of(build(job, rooms));
    case Duty::Persist:
      return of(persist(job, *disk));
    case Duty::Flush: {
      Result<StoredParts> parts = flush(job);
      return parts ? Errand::Harvest{.stored = *std::move(parts)} : Errand::Harvest{parts.error()};
    }
    case Duty::Publish:
      return {registrar.publish(job)};
    default:
      return {Registrar::discard(job)};
  }
}

}  // namespace

void Foreman::assign(Run& run, cluster::Term term,
                     const std::vector<std::shared_ptr<proto::TaskT>>& tasks) {
  const auto id_of = [](const Errand& errand) { return errand.job->task->id; };
  for (Errand& errand : run.errands) {
    if (std::ranges::count(tasks, id_of(errand), &proto::TaskT::id) > 0) continue;
    errand.withdrawn = true;
    errand.job->cancelled = true;
  }
  for (const auto& task : tasks) {
    if (std::ranges::count(run.errands, task->id, id_of) == 0)
      run.errands.push_back({.job = std::make_shared<Job>(commons_, run.info, task),
                             .ordered_by = term,
                             .moved = commons_.host.now()});
  }
}

void Foreman::conclude(Run& run, Errand& errand, const Status& status) {
  if (errand.outcome) return;
  errand.outcome = net::with_status(proto::OutcomeT(), status);
  errand.outcome->task = errand.job->task->id;
  errand.job->cancelled = true;
  if (!errand.harvest.valid()) errand.rooms.clear();
  if (status || errand.withdrawn || status.code() == Code::kPeerLost) return;
  ++run.figures.at(level_of(errand)).failures;
  log_warning(fmt::format("{}: step {} has not reached the level '{}': {}",
                          printable(errand.job->run->root), errand.job->task->save.step,
                          cluster::name_of(level_of(errand)), status.error().message));
}

void Foreman::gather(Run& run, Errand& errand) {
  Errand::Harvest harvest = errand.harvest.get();
  errand.disk_bytes = 0;
  Figures::OfLevel& counts = run.figures.at(level_of(errand));
  counts.written_bytes += harvest.status ? errand.job->written_bytes.load() : 0;
  const Base base = std::exchange(errand.job->base, {});  // its files are open
  // Damage that was found in the base meanwhile may be shared, so the scrub looks at once.
  if (harvest.holding && base.image && base.image != run.base().image) {
    for (const auto& [object, blob] : harvest.holding->blobs) blob->scrubbed = Time();
  }
  counts.repairs += harvest.status && errand.job->task->repair ? 1 : 0;
  run.figures.fetched_bytes += errand.job->fetched_bytes;
  if (harvest.holding && level_of(errand) == Level::kDisk) {
    harvest.holding->ordered_by = errand.ordered_by;
    run.add_on_disk(*std::move(harvest.holding));
  } else if (harvest.holding && !errand.withdrawn) {
    // Sealed only now, so that nothing reclaims a slot before it is pinned.
    for (const auto& [object, room] : errand.rooms)
      room->slot->shared.seal(room->stamp, errand.job->task->save.generation);
    run.add_in_memory(*std::move(harvest.holding));
  }
  errand.rooms.clear();
  conclude(run, errand, harvest.status);
  errand.outcome->stored = std::move(harvest.stored);
  run.work += harvest.status ? 1 : 0;
}

Status Foreman::take_rooms(Run& run, Errand& errand) {
  const Job& job = *errand.job;
  for (const cluster::Object& object : job.team->objects_of(job.task->member)) {
    if (errand.rooms.contains(object) || job.atlas.bytes_of(object) == 0 ||
        job.fetcher().find_in_memory(object))
      continue;
    if (object.kind == cluster::Object::Kind::kPart && !job.task->repair)
      return fail(Code::kPeerLost, "{} was replaced by a later save", object_text(object));
    CKPT_LET(auto room, steward_.take_room(run, job, object));
    errand.rooms[object] = std::move(room);
  }
  return {};
}

Status Foreman::start(Run& run, Errand& errand) {
  const auto is_rival = [&](const Errand& other) {
    return other.harvest.valid() && level_of(other) == level_of(errand);
  };
  if (std::ranges::any_of(run.errands, is_rival))
    return fail(Code::kBusy, "an earlier write has not returned");
  const bool shares = !errand.job->task->repair;
  if (level_of(errand) == Level::kPeers) {
    CKPT_TRY(take_rooms(run, errand));
    if (shares) errand.job->base.parity = run.base().parity;
  }
  if (level_of(errand) == Level::kDisk) {
    if (disk_ == nullptr) return fail(Code::kUnsupported, "it has no --disk");
    std::uint64_t bytes = 0;
    for (const auto& [object, size] : contents_of(disk_share(*errand.job->task))) bytes += size;
    CKPT_TRY(steward_.make_disk_room(run, *errand.job, bytes, uplink_.term()));
    // A save that shares keeps older files, and the one after it must still fit.
    if (shares && steward_.has_disk_room(2 * bytes)) errand.job->base = run.base();
    errand.disk_bytes = bytes;
  }
  errand.harvest = in_background(
      commons_.host, "ckpt-task",
      [job = errand.job, rooms = errand.rooms, disk = disk_, registrar = run.registrar]() mutable {
        return work(*job, std::exchange(rooms, {}), disk, *registrar);
      });
  return {};
}

void Foreman::tend(Run& run, Time now) {
  for (Errand& errand : run.errands) {
    if (errand.harvest.valid() && is_done(errand.harvest)) gather(run, errand);
    if (is_stuck(run, errand, now)) free_slots_of(run, errand);
  }
  run.errands.remove_if(
      [](const Errand& errand) { return errand.withdrawn && !errand.harvest.valid(); });
  for (Errand& errand : run.errands) {
    if (errand.outcome || errand.withdrawn) continue;
    const Status started = errand.harvest.valid() ? Status() : start(run, errand);
    if (!started && started.code() != Code::kBusy) conclude(run, errand, started);
    if (const std::uint64_t heartbeat = errand.job->heartbeat; heartbeat != errand.heartbeat) {
      errand.heartbeat = heartbeat;
      errand.moved = now;
      ++run.work;
    }
    const Level level = level_of(errand);
    const bool blocked = std::ranges::any_of(run.errands, [&](const Errand& other) {
      return level_of(other) == level && is_stuck(run, other, now);
    });
    const Millis patience =
        blocked ? std::min(patience_of(run), kPatienceBehindStuck) : patience_of(run);
    if (now <= errand.moved + patience) continue;
    const std::string target = level == Level::kStore  ? run.info->root
                               : level == Level::kDisk ? commons_.settings.disk
                                                       : "parity";
    conclude(run, errand,
             fail(Code::kTimeout, "writing {} made no progress for {}{}", printable(target),
                  duration_text(patience), started ? "" : ": " + started.error().message));
  }
  if (disk_ != nullptr && (!purging_.valid() || is_done(purging_)) && disk_->has_doomed()) {
    purging_ = in_background(commons_.host, "ckpt-purge", [disk = disk_] {
      disk->purge();
      return true;
    });
  }
}

}  // namespace ckpt::agent
