// Gets any range of one save from its nearest sound source: a copy here or on another node, or else
// the rest of its stripe. Encoding, repair, flushing and degraded restores all read through this.
#pragma once

#include "cluster/atlas.h"
#include "commons.h"

namespace ckpt::agent {

// For one thread.
class Fetcher {
 public:
  // The atlas must outlive it.
  Fetcher(Commons& commons, std::string run, const cluster::Atlas& atlas);

  // Whole blocks, at most kMaxReadBytes. Gives the farthest level read, and the blocks' checksums
  // if asked. Fails with kDamaged if checksums stood in the way, and else with kPeerLost.
  Result<Level> read(const cluster::Object& object, std::uint64_t offset, std::span<std::byte> into,
                     std::uint32_t* checksums = nullptr);
  // From `offset` to its end, of any size.
  Result<std::string> read_rest(const cluster::Object& object, std::uint64_t offset);
  // This node's copy in memory, if it has one.
  [[nodiscard]] Hold find_in_memory(const cluster::Object& object) const;
  // The bytes that came from other nodes since the last call.
  std::uint64_t take_traffic() { return std::exchange(traffic_, 0); }

 private:
  struct Origin {
    cluster::Object object;
    const proto::InventoryT* node = nullptr;  // null for this one
    bool on_disk = false;
    bool rebuilt = false;
    std::uint64_t offset = 0;
    std::size_t position = 0;  // in its stripe

    using Key = std::tuple<cluster::Object, const proto::InventoryT*, bool>;
    [[nodiscard]] Key key() const { return {object, node, on_disk}; }
  };
  using Failures = std::map<Origin::Key, Error>;
  struct Search {
    const Failures& failed;
    bool ask_the_silent = false;
  };
  // One origin to copy, or several to combine.
  struct Way {
    std::vector<Origin> origins;
    const cluster::Team* team = nullptr;
    erasure::Stripes::Place place;
    Level level = Level::kMemory;
  };
  struct Range {
    cluster::Object object;
    std::uint64_t offset = 0;
    std::span<std::byte> into;
    std::uint32_t* checksums = nullptr;

    [[nodiscard]] Range part(std::uint64_t begin, std::uint64_t end) const;
  };

  Result<Level> read_in_stripe(const Range& range);
  [[nodiscard]] std::optional<Origin> nearest(const cluster::Object& object, bool on_disk,
                                              const Search& search) const;
  [[nodiscard]] std::optional<Way> by_decoding(const Range& range, bool from_disk,
                                               const Search& search) const;
  [[nodiscard]] std::optional<Way> choose(const Range& range, const Failures& failed) const;
  // On failure, `culprit` is the origin that failed.
  Status follow(const Way& way, const Range& range, const Origin*& culprit);
  [[nodiscard]] Error explain(const Range& range, const Failures& failed) const;

  Commons& commons_;
  std::string run_;
  const cluster::Atlas& atlas_;
  Failures gone_;
  std::map<const proto::InventoryT*, Error> unreachable_;
  Pages scratch_;
  std::uint64_t traffic_ = 0;
};

}  // namespace ckpt::agent
