// What this node has of one save, on one medium.
#pragma once

#include "blob.h"
#include "cluster/messages.h"
#include "cluster/term.h"

namespace ckpt::agent {

struct Holding {
  cluster::Save save;
  std::map<std::uint32_t, cluster::Part> parts;
  std::map<cluster::Object, std::shared_ptr<Blob>> blobs;  // its parts, layout and parity
  std::shared_ptr<proto::GroupT> group;                    // with the parity
  std::uint32_t member = 0;

  // In memory.
  std::optional<Time> confirmed;  // when it became known that the save is committed
  std::map<cluster::Object, Pin> pins;
  // On disk.
  std::string stem;  // the path of its two files, without their endings
  std::shared_ptr<const DiskImage> image;
  // Who first had it written: only that leader knows that it has not committed. Empty if an earlier
  // agent wrote it.
  std::optional<cluster::Term> ordered_by;
  bool inherited = false;  // this agent has not written these files

  [[nodiscard]] bool has(const cluster::Object& object) const { return blobs.contains(object); }
  [[nodiscard]] std::optional<cluster::Object> parity() const;
  [[nodiscard]] bool is_damaged() const;
  [[nodiscard]] std::shared_ptr<proto::HoldingT> describe() const;
};

using Holdings = std::map<cluster::Generation, Holding>;

}  // namespace ckpt::agent
