// All that the agent has of one run. For the main thread.
#pragma once

#include <list>

#include "duties.h"
#include "figures.h"

namespace ckpt::agent {

class Run;

// A connection of a trainer's rank.
struct Tenant {
  // A failure closes it.
  void send(const cluster::Message& message, int attached = -1);
  void dismiss(const Error& reason);

  std::unique_ptr<Guest> channel;
  Time arrived;
  bool gone = false;

  Run* run = nullptr;  // from its Hello on
  std::shared_ptr<proto::RunT> described;
  std::uint32_t rank = 0;
  std::uint64_t need = 0;  // in each slot
  Time make_slots_after;
  std::optional<Error> shortage;  // why its last slot could not be made
  std::shared_ptr<Blob> layout;
  std::uint64_t layout_bytes = 0;
  Hash layout_hash;
  proto::RungT committed;   // its last save at the memory level
  double last_stall_s = 0;  // for each save, by its last word
  std::string last_promise;
  std::string last_progress;
};

// A task, from its order until it is withdrawn and its thread has ended.
struct Errand {
  struct Harvest {
    Status status;
    std::optional<Holding> holding;
    StoredParts stored;
  };

  std::shared_ptr<Job> job;
  cluster::Term ordered_by;
  Rooms rooms;
  std::uint64_t disk_bytes = 0;
  std::future<Harvest> harvest;  // valid while its thread runs
  std::optional<proto::OutcomeT> outcome;
  bool withdrawn = false;
  std::uint64_t heartbeat = 0;
  Time moved;
};

class Run {
 public:
  Run(Commons& commons, Disk* disk, std::shared_ptr<proto::RunT> described);

  // ---- Holdings ----

  // Adds to what the node has of the save.
  void add_in_memory(Holding more);
  void add_on_disk(Holding holding);
  void drop(Holding& holding, const cluster::Object& object);
  // These give the next holding.
  Holdings::iterator drop_from_memory(Holdings::iterator holding);
  Holdings::iterator drop_from_disk(Holdings::iterator holding);
  // Forgets what trainers have overwritten and what later commits have made useless, and pins what
  // must stay. Gives the time at which a pin runs out.
  Time tend(bool coordinated, Time now);
  // Null if there is none with parts in memory.
  [[nodiscard]] const Holding* newest_committed() const;
  // What a new save can share with.
  [[nodiscard]] Base base() const;
  // The newest save that is meant to leave this node's memory.
  [[nodiscard]] std::optional<cluster::Save> to_drain() const;
  // Whether its trainers have left a save of which only other nodes may know that it is committed.
  [[nodiscard]] bool is_in_doubt() const;

  // ---- The coordinator ----

  [[nodiscard]] const proto::RungT& rung(Level level) const {
    return cluster::rung(*orders.standing, level);
  }
  void want(Level level, cluster::Generation generation);
  [[nodiscard]] std::shared_ptr<proto::RunReportT> report(Time now);
  // The save stays as it is while the token lives.
  std::shared_ptr<void> start_reading(cluster::Generation generation);

  [[nodiscard]] std::size_t slots_of(const Tenant* tenant) const;

  std::shared_ptr<proto::RunT> info;
  proto::OrdersT orders;  // the last, without their tasks
  Holdings in_memory;
  Holdings on_disk;
  std::vector<std::shared_ptr<Slot>> slots;
  std::vector<Tenant*> tenants;
  std::list<Errand> errands;
  std::shared_ptr<Registrar> registrar = std::make_shared<Registrar>();
  Time active_at;  // when it last had a trainer, here or elsewhere
  std::uint64_t work = 0;
  cluster::Save last_commit;  // that a trainer has told of
  Figures figures;

 private:
  void forget_the_useless();
  [[nodiscard]] std::set<cluster::Generation> held_for_others(bool coordinated) const;
  [[nodiscard]] bool is_starved(const std::set<cluster::Generation>& pinned) const;
  void shelve(const Holding& holding);

  Commons& commons_;
  Disk* disk_;
  std::array<cluster::Generation, cluster::kLevels.size()> wanted_{};
  std::vector<std::pair<cluster::Generation, std::weak_ptr<void>>> readers_;
  std::uint64_t reported_work_ = 0;
  Time work_reported_at_;
};

using Runs = std::map<std::string, Run>;

}  // namespace ckpt::agent
