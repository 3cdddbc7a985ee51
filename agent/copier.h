// Writes objects of a save to a file, checking each block first.
#pragma once

#include "duties.h"

namespace ckpt::agent {

// What lies sound in this node's memory is written from where it lies. The rest is fetched.
class Copier {
 public:
  Copier(Job& job, Throttle& throttle, std::unique_ptr<store::Writer> writer)
      : job_(job), throttle_(throttle), fetcher_(job.fetcher()), writer_(std::move(writer)) {}

  // The object's first `bytes`, which are whole blocks.
  Status append(const cluster::Object& object, std::uint64_t bytes);
  // Of all that was appended.
  [[nodiscard]] const Checksums& checksums() const { return checksums_; }
  // Makes the file durable.
  Status finish(std::string_view tail);

 private:
  Status append_fetched(const cluster::Object& object, std::uint64_t offset, std::uint64_t bytes);

  Job& job_;
  Throttle& throttle_;
  Fetcher fetcher_;
  Checksums checksums_;
  std::vector<Hold> holds_;
  std::array<Pages, 2> buffers_;           // one is filled while the other is written
  std::unique_ptr<store::Writer> writer_;  // last, so that it drains before the memory goes
};

}  // namespace ckpt::agent
