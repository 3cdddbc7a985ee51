// Which of a rank's slots holds which save, and which may be overwritten. Pure.
//
// Pins never take the last slot, so a save is skipped only while a failed write is stuck.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "engine/effects.h"

namespace ckpt::engine {

class SlotBook {
 public:
  struct Taken {
    std::size_t slot = 0;
    Sequence replaced = 0;
  };

  explicit SlotBook(int slots) : slots_(slots) {}

  // Empties a slot for the next save: an unused one, else the one with the oldest unpinned save.
  std::optional<Taken> take(bool must_commit);
  // Records a save, in the slot just taken or in none. Gives the answer to a Pin that came early.
  std::optional<wire::PinnedT> fill(Sequence sequence, std::optional<std::size_t> slot,
                                    bool must_commit);
  // Gives no answer yet if the save is still to come.
  std::optional<wire::PinnedT> pin(const wire::PinT& request);

  std::optional<std::size_t> start_write(Sequence sequence);
  void end_write(std::size_t slot);
  // Drops the saves from `first` to `last`. A slot that is being written stays out of use until
  // its write ends, and is returned.
  std::optional<std::size_t> drop(Sequence first, Sequence last);

  // Whether a slot may come free without a stuck write having to return.
  [[nodiscard]] bool has_pins() const { return pins() > 0; }

 private:
  struct Slot {
    Sequence sequence = 0;  // 0: it holds no save that matters
    bool must_commit = false;
    bool named = false;
    bool writing = false;

    [[nodiscard]] bool pinned() const { return sequence != 0 && (must_commit || named || writing); }
  };
  [[nodiscard]] std::size_t pins() const;
  wire::PinnedT answer(const wire::PinT& request);

  std::vector<Slot> slots_;
  bool reserved_ = false;  // a slot was taken for a save that must commit, and is not yet filled
  Sequence newest_ = 0;
  std::optional<wire::PinT> early_;
};

}  // namespace ckpt::engine
