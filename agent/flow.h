// A range of one copy of an object, taken in order and checked, from this node or another.
#pragma once

#include "blob.h"
#include "cluster/messages.h"
#include "net/bulk.h"

namespace ckpt::agent {

// Idle connections to other agents. Thread-safe.
class Peers {
 public:
  explicit Peers(const net::BulkTrust& trust) : trust_(trust) {}

  [[nodiscard]] const net::BulkTrust& trust() const { return trust_; }
  // Null if there is none.
  std::unique_ptr<net::Bulk> take(const std::string& address);
  void put_back(const std::string& address, std::unique_ptr<net::Bulk> connection);
  // A node that has let one reader wait in vain is the others' last choice for a while.
  void note_silence(const std::string& address);
  bool was_silent(const std::string& address);

 private:
  net::BulkTrust trust_;
  std::mutex mutex_;
  std::vector<std::pair<std::string, std::unique_ptr<net::Bulk>>> idle_;  // oldest first
  std::map<std::string, Time> silent_until_;
};

// For one thread. Its errors are kDamaged for a block that fails its checksum, kNotFound for a copy
// that is gone, and anything else for a node that cannot be reached.
class Flow {
 public:
  Flow(Hold hold, std::uint64_t offset) : hold_(std::move(hold)), offset_(offset) {}
  // Asks at once, so that several flows run side by side.
  Flow(Peers& peers, std::string address, proto::ReadT request);

  // The next whole blocks: where they lie, or else in `scratch`.
  Result<const std::byte*> next(std::uint64_t bytes, std::byte* scratch);
  // Of the blocks that next() gave last.
  [[nodiscard]] const std::uint32_t* checksums() const { return last_checksums_; }

 private:
  Status ask(bool reuse);
  Status await_answer();

  Hold hold_;
  std::uint64_t offset_ = 0;
  const std::uint32_t* last_checksums_ = nullptr;

  Peers* peers_ = nullptr;
  std::string address_;
  proto::ReadT request_;
  std::unique_ptr<net::Bulk> connection_;
  bool reused_ = false;
  Status asked_;
  Checksums checksums_;
};

}  // namespace ckpt::agent
