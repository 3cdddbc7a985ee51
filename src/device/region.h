// A trainer's bytes, on the host or a device, and the streams that copy them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "base/checksum.h"
#include "base/pattern.h"
#include "ckpt/checkpointer.h"
#include "device/gpu.h"

namespace ckpt::device {

struct Region {
  std::byte* data = nullptr;
  int device = kHost;
  Pattern pattern;           // from the trainer's memory to a packed copy
  std::uint64_t offset = 0;  // of that copy in a slot
  std::uint64_t bytes = 0;
  std::size_t item = 0;  // its place in the state

  [[nodiscard]] std::uint64_t end() const { return offset + bytes; }
};

// Of regions in the order of their offsets, those from the first that ends after `offset`.
std::span<const Region> regions_from(std::span<const Region> regions, std::uint64_t offset);

// A side stream for each device in use. Copies share the streams.
class Streams {
 public:
  // Does nothing for kHost, or a device that already has its stream.
  Status add(int device);
  [[nodiscard]] bool empty() const { return streams_.empty(); }
  [[nodiscard]] int any_device() const { return streams_.begin()->first; }
  [[nodiscard]] SideStream& of(int device) const { return *streams_.at(device); }

  // These do for every device what SideStream does for one.
  [[nodiscard]] Status follow(std::span<const Stream> trainer) const;
  [[nodiscard]] Status lead(std::span<const Stream> trainer) const;
  [[nodiscard]] Status give_way() const;
  [[nodiscard]] Status finish() const;
  [[nodiscard]] Status finish_devices() const;

 private:
  std::map<int, std::shared_ptr<SideStream>> streams_;
};

// Of the packed bytes. A device region is read on its side stream, and the call waits for that.
Result<Hash> hash_region(const Region& region, const Streams& streams);

}  // namespace ckpt::device
