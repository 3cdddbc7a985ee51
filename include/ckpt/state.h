// What a trainer hands to save and restore.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/dtype.h"
#include "ckpt/value.h"

namespace ckpt {

using Step = std::int64_t;
using Dims = std::vector<std::int64_t>;

// How the ranks' copies of one entry relate.
enum class Placement : std::uint8_t {
  kReplicated,  // equal on every rank that has it: stored once, and compared
  kSharded,     // each rank has boxes of one logical tensor; equal boxes are replicas
  kPerRank,     // each rank's own, which only that rank gets back
  kBuffer,      // per rank, but any other rank can take the lowest rank's
};

// Which library made a tensor, so that a loader can give back the same type.
enum class Origin : std::uint8_t { kUnknown, kTorch, kNumpy };

inline constexpr int kHost = -1;

// Memory that the caller owns, holding a tensor or one box of it. A rank with several boxes of a
// tensor gives several views with the same name. Views of the same memory under different names
// are a tie, and are stored once.
struct TensorView {
  std::string name;
  Dtype dtype = Dtype::kFloat32;
  void* data = nullptr;  // the element at index 0, 0, ...
  Dims shape;            // of this view
  Dims strides;          // in elements, of any sign; empty means C order
  Placement placement = Placement::kReplicated;
  Dims logical_shape;  // kSharded only: the shape of the unsharded tensor
  Dims offset;         // kSharded only: where this view starts in it
  int device = kHost;  // or a CUDA ordinal, for memory of that device's primary context
  // Save: the copy may run until fence(). Leave the memory unchanged until then, and allocated
  // until the next save, restore or close has returned.
  bool lazy = false;
  // Restore: the caller uses this memory only if it binds it for the step that is restored.
  bool scratch = false;
  Origin origin = Origin::kUnknown;
  std::string path;  // optional: the place in a nested tree, as an encoded Value (docs/format.md)

  bool operator==(const TensorView&) const = default;
};

struct NamedValue {
  std::string name;
  Value value;
  Placement placement = Placement::kReplicated;  // or kPerRank
  std::string path;
};

struct State {
  std::vector<TensorView> tensors;
  std::vector<NamedValue> values;
};

}  // namespace ckpt
