// A rank's cached plan: from its state to the copies that make a snapshot.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device/region.h"
#include "layout/assemble.h"

namespace ckpt::engine {

struct Replica {
  device::Region region;
  std::uint64_t key = 0;
};

// Immutable, and shared with the snapshots that use it.
struct CopyPlan {
  std::shared_ptr<const layout::Holdings> items;
  layout::Assignment assignment;
  device::Streams streams;

  std::vector<device::Region> regions;  // those that this rank writes, in the order of the slot
  // The slot is filled in chunks, and chunk i lies from cuts[i] to cuts[i + 1]. Devices fill the
  // first ones, the last ones are eager, and those between are lazy.
  std::vector<std::uint64_t> cuts;
  std::size_t first_host_chunk = 0;
  std::size_t first_eager_chunk = 0;
  std::uint64_t device_eager_bytes = 0;

  std::vector<Replica> eager_replicas;
  std::vector<Replica> lazy_replicas;
  std::vector<device::Region> lazy;  // all lazy tensors, written here or not

  [[nodiscard]] std::size_t chunks() const { return cuts.size() - 1; }
};

// For one thread.
class PlanCache {
 public:
  // Asks the decider for an assignment, and waits for it.
  using Assign = std::function<Result<layout::Assignment>(const layout::Holdings&)>;

  // Gives the last plan if nothing changed, and a new one without asking if only addresses did.
  Result<std::shared_ptr<const CopyPlan>> plan_for(const State& state, const Assign& assign);
  // Makes the next call ask.
  void forget() { plan_ = nullptr; }

 private:
  [[nodiscard]] bool is_unchanged(const State& state) const;

  std::vector<TensorView> tensors_;
  std::shared_ptr<const CopyPlan> plan_;
  device::Streams streams_;
};

}  // namespace ckpt::engine
