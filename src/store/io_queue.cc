#include "store/io_queue.h"

#include <fcntl.h>
#include <liburing.h>
#include <unistd.h>

#include <cerrno>
#include <numeric>

namespace ckpt::store {
namespace {

void advance(IoRequest& request, std::size_t bytes) {
  request.buffer += bytes;
  request.offset += bytes;
  request.bytes -= bytes;
  request.needed -= std::min(request.needed, bytes);
}

bool give_up_direct(int file) {
  const int flags = fcntl(file, F_GETFL);
  return flags >= 0 && (flags & O_DIRECT) != 0 && fcntl(file, F_SETFL, flags & ~O_DIRECT) == 0;
}

}  // namespace

int transfer(IoRequest request) {
  while (request.needed > 0) {
    const auto offset = static_cast<off_t>(request.offset);
    const ssize_t moved = request.write
                              ? pwrite(request.file, request.buffer, request.bytes, offset)
                              : pread(request.file, request.buffer, request.bytes, offset);
    if (moved > 0) {
      advance(request, static_cast<std::size_t>(moved));
    } else if (moved == 0) {
      return request.write ? EIO : kEndOfFile;
    } else if (const int error = errno;
               error != EINTR && (error != EINVAL || !give_up_direct(request.file))) {
      return error;
    }
  }
  return 0;
}

IoQueue::IoQueue(std::size_t depth, bool try_uring) : requests_(depth), free_(depth) {
  std::iota(free_.begin(), free_.end(), 0);
  if (!try_uring) return;
  ring_ = std::make_unique<io_uring>();
  if (io_uring_queue_init(static_cast<unsigned>(depth), ring_.get(), 0) != 0) ring_.reset();
}

IoQueue::~IoQueue() { close_ring(); }

void IoQueue::close_ring() {
  if (!ring_) return;
  while (in_ring() > 0) reap();
  io_uring_queue_exit(ring_.get());
  ring_.reset();
}

void IoQueue::submit(const IoRequest& request) {
  if (ring_) {
    while (free_.empty()) reap();
    io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
    io_uring_prep_rw(request.write ? IORING_OP_WRITE : IORING_OP_READ, entry, request.file,
                     request.buffer, static_cast<unsigned>(request.bytes), request.offset);
    entry->user_data = free_.back();
    if (io_uring_submit(ring_.get()) == 1) {
      requests_[free_.back()] = request;
      free_.pop_back();
      return;
    }
    close_ring();
  }
  done_.push_back({request.tag, transfer(request)});
}

void IoQueue::reap() {
  io_uring_cqe* completion = nullptr;
  // Returning on an error would free buffers that the kernel still uses.
  while (io_uring_wait_cqe(ring_.get(), &completion) != 0) usleep(1000);
  const std::size_t index = completion->user_data;
  const int moved = completion->res;
  io_uring_cqe_seen(ring_.get(), completion);
  free_.push_back(index);
  // Whatever is left, after a short transfer or any refusal, is done the plain way, which
  // reports the true cause if there is one.
  IoRequest rest = requests_[index];
  if (moved > 0) advance(rest, static_cast<std::size_t>(moved));
  done_.push_back({rest.tag, transfer(rest)});
}

IoQueue::Done IoQueue::wait() {
  if (done_.empty()) reap();
  const Done done = done_.front();
  done_.pop_front();
  return done;
}

}  // namespace ckpt::store
