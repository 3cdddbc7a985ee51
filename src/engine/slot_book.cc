#include "engine/slot_book.h"

#include <algorithm>

namespace ckpt::engine {

std::size_t SlotBook::pins() const {
  return static_cast<std::size_t>(std::ranges::count_if(slots_, &Slot::pinned)) +
         (reserved_ ? 1 : 0);
}

std::optional<SlotBook::Taken> SlotBook::take(bool must_commit) {
  if (must_commit && pins() + 1 >= slots_.size()) return std::nullopt;
  const auto is_busy = [](const Slot& slot) { return slot.pinned() || slot.writing; };
  const auto best = std::ranges::min_element(
      slots_, {}, [&](const Slot& slot) { return std::pair(is_busy(slot), slot.sequence); });
  if (is_busy(*best)) return std::nullopt;
  reserved_ = must_commit;
  return Taken{static_cast<std::size_t>(best - slots_.begin()), std::exchange(*best, {}).sequence};
}

std::optional<wire::PinnedT> SlotBook::fill(Sequence sequence, std::optional<std::size_t> slot,
                                            bool must_commit) {
  newest_ = sequence;
  reserved_ = false;
  if (slot) slots_[*slot] = {.sequence = sequence, .must_commit = must_commit};
  if (!early_ || early_->sequence > sequence) return std::nullopt;
  const wire::PinT request = *early_;
  early_.reset();
  return answer(request);
}

std::optional<wire::PinnedT> SlotBook::pin(const wire::PinT& request) {
  for (Slot& slot : slots_) slot.named = false;
  early_.reset();
  if (request.sequence > newest_) early_ = request;
  if (request.sequence == 0 || early_) return std::nullopt;
  return answer(request);
}

wire::PinnedT SlotBook::answer(const wire::PinT& request) {
  const auto slot = std::ranges::find(slots_, request.sequence, &Slot::sequence);
  const bool held = slot != slots_.end() && (slot->pinned() || pins() + 1 < slots_.size());
  if (held) slot->named = true;
  return {.ballot = request.ballot, .held = held};
}

std::optional<std::size_t> SlotBook::start_write(Sequence sequence) {
  const auto slot = std::ranges::find(slots_, sequence, &Slot::sequence);
  if (slot == slots_.end() || slot->writing) return std::nullopt;
  slot->writing = true;
  return static_cast<std::size_t>(slot - slots_.begin());
}

void SlotBook::end_write(std::size_t slot) { slots_[slot] = {}; }

std::optional<std::size_t> SlotBook::drop(Sequence first, Sequence last) {
  std::optional<std::size_t> writing;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    if (slot.sequence == 0 || slot.sequence < first || slot.sequence > last) continue;
    slot = {.writing = slot.writing};
    if (slot.writing) writing = i;
  }
  return writing;
}

}  // namespace ckpt::engine
