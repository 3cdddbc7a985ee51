// Snapshots in the process's own pool, each written to the store as one part.
#include "engine/pool.h"
#include "engine/sink.h"
#include "store/store.h"

namespace ckpt::engine {
namespace {

constexpr std::uint64_t kWriteBytes = 4 * kMiB;

class StoreSink final : public Sink {
 public:
  StoreSink(std::shared_ptr<store::Store> store, std::uint64_t attempt, const Options& options)
      : store_(std::move(store)),
        attempt_(attempt),
        rank_(static_cast<std::uint32_t>(options.rank)),
        pool_(options) {}

  Status admit(std::uint64_t bytes) override { return pool_->admit(bytes); }

  Result<std::shared_ptr<std::byte>> prepare(const Booking& booking, const Snapshot::Order& order,
                                             Workers& workers) override {
    CKPT_LET(const auto memory, pool_->prepare(booking.slot, order.plan->assignment.bytes,
                                               order.plan->streams, workers));
    // A state of no bytes has no pages, and null would mean a skip.
    std::byte* data = memory->pages.data();
    return std::shared_ptr<std::byte>(
        memory, data != nullptr ? data : reinterpret_cast<std::byte*>(memory.get()));
  }

  void release() override { pool_.reset(); }

  // On success the part and its name are durable. Otherwise it is removed again.
  Result<codec::PartRecord> write(Sequence sequence, Snapshot& snapshot,
                                  FlushSignals& signals) override {
    const std::string object = codec::part_name({attempt_, sequence}, rank_);
    Result<codec::PartRecord> record = write_part(object, snapshot, signals);
    if (!record && record.code() != Code::kExists) {
      std::ignore = store_->remove(codec::in_folder(codec::kObjects, object));  // or a sweep will
    }
    return record;
  }

  [[nodiscard]] std::string target(Sequence sequence) const override {
    return printable(store_->path(
        codec::in_folder(codec::kObjects, codec::part_name({attempt_, sequence}, rank_))));
  }
  [[nodiscard]] const char* place() const override { return "in the store"; }

 private:
  Result<codec::PartRecord> write_part(const std::string& object, Snapshot& snapshot,
                                       FlushSignals& signals) {
    const std::span<const std::byte> bytes = snapshot.bytes();
    const std::uint64_t whole_pages = round_down(bytes.size(), kPageBytes);
    CKPT_LET(const auto writer,
             store_->writer(codec::in_folder(codec::kObjects, object), bytes.size()));
    for (std::uint64_t at = 0; at < whole_pages; at += kWriteBytes) {
      const std::uint64_t end = std::min(whole_pages, at + kWriteBytes);
      CKPT_TRY(wait_filled(snapshot, end, signals));
      CKPT_TRY(writer->append(bytes.subspan(at, end - at)));
    }
    CKPT_TRY(wait_filled(snapshot, bytes.size(), signals));

    const std::string frame = index_of(snapshot, object);
    const std::span<const std::byte> rest = bytes.subspan(whole_pages);
    std::string tail(rest.size(), '\0');
    std::ranges::copy(rest, reinterpret_cast<std::byte*>(tail.data()));
    CKPT_TRY(writer->finish(tail + frame));
    ++signals.heartbeat;
    CKPT_TRY(store_->sync(codec::kObjects));
    if (signals.cancelled) return Error{Code::kSkipped, "the write was cancelled"};
    return codec::PartRecord{object, bytes.size(), bytes.size(), frame.size(), hash_of(frame), {}};
  }

  std::shared_ptr<store::Store> store_;
  std::uint64_t attempt_;
  std::uint32_t rank_;
  std::optional<Pool> pool_;
};

}  // namespace

std::shared_ptr<Sink> store_sink(std::shared_ptr<store::Store> store, std::uint64_t attempt,
                                 const Options& options) {
  return std::make_shared<StoreSink>(std::move(store), attempt, options);
}

}  // namespace ckpt::engine
