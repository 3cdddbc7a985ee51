#include "copier.h"

namespace ckpt::agent {
namespace {

constexpr std::uint64_t kWriteBytes = 4 * kMiB;

}  // namespace

Status Copier::append(const cluster::Object& object, std::uint64_t bytes) {
  Hold hold = fetcher_.find_in_memory(object);
  // Parity is not kept for a slow disk, as the next encoding needs its slot.
  if (object.kind == cluster::Object::Kind::kParity || (hold && hold.blob->bytes() < bytes))
    hold = {};
  if (hold) holds_.push_back(hold);
  for (std::uint64_t at = 0; at < bytes; at += kWriteBytes) {
    const std::uint64_t count = std::min(kWriteBytes, bytes - at);
    if (hold && hold.blob->read_checked(at, count, nullptr)) {
      std::copy_n(&hold.blob->checksums[at / kBlockBytes], count / kBlockBytes,
                  std::back_inserter(checksums_));
      CKPT_TRY(writer_->append({hold.blob->data + at, count}));
    } else {
      CKPT_TRY(append_fetched(object, at, count));
    }
    CKPT_TRY(job_.pace(throttle_, count));
  }
  return {};
}

Status Copier::append_fetched(const cluster::Object& object, std::uint64_t offset,
                              std::uint64_t bytes) {
  std::swap(buffers_[0], buffers_[1]);
  if (buffers_[0].size() < bytes) {
    CKPT_LET(buffers_[0], Pages::map(bytes));
  }
  const std::span into(buffers_[0].data(), bytes);
  const std::size_t first = checksums_.size();
  checksums_.resize(first + bytes / kBlockBytes);
  CKPT_TRY(fetcher_.read(object, offset, into, &checksums_[first]));
  CKPT_TRY(job_.pace(job_.commons.net_pace, fetcher_.take_traffic()));
  CKPT_TRY(writer_->settle());
  return writer_->append(into);
}

Status Copier::finish(std::string_view tail) {
  CKPT_TRY(writer_->finish(tail));
  // A trainer that has lost its connection to the agent ignores pins.
  for (const Hold& hold : holds_) {
    if (!hold.blob->is_there()) return fail(Code::kPeerLost, "a part was overwritten meanwhile");
  }
  return job_.pace(throttle_, 0);
}

}  // namespace ckpt::agent
