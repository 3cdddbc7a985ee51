// The agent's main thread. It reaches its machine only through a Host.
#pragma once

#include "foreman.h"
#include "reception.h"

namespace ckpt::agent {

// The threads that it starts use it, so it has to outlive them.
class Agent {
 public:
  // `disk` is null without --disk.
  Agent(Host& host, Settings settings, std::unique_ptr<net::Lines> lines,
        std::shared_ptr<store::Store> disk);

  // Takes in what an earlier agent left on the disk.
  Status load();
  // Serves until it is told to stop, and then drains.
  Status run();
  // `look` is called on the main thread after each of its turns.
  void on_turn(std::function<void()> look) { on_turn_ = std::move(look); }

  [[nodiscard]] Commons& commons() { return commons_; }
  [[nodiscard]] const Runs& runs() const { return runs_; }
  [[nodiscard]] const Uplink& uplink() const { return uplink_; }
  [[nodiscard]] const Steward& steward() const { return steward_; }
  [[nodiscard]] bool is_draining() const { return draining_; }

 private:
  Run& find_run(const std::shared_ptr<proto::RunT>& described);
  void obey(proto::OrdersT orders);
  void turn();
  proto::ReportT report(Time now);
  Status drain();

  Host& host_;
  Commons commons_;
  std::unique_ptr<Disk> disk_;
  Uplink uplink_;
  Runs runs_;
  Steward steward_{commons_, runs_};
  Foreman foreman_{commons_, steward_, uplink_, disk_.get()};
  Reception reception_;
  std::uint64_t incarnation_ = host_.random();
  bool draining_ = false;
  Time next_turn_;
  std::function<void()> on_turn_;
};

}  // namespace ckpt::agent
