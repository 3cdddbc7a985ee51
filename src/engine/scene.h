// The cluster as one run sees it, kept up to date report by report. Pure.
#pragma once

#include "cluster/term.h"
#include "engine/stock.h"

namespace ckpt::engine {

// A node's last word on a run.
struct Account {
  struct Entry {
    codec::Generation generation;
    bool on_disk = false;
    Hash print;                  // of all that the report said of it
    std::unique_ptr<Held> held;  // in an update, null if the last account has it

    [[nodiscard]] auto key() const { return std::pair(generation, on_disk); }
  };
  struct Heard {
    codec::Generation reached;
    Step step = 0;
  };

  std::shared_ptr<proto::RunT> run;
  std::vector<Entry> holdings;  // in the order of their keys, which differ
  std::uint32_t tenants = 0;
  std::uint32_t slots = 0;
  std::uint64_t work = 0;
  std::vector<codec::Generation> reading;
  std::vector<proto::OutcomeT> outcomes;
  std::array<codec::Generation, cluster::kLevels.size()> wanted;
  std::array<Heard, cluster::kLevels.size()> heard;

  [[nodiscard]] const Entry* find(const Entry& like) const;
};

// The saves that some node knows to be committed.
using Survey = std::map<codec::Generation, Stock>;

class Scene {
 public:
  Scene(const Roster& nodes, int its_parity, int its_group_size)
      : roster(nodes), parity(its_parity), group_size(its_group_size) {}

  void update(const Site& site, Account account);
  // The node is lost, and all that it held.
  void lose(const Site& site);
  // The node has no more to do with the run.
  void forget(const Site& site);
  void end_tick() { changed_.clear(); }

  // Null if the node is lost, or knows nothing of the run.
  [[nodiscard]] const Account* account(NodeId node) const {
    return node < accounts_.size() ? accounts_[node].get() : nullptr;
  }
  // Nodes whose accounts have changed since the last tick. It may name one twice.
  [[nodiscard]] const std::vector<NodeId>& changed() const { return changed_; }
  // Rises when a node gains or loses its account.
  [[nodiscard]] std::uint64_t attendance() const { return attendance_; }
  [[nodiscard]] bool is_attended() const { return attending_ > 0; }
  // Those that had the run, and are lost, by name.
  [[nodiscard]] const std::vector<std::string>& absent() const { return absent_; }

  [[nodiscard]] const Survey& survey() const { return survey_; }
  [[nodiscard]] std::uint32_t tenants() const { return tenants_; }
  [[nodiscard]] std::uint64_t work() const { return work_; }
  // The fewest that a trainer has, if any has one.
  [[nodiscard]] std::optional<std::uint32_t> slots() const;
  [[nodiscard]] std::set<codec::Generation> reading() const;
  // Why the run has no disk level, or "".
  [[nodiscard]] std::string disk_lacking() const;
  // Whether the node's last report was made under this leader. No earlier one can then commit
  // anything that the report does not show.
  [[nodiscard]] bool is_led(const Site& site) const { return cluster::term_of(site.node) == term; }

  const Roster& roster;
  const int parity;
  const int group_size;
  cluster::Term term;  // the leader's own
  // The newest save that this coordinator has ordered to the disks. A node removes older ones that
  // have not committed when it begins that, and its report of it may be late.
  codec::Generation last_persisted;
  std::string peers_lacking;
  Millis quiet{0};  // for how long a text on progress may be out of date

 private:
  void count(const Account& account, int change);
  void add(Held& held);
  void remove(Held& held);

  std::vector<std::unique_ptr<Account>> accounts_;  // by node
  std::vector<NodeId> changed_;
  std::vector<std::string> absent_;
  std::vector<std::string> diskless_;  // they have trainers; by name
  std::size_t attending_ = 0;
  std::uint64_t attendance_ = 0;
  std::uint64_t edition_ = 0;
  Survey survey_;
  Survey uncommitted_;
  std::uint32_t tenants_ = 0;
  std::uint64_t work_ = 0;
  std::map<std::uint32_t, int> slots_;  // these two count accounts
  std::map<codec::Generation, int> reading_;
};

}  // namespace ckpt::engine
