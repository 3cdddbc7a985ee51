#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/thread.h"

namespace ckpt {

// Calls task(0) to task(count - 1), started in that order, on whichever threads help.
class Batch {
 public:
  Batch(std::size_t count, std::function<void(std::size_t)> task);

  // Runs tasks until none is left to start.
  void help();
  // Helps, then waits for the other threads' tasks. False if the deadline passes first.
  bool finish(Time deadline);

 private:
  const std::size_t count_;
  std::function<void(std::size_t)> task_;  // dropped after the last call
  std::atomic<std::size_t> next_{0};
  std::mutex mutex_;
  std::condition_variable all_done_;
  std::size_t done_ = 0;
};

// Threads that help with batches in the order given. Callers bound the queue by finishing their
// batches.
class Workers {
 public:
  explicit Workers(int threads);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  // The threads hold back until `not_before`; a caller that helps does not.
  std::shared_ptr<Batch> start(std::size_t count, std::function<void(std::size_t)> task,
                               Time not_before = {});

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
  std::vector<Thread> threads_;
};

}  // namespace ckpt
