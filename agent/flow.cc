#include "flow.h"

#include <algorithm>

#include "net/messages.h"

namespace ckpt::agent {
namespace {

constexpr std::size_t kMostIdle = 64;
constexpr Millis kMemoryPatience{5000};
constexpr Millis kDiskPatience{60000};
constexpr Millis kSilenceRememberedFor{30000};

}  // namespace

std::unique_ptr<net::Bulk> Peers::take(const std::string& address) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(idle_, address, &decltype(idle_)::value_type::first);
  if (found == idle_.end()) return nullptr;
  std::unique_ptr<net::Bulk> connection = std::move(found->second);
  idle_.erase(found);
  return connection;
}

void Peers::put_back(const std::string& address, std::unique_ptr<net::Bulk> connection) {
  const std::lock_guard lock(mutex_);
  if (idle_.size() == kMostIdle) idle_.erase(idle_.begin());
  idle_.emplace_back(address, std::move(connection));
}

void Peers::note_silence(const std::string& address) {
  const std::lock_guard lock(mutex_);
  const Time now = Clock::now();
  std::erase_if(silent_until_, [&](const auto& entry) { return entry.second <= now; });
  silent_until_[address] = now + kSilenceRememberedFor;
}

bool Peers::was_silent(const std::string& address) {
  const std::lock_guard lock(mutex_);
  const auto found = silent_until_.find(address);
  return found != silent_until_.end() && Clock::now() < found->second;
}

Flow::Flow(Peers& peers, std::string address, proto::ReadT request)
    : peers_(&peers), address_(std::move(address)), request_(std::move(request)) {
  asked_ = ask(true);
}

Status Flow::ask(bool reuse) {
  connection_ = reuse ? peers_->take(address_) : nullptr;
  reused_ = connection_ != nullptr;
  if (!reused_) {
    CKPT_LET(connection_, net::Bulk::dial(address_, peers_->trust()));
  }
  // A node answers before it reads its disk, but only after it has read the store.
  connection_->set_patience(request_.stored.empty() ? kMemoryPatience : kDiskPatience);
  return connection_->send_message(cluster::encode(request_));
}

Status Flow::await_answer() {
  Result<std::string> bytes = asked_ ? connection_->receive_message() : asked_.error();
  if (bytes.code() == Code::kPeerLost && reused_) {  // it was closed while it lay idle
    CKPT_TRY(ask(false));
    bytes = connection_->receive_message();
  }
  CKPT_TRY(bytes);
  CKPT_LET(proto::BlocksT answer, cluster::decode_as<proto::BlocksT>(*bytes));
  if (answer.code != 0) peers_->put_back(address_, std::move(connection_));
  CKPT_TRY(net::status_of(answer));
  if (answer.crc32c.size() != request_.bytes / kBlockBytes)
    return fail(Code::kInvalid, "its answer is malformed");
  checksums_ = std::move(answer.crc32c);
  if (request_.on_disk) connection_->set_patience(kDiskPatience);
  return {};
}

Result<const std::byte*> Flow::next(std::uint64_t bytes, std::byte* scratch) {
  const std::uint64_t at = std::exchange(offset_, offset_ + bytes);
  if (hold_) {
    if (offset_ > hold_.blob->bytes()) return fail(Code::kNotFound, "it is too short");
    last_checksums_ = &hold_.blob->checksums[at / kBlockBytes];
    return hold_.blob->read_checked(at, bytes, scratch);
  }
  if (at == 0) CKPT_TRY(await_answer());
  CKPT_TRY(connection_->receive({scratch, bytes}));
  if (offset_ == request_.bytes) peers_->put_back(address_, std::move(connection_));
  last_checksums_ = &checksums_[at / kBlockBytes];
  if (const auto bad = find_damage(scratch, bytes, last_checksums_)) {
    return fail(Code::kDamaged, "the block at offset {} fails its checksum",
                request_.offset + at + *bad);
  }
  return static_cast<const std::byte*>(scratch);
}

}  // namespace ckpt::agent
