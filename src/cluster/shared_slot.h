// A slot in memory that an agent and a trainer both map.
//
// One word in its last page says who may touch it. The trainer takes a slot, and the agent pins
// one, by changing that word atomically. So a save never waits for the agent, and goes on when the
// agent is dead or frozen.
#pragma once

#include <atomic>
#include <optional>

#include "base/descriptor.h"
#include "base/pages.h"
#include "cluster/plain_types.h"

namespace ckpt::cluster {

// Counts a slot's writes, and so names its content.
using Stamp = std::uint64_t;

// Thread-safe, and safe between processes.
class SharedSlot {
 public:
  // Its pages are not yet there. The capacity is in whole blocks.
  static Result<SharedSlot> create(std::uint64_t capacity);
  static Result<SharedSlot> attach(Descriptor file);

  [[nodiscard]] std::uint64_t id() const { return id_; }  // the same in every process
  [[nodiscard]] int descriptor() const { return file_.get(); }
  [[nodiscard]] const Pages& pages() const { return pages_; }
  [[nodiscard]] std::byte* data() const { return pages_.data(); }
  [[nodiscard]] std::uint64_t capacity() const { return pages_.size() - kPageBytes; }

  // ---- For the writer ----

  // Fails if it is pinned, being written, retired or another attempt's. When the agent is gone,
  // `ignore_pin` overrides its pin.
  std::optional<Stamp> take(std::uint64_t attempt, bool ignore_pin = false);
  // Fails if it was retired meanwhile.
  bool seal(Stamp stamp, Generation generation);
  // Forgets that content, written or sealed, unless it is pinned.
  void clear(Stamp stamp);

  // ---- For the agent ----

  bool pin(Stamp stamp);
  void unpin();
  // Lets only that attempt take it. Fails while it is being written.
  bool assign(std::uint64_t attempt);
  // For good. Unless forced, fails if it is pinned or being written.
  bool retire(bool force);

  [[nodiscard]] bool holds(Stamp stamp) const;
  [[nodiscard]] bool is_being_written() const;
  [[nodiscard]] bool is_retired() const;
  // Of its content; zeros if it has none.
  [[nodiscard]] Generation generation() const;

 private:
  struct Header;
  struct Word;
  [[nodiscard]] Header& header() const;
  [[nodiscard]] Word word() const;
  template <typename Change>
  bool change(Change change);

  Descriptor file_;
  Pages pages_;
  std::uint64_t id_ = 0;
};

}  // namespace ckpt::cluster
