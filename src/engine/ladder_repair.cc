// The ladder's mending of saves that have lost a share.
#include <algorithm>
#include <ranges>

#include "engine/ladder.h"
#include "engine/placement.h"

namespace ckpt::engine {
namespace {

using cluster::Media;

constexpr Millis kMostRepairRest{600000};
// An agent that restarts is back within this, and then needs no stand-in.
constexpr Millis kSparesAfter{2000};

}  // namespace

// After a reboot that cost a node, nobody can tell whether a later save had reached the disks. It
// is mended as if it had, and counts as committed only once it is whole.
codec::Generation Ladder::to_mend(Level level) const {
  if (level != Level::kDisk) return rung(level).reached;
  for (const auto& [generation, stock] : scene_.survey() | std::views::reverse) {
    if (generation > rung(level).reached && !stock.is_whole(Media::kMemory) &&
        stock.is_restorable(Media::kDisk) && !is_complete_on_disk(stock))
      return generation;
  }
  return rung(level).reached;
}

void Ladder::repair(Level level) {
  Stage& state = stage(level);
  const Generation generation = to_mend(level);
  const Stock* stock = find(generation);
  const Media media = media_of(level);
  if (state.repair) {
    const std::optional<Status> result = state.repair->follow(scene_);
    if (result && !*result) {
      state.repair_trouble = "repair failed: " + result->error().message;
      // Damage beyond the parity stays, and each try at a disk writes the file anew.
      const Clock::duration so_far = result->code() == Code::kDamaged
                                         ? now_ - state.degraded_since.value_or(now_)
                                         : Clock::duration();
      state.repair_rest_until =
          now_ + std::clamp<Clock::duration>(so_far, kRestAfterFailure, kMostRepairRest);
    }
    if (result || state.repair->save.generation != generation) state.repair.reset();
  }
  // A new commit mends everything, and needs the memory that a repair would take.
  if (state.campaign) state.repair.reset();
  const bool degraded = stock != nullptr && !state.campaign && stock->is_restorable(Media::kBoth) &&
                        (level == Level::kDisk || protected_save()) &&
                        (!stock->is_whole(media) || stock->is_damaged(media) ||
                         stock->survives(media) < scene_.parity);
  if (!degraded) {
    state.degraded_since.reset();
    state.beyond_repair.reset();
    state.repair_trouble.clear();
    state.repair_rest_until = std::min(state.repair_rest_until, now_ + kRestAfterFailure);
    return;
  }
  state.degraded_since = state.degraded_since.value_or(now_);
  const Grounds grounds{stock->edition(), scene_.roster.edition, scene_.peers_lacking.empty(),
                        scene_.absent().empty(), now_ >= *state.degraded_since + kSparesAfter};
  if (!state.repair && now_ >= state.repair_rest_until && grounds != state.beyond_repair) {
    Result<Campaign> planned = plan_repair(scene_, *stock, media, grounds.spares);
    if (!planned) state.repair_trouble = planned.error().message;
    if (planned && !planned->posts.empty()) state.repair = begun(*std::move(planned));
    if (!state.repair) state.beyond_repair = grounds;
  }
  if (rung(level).waiting.empty() && rung(level).lacking.empty())
    rung(level).waiting =
        state.repair ? state.repair->waiting_text(scene_, now_) : state.repair_trouble;
}

}  // namespace ckpt::engine
