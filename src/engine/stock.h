// What the nodes hold of one save, kept up to date holding by holding. Pure.
#pragma once

#include <optional>
#include <unordered_map>

#include "cluster/atlas.h"
#include "engine/by_rank.h"
#include "engine/roster.h"

namespace ckpt::engine {

// A node has at most one for each save and medium.
struct Held {
  const Site* site = nullptr;
  proto::HoldingT facts;  // its parts are in the order of their ranks
  std::uint64_t group_id = 0;
  std::size_t place = 0;  // in its Stock

  [[nodiscard]] bool is_in(cluster::Media media) const {
    return cluster::Copy{.holding = &facts}.is_in(media);
  }
  [[nodiscard]] const cluster::Part* find(std::uint32_t rank) const;
};
// By the node's name, and then memory first.
bool precedes(const Held* one, const Held* other);

struct Squad {
  std::shared_ptr<proto::GroupT> group;
  std::uint64_t id = 0;
};

// It gives the answers that a cluster::Atlas of the same holdings would. It counts, and builds the
// atlas of a parity group only where that group lacks something.
class Stock {
 public:
  using Media = cluster::Media;

  // A holding must stay where it is until it is removed. Editions must rise.
  void add(Held& held, std::uint64_t edition);
  void remove(Held& held, std::uint64_t edition);

  [[nodiscard]] std::uint64_t edition() const { return edition_; }
  [[nodiscard]] bool is_empty() const { return all_.empty(); }
  [[nodiscard]] bool is_committed() const { return has_layout(Media::kBoth); }
  [[nodiscard]] std::span<const Held* const> holdings() const { return all_; }
  // It must be committed.
  [[nodiscard]] const cluster::Save& save() const { return save_; }

  [[nodiscard]] bool is_whole(Media media) const;
  [[nodiscard]] bool is_restorable(Media media) const;
  [[nodiscard]] bool is_damaged(Media media) const;
  // How many more nodes can be lost, whichever they are. It must be restorable.
  [[nodiscard]] int survives(Media media) const;
  [[nodiscard]] bool has_parity() const { return !crews_.empty(); }
  // Whether every part is in some parity group.
  [[nodiscard]] bool is_grouped() const { return seats_.covers(save_.world_size); }
  // The group that protects each part best, once each. Empty unless it is grouped.
  [[nodiscard]] std::vector<Squad> squads(Media media) const;

  // Visits the holdings that have a part or a parity.
  template <typename Visit>
  void each_copy(const cluster::Object& object, const Visit& visit) const {
    if (object.kind == cluster::Object::Kind::kPart) {
      for (const auto& medium : copies_) medium.each(object.index, visit);
    } else if (const auto found = crews_.find(object.group); found != crews_.end()) {
      for (const Crew::Hand& hand : found->second.hands) {
        if (hand.member == object.index) visit(*hand.held);
      }
    }
  }
  // A damaged copy counts unless `intact`.
  [[nodiscard]] bool has(const cluster::Object& object, Media media, bool intact = false) const;
  // Null if no holding or group tells of it.
  [[nodiscard]] const cluster::Part* part(std::uint32_t rank) const;
  // The id of the one group that all these parts are in, if there is just one.
  [[nodiscard]] std::optional<std::uint64_t> sole_squad(std::span<const cluster::Part> parts) const;
  // The holdings that give these parts, by copy or by decoding, in the order of `precedes`.
  [[nodiscard]] std::vector<const Held*> sources_for(std::span<const cluster::Part> parts) const;
  // Those that have a part or a parity of the group, likewise.
  [[nodiscard]] std::vector<const Held*> holdings_of(const Squad& squad) const;
  // A few that have the layout, likewise.
  [[nodiscard]] std::vector<const Held*> layouts(std::size_t most) const;

 private:
  // A group, and the holdings that have its parity.
  struct Crew : Squad {
    struct Hand {
      const Held* held = nullptr;
      std::uint32_t member = 0;
      bool on_disk = false;
      bool sound = false;  // it is undamaged, and has the member's parts too
    };
    std::vector<Hand> hands;
    int parity = 0;
    std::array<bool, 2> intact{};  // by medium: every member has a sound holding

    [[nodiscard]] bool is_intact(Media media) const;
    void review();
  };
  struct Answers {
    std::optional<bool> restorable;
    std::optional<int> survives;
  };
  class Inquiry;

  void count(const Held& held, int change, std::uint64_t edition);
  void enlist(const Held& held);
  void discharge(const Held& held);
  void gather(const Crew& crew, std::vector<const Held*>& found) const;
  void gather(std::uint32_t rank, std::vector<const Held*>& found) const;
  [[nodiscard]] bool has_layout(Media media) const;

  cluster::Save save_;
  std::string teller_;  // the node that `save_` is from
  std::uint64_t edition_ = 0;
  std::vector<Held*> all_;
  std::array<ByRank<const Held>, 2> copies_;  // these three by medium
  std::array<int, 2> committed_{};
  std::array<int, 2> damaged_{};
  std::unordered_map<std::uint64_t, Crew> crews_;
  ByRank<const Crew> seats_;

  mutable std::array<Answers, 3> answers_;          // by media, until they may have changed
  mutable std::array<std::uint32_t, 3> suspect_{};  // by media: the last rank that was found lost
};

}  // namespace ckpt::engine
