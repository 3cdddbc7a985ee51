#include "pool.h"

#include <fcntl.h>

namespace ckpt::agent {

Pin Slot::pin(cluster::Stamp stamp) {
  const std::lock_guard lock(mutex_);
  if (!shared.pin(stamp)) return nullptr;
  ++pins_;
  return {this, [self = shared_from_this(), breaks = breaks_](void*) {
            const std::lock_guard unpinning(self->mutex_);
            if (breaks == self->breaks_ && --self->pins_ == 0) self->shared.unpin();
          }};
}

int Slot::pins() {
  const std::lock_guard lock(mutex_);
  return pins_;
}

void Slot::drop_stale_pin() {
  const std::lock_guard lock(mutex_);
  if (pins_ == 0) shared.unpin();
}

void Slot::break_pins() {
  const std::lock_guard lock(mutex_);
  ++breaks_;
  pins_ = 0;
  shared.unpin();
}

Pool::Pool(Budget& budget, std::function<void()> changed)
    : budget_(budget),
      changed_(std::move(changed)),
      helpers_(std::make_shared<Workers>(thread_count(0))) {}

Result<std::shared_ptr<Slot>> Pool::charged(cluster::SharedSlot shared) {
  Charge charge = budget_.charge(shared.pages().size());
  if (!charge) {
    return fail(Code::kNoMemory, "{} more is needed, and {} of the agent's --memory {} is free",
                bytes_text(shared.capacity()), bytes_text(budget_.free()),
                bytes_text(budget_.limit()));
  }
  return std::make_shared<Slot>(std::move(shared), std::move(charge));
}

Result<std::shared_ptr<Slot>> Pool::make(std::uint64_t capacity) {
  CKPT_LET(cluster::SharedSlot shared, cluster::SharedSlot::create(capacity));
  CKPT_LET(const auto slot, charged(std::move(shared)));
  const auto done = std::make_shared<std::promise<Status>>();
  slot->ready = done->get_future().share();
  queue_.start(1, [slot, done, helpers = helpers_, changed = changed_](std::size_t) {
    Status status = check_free_memory(slot->shared.capacity(), "a slot");
    if (status)
      status =
          populate(slot->shared.pages(), helpers.get(), [&] { return slot->shared.is_retired(); });
    done->set_value(status);
    changed();
  });
  return slot;
}

Result<std::shared_ptr<Slot>> Pool::adopt(cluster::SharedSlot shared) {
  CKPT_LET(const auto slot, charged(std::move(shared)));
  std::promise<Status> done;
  done.set_value({});
  slot->ready = done.get_future().share();
  return slot;
}

bool Pool::destroy(const std::shared_ptr<Slot>& slot, bool force) {
  if (!slot->shared.retire(force)) return false;
  slot->charge = nullptr;
  // Others may keep their mappings for long. The last page stays, to tell them that it is retired.
  queue_.start(1, [slot](std::size_t) {
    fallocate(slot->shared.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
              static_cast<off_t>(slot->shared.capacity()));
  });
  return true;
}

}  // namespace ckpt::agent
