#include "engine/flush.h"

namespace ckpt::engine {
namespace {

constexpr std::uint64_t kWriteBytes = 4 * kMiB;

Status wait_filled(Snapshot& snapshot, std::uint64_t offset, FlushSignals& signals) {
  while (!signals.cancelled) {
    CKPT_LET(const bool filled, snapshot.wait_filled(offset, Clock::now() + Millis(100)));
    ++signals.heartbeat;  // a copy that hangs is not the disk's fault, and has its own deadline
    if (filled) return {};
  }
  return Error{Code::kSkipped, "the write was cancelled"};
}

Result<codec::PartRecord> write_part(store::Store& store, const std::string& object,
                                     Snapshot& snapshot, FlushSignals& signals) {
  const std::span<const std::byte> bytes = snapshot.bytes();
  const std::uint64_t whole_pages = round_down(bytes.size(), kPageBytes);
  CKPT_LET(const auto writer,
           store.writer(codec::in_folder(codec::kObjects, object), bytes.size()));
  for (std::uint64_t at = 0; at < whole_pages; at += kWriteBytes) {
    const std::uint64_t end = std::min(whole_pages, at + kWriteBytes);
    CKPT_TRY(wait_filled(snapshot, end, signals));
    CKPT_TRY(writer->append(bytes.subspan(at, end - at)));
  }
  CKPT_TRY(wait_filled(snapshot, bytes.size(), signals));

  codec::PartIndex index{
      .bytes = bytes.size(), .checksums = snapshot.checksums(), .values = snapshot.values()};
  if (!bytes.empty()) index.extents.push_back({0, bytes.size(), object, 0});
  const std::string frame = codec::encode(index);
  const std::span<const std::byte> rest = bytes.subspan(whole_pages);
  std::string tail(rest.size(), '\0');
  std::ranges::copy(rest, reinterpret_cast<std::byte*>(tail.data()));
  CKPT_TRY(writer->finish(tail + frame));
  ++signals.heartbeat;
  CKPT_TRY(store.sync(codec::kObjects));
  if (signals.cancelled) return Error{Code::kSkipped, "the write was cancelled"};
  return codec::PartRecord{object, bytes.size(), bytes.size(), frame.size(), hash_of(frame), {}};
}

}  // namespace

Result<codec::PartRecord> flush(store::Store& store, const std::string& object, Snapshot& snapshot,
                                FlushSignals& signals) {
  Result<codec::PartRecord> record = write_part(store, object, snapshot, signals);
  if (!record && record.code() != Code::kExists) {
    std::ignore = store.remove(codec::in_folder(codec::kObjects, object));  // or a sweep will
  }
  return record;
}

}  // namespace ckpt::engine
