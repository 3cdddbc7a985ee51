#include "cluster/shared_slot.h"

#include <sys/stat.h>

#include <bit>

#include "base/status.h"

namespace ckpt::cluster {
namespace {

enum State : std::uint64_t { kEmpty, kWriting, kSealed, kRetired };

constexpr std::uint64_t kOwnerMask = (1U << 20) - 1;

}  // namespace

struct SharedSlot::Word {
  std::uint64_t state : 2;
  std::uint64_t pinned : 1;
  std::uint64_t owner : 20;  // the low bits of an attempt
  std::uint64_t stamp : 41;

  [[nodiscard]] bool is_idle() const { return state == kEmpty || state == kSealed; }
  [[nodiscard]] bool is(State expected, Stamp written) const {
    return state == expected && stamp == written;
  }
};

struct SharedSlot::Header {
  std::atomic<std::uint64_t> word;
  std::atomic<std::uint64_t> attempt;
  std::atomic<std::uint64_t> sequence;
};

Result<SharedSlot> SharedSlot::create(std::uint64_t capacity) {
  CKPT_LET(Descriptor file, shared_memory("ckpt-slot", capacity + kPageBytes));
  return attach(std::move(file));
}

Result<SharedSlot> SharedSlot::attach(Descriptor file) {
  SharedSlot slot;
  CKPT_LET(slot.pages_, Pages::share(file.get()));
  struct stat found {};
  if (slot.pages_.size() % kBlockBytes != kPageBytes || fstat(file.get(), &found) != 0) {
    return fail(Code::kInvalid, "a descriptor is not a slot");
  }
  slot.id_ = found.st_ino;
  slot.file_ = std::move(file);
  return slot;
}

SharedSlot::Header& SharedSlot::header() const {
  return *reinterpret_cast<Header*>(data() + capacity());
}

SharedSlot::Word SharedSlot::word() const { return std::bit_cast<Word>(header().word.load()); }

// `change` edits the word, and returns false to leave it as it is.
template <typename Change>
bool SharedSlot::change(Change change) {
  for (std::uint64_t seen = header().word.load();;) {
    auto next = std::bit_cast<Word>(seen);
    if (!change(next)) return false;
    if (header().word.compare_exchange_weak(seen, std::bit_cast<std::uint64_t>(next))) return true;
  }
}

std::optional<Stamp> SharedSlot::take(std::uint64_t attempt, bool ignore_pin) {
  Stamp stamp = 0;
  const bool taken = change([&](Word& word) {
    if (!word.is_idle() || (word.pinned && !ignore_pin) || word.owner != (attempt & kOwnerMask))
      return false;
    word.state = kWriting;
    word.pinned = 0;
    stamp = ++word.stamp;
    return true;
  });
  return taken ? std::optional(stamp) : std::nullopt;
}

bool SharedSlot::seal(Stamp stamp, Generation generation) {
  header().attempt = generation.attempt;
  header().sequence = generation.sequence;
  return change([&](Word& word) {
    if (!word.is(kWriting, stamp)) return false;
    word.state = kSealed;
    return true;
  });
}

void SharedSlot::clear(Stamp stamp) {
  change([&](Word& word) {
    if (word.pinned || word.state == kRetired || word.stamp != stamp) return false;
    word.state = kEmpty;
    return true;
  });
}

bool SharedSlot::pin(Stamp stamp) {
  return change([&](Word& word) {
    word.pinned = 1;
    return word.is(kSealed, stamp);
  });
}

void SharedSlot::unpin() {
  change([](Word& word) {
    word.pinned = 0;
    return true;
  });
}

bool SharedSlot::assign(std::uint64_t attempt) {
  return change([&](Word& word) {
    word.owner = attempt & kOwnerMask;
    return word.is_idle();
  });
}

bool SharedSlot::retire(bool force) {
  return change([&](Word& word) {
    if (!force && (word.pinned || word.state == kWriting)) return false;
    word.state = kRetired;
    return true;
  });
}

bool SharedSlot::holds(Stamp stamp) const { return word().is(kSealed, stamp); }

bool SharedSlot::is_being_written() const { return word().state == kWriting; }

bool SharedSlot::is_retired() const { return word().state == kRetired; }

Generation SharedSlot::generation() const {
  return word().state == kSealed ? Generation{header().attempt, header().sequence} : Generation();
}

}  // namespace ckpt::cluster
