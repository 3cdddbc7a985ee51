// Writes a snapshot to the store as one part, starting while it is still being copied.
#pragma once

#include <atomic>
#include <string>

#include "codec/records.h"
#include "engine/snapshot.h"
#include "store/store.h"

namespace ckpt::engine {

// Shared between the writing thread and whoever watches it.
struct FlushSignals {
  std::atomic<bool> cancelled{false};
  std::atomic<std::uint64_t> heartbeat{0};  // rises with every bit of progress
};

// On success the part and its name are durable. Otherwise it is removed again. Either way,
// nothing reads the slot once this has returned.
Result<codec::PartRecord> flush(store::Store& store, const std::string& object, Snapshot& snapshot,
                                FlushSignals& signals);

}  // namespace ckpt::engine
