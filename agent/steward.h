// Shares out the agent's memory and disk among runs, trainers and parity, and reclaims orphans.
#pragma once

#include "run.h"

namespace ckpt::agent {

// For the main thread.
class Steward {
 public:
  Steward(Commons& commons, Runs& runs);

  // Gives each trainer two slots, and more as the budget allows. Frees what has long been unused.
  void tend(bool has_peers, Time now);
  // A slot that a trainer hands back.
  Status adopt(Tenant& tenant, Descriptor file);
  // Its slots stay with the run.
  void release(Tenant& tenant);

  // A repair takes only what nobody needs. kBusy means that it may be had later.
  Result<std::shared_ptr<Room>> take_room(Run& run, const Job& job, const cluster::Object& object);
  Status make_disk_room(Run& run, const Job& job, std::uint64_t bytes, cluster::Term leader);
  [[nodiscard]] std::uint64_t disk_used() const;
  [[nodiscard]] bool has_disk_room(std::uint64_t bytes) const;

 private:
  // What may be given up to make room. Each includes those before it.
  enum class Urgency : std::uint8_t { kSpareSlots, kExtraSlots, kStoredSaves };
  struct RootCheck {
    std::future<bool> running;
    Time next;
    bool gone = false;
  };

  Status supply(Tenant& tenant, Time now);
  void supply_extra(Tenant& tenant, std::uint64_t reserved, Time now);
  void promise(Tenant& tenant, const Status& status);
  bool inherit(Tenant& tenant);
  void disown(Slot& slot);
  [[nodiscard]] std::uint64_t parity_to_come() const;
  [[nodiscard]] std::string usage_text() const;

  Result<std::shared_ptr<Slot>> make(Run& run, std::uint64_t capacity, Urgency urgency,
                                     std::uint64_t spare = 0);
  void make_room(std::uint64_t bytes, Urgency urgency);
  bool destroy(Run& run, const std::shared_ptr<Slot>& slot, bool force = false);
  [[nodiscard]] bool is_superfluous(const Run& run) const;
  [[nodiscard]] bool is_expendable(const Run& run) const;
  // kBusy if another run will be expendable once its errands have ended.
  [[nodiscard]] Code code_for_no_room(const Run& needy, Code otherwise) const;
  void reclaim(Run& run, Time now);

  Commons& commons_;
  Runs& runs_;
  Pool pool_;
  std::map<std::string, RootCheck> root_checks_;
};

}  // namespace ckpt::agent
