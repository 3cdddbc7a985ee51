#include "base/workers.h"

#include <deque>

namespace ckpt {

Batch::Batch(std::size_t count, std::function<void(std::size_t)> task) : count_(count) {
  if (count > 0) task_ = std::move(task);
}

void Batch::help() {
  std::size_t mine = 0;
  for (std::size_t index = next_++; index < count_; index = next_++, ++mine) task_(index);
  if (mine == 0) return;
  const std::lock_guard lock(mutex_);
  done_ += mine;
  if (done_ == count_) {
    task_ = nullptr;
    all_done_.notify_all();
  }
}

bool Batch::finish(Time deadline) {
  help();
  std::unique_lock lock(mutex_);
  return all_done_.wait_until(lock, deadline, [this] { return done_ == count_; });
}

struct Workers::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<std::shared_ptr<Batch>, Time>> batches;
  bool stopping = false;

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return stopping || !batches.empty(); });
      if (batches.empty()) return;
      const auto [batch, not_before] = batches.front();
      lock.unlock();
      std::this_thread::sleep_until(not_before);
      batch->help();
      lock.lock();
      if (!batches.empty() && batches.front().first == batch) batches.pop_front();
    }
  }
};

Workers::Workers(int threads) : queue_(std::make_shared<Queue>()) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back("ckpt-copy", [queue = queue_] { queue->serve(); });
  }
}

Workers::~Workers() {
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->stopping = true;
  }
  queue_->changed.notify_all();
  const Time deadline = Clock::now() + std::chrono::seconds(2);
  for (Thread& thread : threads_) thread.join_until(deadline);
}

std::shared_ptr<Batch> Workers::start(std::size_t count, std::function<void(std::size_t)> task,
                                      Time not_before) {
  auto batch = std::make_shared<Batch>(count, std::move(task));
  if (count == 0) return batch;
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->batches.emplace_back(batch, not_before);
  }
  if (count == 1) {
    queue_->changed.notify_one();
  } else {
    queue_->changed.notify_all();
  }
  return batch;
}

}  // namespace ckpt
