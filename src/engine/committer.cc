#include "engine/committer.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/log.h"
#include "engine/collector.h"

namespace ckpt::engine {
namespace {

// Beyond this many, leftovers wait for a sweep.
constexpr std::size_t kMaxDiscards = 16;

}  // namespace

class Committer::Work {
 public:
  struct Stop {};
  using Job = std::variant<Publish, Discard, Stop>;

  Work(const std::shared_ptr<store::Store>& store, const Claim& claim, codec::Retention retention,
       std::function<void(Status)> published)
      : store_(store),
        attempt_(claim.attempt),
        retention_(retention),
        publisher_(store, claim, retention),
        collector_(store),
        published_(std::move(published)) {}

  void add(Job job) {
    const std::lock_guard lock(mutex_);
    if (std::holds_alternative<Discard>(job) && jobs_.size() >= kMaxDiscards) return;
    jobs_.push_back(std::move(job));
    added_.notify_one();
  }

  void run() {
    sweep();  // what a killed attempt left half written may be filling the disk
    while (true) {
      std::unique_lock lock(mutex_);
      added_.wait(lock, [this] { return !jobs_.empty(); });
      const Job job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      if (const auto* request = std::get_if<Publish>(&job)) {
        commit(*request);
      } else if (const auto* leftover = std::get_if<Discard>(&job)) {
        warn(publisher_.discard(leftover->generation));
      } else {
        if (committed_ && expire()) sweep();
        return;
      }
    }
  }

 private:
  void commit(const Publish& request) {
    const Status status = publisher_.publish(request);
    if (!status) {
      published_(status);
      return warn(publisher_.discard(request.id.generation));
    }
    committed_ = true;
    // Whoever sees the commit sees retention applied. Freeing the space takes longer.
    const bool expired = expire();
    published_(status);
    if (expired) sweep();
  }

  bool expire() {
    if (!check_current(*store_, attempt_)) return false;
    const Result<Expiry> expiry = collector_.expire(retention_);
    warn(expiry);
    return !expiry || !expiry->removed.empty();
  }

  void sweep() {
    if (check_current(*store_, attempt_)) warn(collector_.sweep());
  }

  template <typename T>
  void warn(const Result<T>& result) {
    if (result || result.error().message == last_warning_) return;
    last_warning_ = result.error().message;
    log_warning("old steps are not being removed: " + last_warning_);
  }

  std::shared_ptr<store::Store> store_;
  std::uint64_t attempt_;
  codec::Retention retention_;
  Publisher publisher_;
  Collector collector_;
  std::function<void(Status)> published_;
  bool committed_ = false;
  std::string last_warning_;

  std::mutex mutex_;
  std::condition_variable added_;
  std::deque<Job> jobs_;
};

Committer::Committer(const std::shared_ptr<store::Store>& store, const Claim& claim,
                     codec::Retention retention, std::function<void(Status)> published)
    : work_(std::make_shared<Work>(store, claim, retention, std::move(published))),
      thread_("ckpt-commit", [work = work_] { work->run(); }) {}

void Committer::publish(Publish request) { work_->add(std::move(request)); }

void Committer::discard(codec::Generation generation) { work_->add(Discard{generation}); }

void Committer::stop(Time deadline) {
  work_->add(Work::Stop());
  thread_.join_until(deadline);
}

}  // namespace ckpt::engine
