#pragma once

#include <functional>
#include <memory>

#include "base/thread.h"
#include "engine/attempt.h"

namespace ckpt::engine {

// Does the decider's disk work on a thread of its own, in order, and applies retention after
// each commit. The decider has one publish under way at most, which bounds the queue.
class Committer {
 public:
  // `published` is called on that thread, perhaps after this object is gone.
  Committer(const std::shared_ptr<store::Store>& store, const Claim& claim,
            codec::Retention retention, std::function<void(Status)> published);

  void publish(Publish request);
  void discard(codec::Generation generation);
  // Finishes the queue and collects once more. Leaves the thread behind at the deadline.
  void stop(Time deadline);

 private:
  class Work;
  std::shared_ptr<Work> work_;
  Thread thread_;
};

}  // namespace ckpt::engine
