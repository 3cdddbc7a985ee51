#include "engine/snapshot.h"

#include <algorithm>

#include "device/host_copy.h"

namespace ckpt::engine {
namespace {

// Waking a worker costs more than this many chunks.
constexpr std::size_t kInlineTasks = 1;

// With no core to spare, a worker that began at once could take the trainer's for a whole time
// slice while save still holds its locks.
constexpr std::chrono::microseconds kHeadStart{500};

Error too_slow() { return {Code::kTimeout, "copying the state did not finish in time"}; }

}  // namespace

Snapshot::Snapshot(Order order)
    : order_(std::move(order)),
      checksums_(divide_up(order_.plan->assignment.bytes, kBlockBytes)),
      fingerprints_(order_.fingerprints ? checksums_.size() : 0),
      filled_(order_.plan->chunks()) {}

std::span<std::byte> Snapshot::bytes() const {
  return {order_.memory.get(), order_.plan->assignment.bytes};
}

void Snapshot::begin_tasks(std::size_t count) {
  const std::lock_guard lock(mutex_);
  tasks_ += count;
}

void Snapshot::end_task(const Status& status) {
  std::unique_lock lock(mutex_);
  if (status_ && !status) {
    status_ = status;
    changed_.notify_all();
  }
  if (--tasks_ > 0) return;
  const Status outcome = status_;
  lock.unlock();
  std::exchange(order_.on_captured, nullptr)(outcome, std::move(order_.digests));
  lock.lock();
  captured_ = true;
  changed_.notify_all();
}

// The trainer may go on to change tensors that are still being copied.
Error Snapshot::spoil(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (tasks_ > 0 && status_) status_ = error;
  changed_.notify_all();
  return error;
}

void Snapshot::fill(std::size_t chunk) {
  const CopyPlan& plan = *order_.plan;
  device::fill_blocks(plan.regions, order_.memory.get(), plan.cuts[chunk], plan.cuts[chunk + 1],
                      checksums_, fingerprints_);
  {
    const std::lock_guard lock(mutex_);
    filled_[chunk] = true;
    while (filled_chunks_ < filled_.size() && filled_[filled_chunks_]) ++filled_chunks_;
  }
  changed_.notify_all();
  end_task({});
}

void Snapshot::compare(const Replica& replica) {
  const Result<Hash> hash = device::hash_region(replica.region, order_.plan->streams);
  if (hash) {
    const std::lock_guard lock(mutex_);
    order_.digests.emplace_back(replica.key, hash->low, hash->high);
  }
  end_task(hash ? Status() : hash.error());
}

std::shared_ptr<Batch> Snapshot::run(Workers& workers, std::size_t first_chunk,
                                     std::size_t end_chunk, std::span<const Replica> replicas,
                                     Time not_before) {
  const std::size_t chunks = end_chunk - first_chunk;
  const std::size_t count = chunks + (order_.compare ? replicas.size() : 0);
  const auto task = [self = shared_from_this(), first_chunk, chunks, replicas](std::size_t i) {
    i < chunks ? self->fill(first_chunk + i) : self->compare(replicas[i - chunks]);
  };
  begin_tasks(count);
  if (count > kInlineTasks || count > chunks) return workers.start(count, task, not_before);
  auto batch = std::make_shared<Batch>(count, task);
  batch->help();
  return batch;
}

// Feeds the copy engine batch by batch, and has each checksummed as it lands.
void Snapshot::pace(Workers& workers) {
  const CopyPlan& plan = *order_.plan;
  Status status;
  for (std::size_t chunk = 0; download_ && chunk < plan.first_host_chunk;) {
    const Result<std::uint64_t> landed = download_->advance();
    if (!landed) {
      status = landed.error();
      std::ignore = plan.streams.finish();  // what was queued may still write to the slot
      break;
    }
    const std::size_t first = chunk;
    while (chunk < plan.first_host_chunk && plan.cuts[chunk + 1] <= *landed) ++chunk;
    run(workers, first, chunk, {});
  }
  end_task(status);
}

Status Snapshot::start(const std::shared_ptr<Workers>& workers, Time deadline) {
  const CopyPlan& plan = *order_.plan;
  const auto begin = [&]() -> Status {
    CKPT_TRY(plan.streams.follow(order_.streams));
    if (awaits_fence()) {
      CKPT_LET(hashes_at_save_, hash_lazy(*workers, deadline));
      begin_tasks(1);
    }
    if (plan.first_host_chunk > 0) {
      download_.emplace(plan.regions, plan.cuts[plan.first_host_chunk], order_.memory.get(),
                        plan.streams);
      Status queued = download_->queue_until(plan.device_eager_bytes);
      if (queued && plan.device_eager_bytes > 0) queued = plan.streams.lead(order_.streams);
      begin_tasks(1);
      pacer_ = Thread("ckpt-pace", [self = shared_from_this(), workers] { self->pace(*workers); });
      CKPT_TRY(queued);
    }
    if (!run(*workers, plan.first_eager_chunk, plan.chunks(), plan.eager_replicas)
             ->finish(deadline)) {
      return too_slow();
    }
    lazy_ = run(*workers, plan.first_host_chunk, plan.first_eager_chunk, plan.lazy_replicas,
                Clock::now() + kHeadStart);
    return {};
  };
  Status status = begin();
  end_task(status);
  return status;
}

Result<std::vector<Hash>> Snapshot::hash_lazy(Workers& workers, Time deadline) {
  const auto results =
      std::make_shared<std::vector<Result<Hash>>>(order_.plan->lazy.size(), Hash());
  const auto task = [plan = order_.plan, results](std::size_t i) {
    (*results)[i] = device::hash_region(plan->lazy[i], plan->streams);
  };
  if (!workers.start(results->size(), task)->finish(deadline)) return too_slow();
  std::vector<Hash> hashes;
  for (Result<Hash>& result : *results) {
    CKPT_LET(hashes.emplace_back(), std::move(result));
  }
  return hashes;
}

Status Snapshot::find_changes(Workers& workers, std::span<const Stream> streams, Time deadline) {
  const std::lock_guard lock(check_mutex_);
  if (!hashes_at_save_) return {};
  const std::vector<Hash> before = *std::move(hashes_at_save_);
  hashes_at_save_.reset();
  const auto find = [&]() -> Status {
    const CopyPlan& plan = *order_.plan;
    CKPT_TRY(plan.streams.follow(streams));
    CKPT_LET(const std::vector<Hash> now, hash_lazy(workers, deadline));
    std::vector<std::string> changed;
    for (std::size_t i = 0; i < now.size(); ++i) {
      if (now[i] != before[i]) changed.push_back(in_quotes((*plan.items)[plan.lazy[i].item].name));
    }
    if (changed.empty()) return {};
    return fail(Code::kModified,
                "these changed between the lazy save and its fence, so call fence() before writing "
                "to them:{}",
                list_text(changed));
  };
  Status status = find();
  end_task(status);
  return status;
}

Status Snapshot::fence(Workers& workers, std::optional<std::span<const Stream>> streams,
                       Time deadline) {
  const std::span<const Stream> trainer = streams.value_or(order_.streams);
  if (lazy_ && !lazy_->finish(deadline)) return spoil(too_slow());
  // Waiting on a stream covers only what is already queued on it.
  Status held = download_ ? download_->queue_until(order_.plan->assignment.bytes) : Status();
  if (download_) {
    if (Status led = order_.plan->streams.lead(trainer); held) held = std::move(led);
  }
  if (!held) spoil(held.error());
  CKPT_TRY(find_changes(workers, trainer, deadline));
  return held;
}

bool Snapshot::settle(Time deadline) {
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [this] { return captured_; });
}

Result<bool> Snapshot::wait_filled(std::uint64_t offset, Time deadline) {
  std::unique_lock lock(mutex_);
  const bool over = changed_.wait_until(
      lock, deadline, [&] { return !status_ || order_.plan->cuts[filled_chunks_] >= offset; });
  CKPT_TRY(status_);
  return over;
}

}  // namespace ckpt::engine
