#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

struct io_uring;

namespace ckpt::store {

struct IoRequest {
  bool write = false;
  int file = -1;
  std::byte* buffer = nullptr;
  std::size_t bytes = 0;
  std::size_t needed = 0;  // a read may meet the end of the file after this many
  std::uint64_t offset = 0;
  std::size_t tag = 0;
};

inline constexpr int kEndOfFile = -1;

// Does a request now, continuing short transfers, and giving up O_DIRECT if the file system
// refuses it. Returns 0, an errno or kEndOfFile.
int transfer(IoRequest request);

// Requests in flight through io_uring, or done on the spot where that is off or refused.
class IoQueue {
 public:
  struct Done {
    std::size_t tag = 0;
    int error = 0;  // as from transfer()
  };

  IoQueue(std::size_t depth, bool try_uring);
  IoQueue(const IoQueue&) = delete;
  IoQueue& operator=(const IoQueue&) = delete;
  ~IoQueue();  // waits until the kernel has let go of every buffer

  [[nodiscard]] bool uses_uring() const { return ring_ != nullptr; }
  // Requests that were submitted and not yet waited for.
  [[nodiscard]] std::size_t pending() const { return in_ring() + done_.size(); }
  void submit(const IoRequest& request);
  Done wait();

 private:
  [[nodiscard]] std::size_t in_ring() const { return requests_.size() - free_.size(); }
  void reap();
  void close_ring();

  std::unique_ptr<io_uring> ring_;
  std::vector<IoRequest> requests_;
  std::vector<std::size_t> free_;  // indexes of requests_
  std::deque<Done> done_;
};

}  // namespace ckpt::store
