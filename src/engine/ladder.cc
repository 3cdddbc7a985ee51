#include "engine/ladder.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "net/messages.h"

namespace ckpt::engine {
namespace {

using cluster::Atlas;
using cluster::Media;
using cluster::number_of;
using proto::Duty;

constexpr Millis kRestAfterLoss{100};
constexpr Millis kRestAfterFailure{1000};
constexpr Millis kRetryFailedAfter{10000};
constexpr Millis kMostRepairRest{600000};
// For how long lost nodes and broken connections are ridden out before the trainers are told.
constexpr Millis kMostTrouble{30000};
constexpr Millis kHopelessAfter{10000};
// An agent that restarts is back within this, and then needs no stand-in.
constexpr Millis kSparesAfter{2000};

Media media_of(Level level) { return level == Level::kDisk ? Media::kDisk : Media::kMemory; }

std::string disk_lacking(const Scene& scene) {
  std::vector<std::string> nodes;
  for (const auto& [name, site] : scene.sites) {
    if (site.report != nullptr && site.report->tenants > 0 && !site.node->has_disk)
      nodes.push_back(name);
  }
  const auto has_disk = [](const auto& entry) { return entry.second.node->has_disk; };
  if (std::ranges::none_of(scene.sites, has_disk)) return "no agent has --disk";
  return nodes.empty() ? "" : "there is no --disk on " + names_text(nodes);
}

bool has_timed_out(const Scene& scene, const Campaign::Post& post) {
  const proto::RunReportT* report = scene.sites.at(post.node).report;
  return report != nullptr && std::ranges::any_of(report->outcomes, [&](const auto& outcome) {
           return outcome->task == post.task->id &&
                  net::status_of(*outcome).code() == Code::kTimeout;
         });
}

}  // namespace

const Atlas* Ladder::find(Generation generation) const {
  const auto found = survey_.find(generation);
  return found == survey_.end() ? nullptr : &found->second;
}

void Ladder::reach(Level level, Generation generation, Step step) {
  if (generation <= rung(level).reached) return;
  rung(level).reached = generation;
  rung(level).step = step;
}

void Ladder::fail(Level level, const cluster::Save& save, const Error& error) {
  proto::RungT& state = rung(level);
  if (save.generation < state.failed) return;
  state = net::with_status(std::move(state), error);
  state.failed = save.generation;
  state.failed_step = save.step;
}

Campaign Ladder::numbered(Campaign campaign) {
  for (Campaign::Post& post : campaign.posts) post.task->id = ++last_task_;
  return campaign;
}

// ---- What the agents say ----

void Ladder::observe(const Scene& scene) {
  reading_.clear();
  tenants_ = 0;
  slots_ = std::numeric_limits<std::size_t>::max();
  standing_->work = 0;
  for (const auto& [name, site] : scene.sites) {
    if (site.report == nullptr) continue;
    const proto::RunReportT& report = *site.report;
    if (!run_ || report.run->attempt > run_->attempt) {
      run_ = report.run;
      stage(Level::kStore).retry_failed_at = Time();  // it takes over what the last one left
    }
    for (const Level level : cluster::kLevels) {
      const proto::RungT& heard = cluster::rung(*report.heard, level);
      reach(level, heard.reached, heard.step);
      stage(level).wanted = std::max(stage(level).wanted, report.wanted[number_of(level)]);
    }
    reading_.insert(report.reading.begin(), report.reading.end());
    tenants_ += report.tenants;
    if (report.slots > 0) slots_ = std::min<std::size_t>(slots_, std::max(report.slots, 2U));
    standing_->work += report.work;
  }
  survey_ = cluster::survey(scene.inventories());
  for (const auto& [generation, atlas] : survey_) {
    reach(Level::kMemory, generation, atlas.save().step);
    // After a reboot, only the disks themselves tell what had reached them.
    if (generation <= rung(Level::kDisk).reached || stage(Level::kDisk).campaign) continue;
    const bool complete =
        atlas.is_whole(Media::kDisk) &&
        (atlas.survives(Media::kDisk) >= scene.parity || atlas.teams(Media::kDisk).empty());
    if (complete || (rung(Level::kDisk).reached == Generation() &&
                     atlas.is_restorable(Media::kDisk) && !atlas.is_restorable(Media::kMemory))) {
      reach(Level::kDisk, generation, atlas.save().step);
    }
  }
  rung(Level::kPeers).lacking = scene.peers_lacking;
  rung(Level::kDisk).lacking = disk_lacking(scene);
}

void Ladder::decide(const Scene& scene, Time now) {
  if (!run_) return;
  now_ = now;
  hungry_.reset();
  for (const Level level : cluster::kUpperLevels) follow(scene, level);
  for (const Level level : cluster::kUpperLevels) {
    rung(level).waiting.clear();
    start(scene, level);
    if (stage(level).campaign) rung(level).waiting = stage(level).campaign->waiting_text(scene);
    if (level != Level::kStore) repair(scene, level);
  }
  rung(Level::kMemory).waiting = scene.absent.empty() || tenants_ == 0 || survey_.empty() ||
                                         tenants_ >= survey_.rbegin()->second.save().world_size
                                     ? ""
                                     : "ranks are missing; lost nodes: " + names_text(scene.absent);
}

// ---- Campaigns under way ----

void Ladder::follow(const Scene& scene, Level level) {
  Stage& state = stage(level);
  std::optional<Status> result = state.campaign ? state.campaign->result(scene) : std::nullopt;
  if (!result) return;
  const Campaign done = *std::exchange(state.campaign, std::nullopt);
  if (done.duty == Duty::Discard) return;
  if (*result && level != Level::kStore) {
    // The tasks' word is not enough: the inventories must show it all at one moment.
    const Atlas* atlas = find(done.save.generation);
    if (atlas == nullptr || !atlas->is_whole(media_of(level)) ||
        atlas->survives(media_of(level)) < done.parity) {
      result = Error{Code::kPeerLost, "a part was lost meanwhile"};
    }
  }
  if (!*result) return give_up(scene, level, done, result->error());
  if (done.duty == Duty::Flush) {
    state.campaign = numbered(plan_sequel(scene, done, Duty::Publish));
    return;
  }
  reach(level, done.save.generation, done.save.step);
  if (level == Level::kStore && done.stored_as.sequence == 0)
    adopting_attempt_ = done.stored_as.attempt;
  state.troubled_since.reset();
  state.trouble.clear();
}

void Ladder::give_up(const Scene& scene, Level level, const Campaign& campaign,
                     const Error& error) {
  Stage& state = stage(level);
  state.trouble = fmt::format("step {} failed: {}", campaign.save.step, error.message);
  state.rest_until = now_ + kRestAfterLoss;
  // A new attempt fences the old one's flush, and then takes the save over.
  const bool overtaken =
      error.code == Code::kSuperseded && campaign.stored_as.attempt < run_->attempt;
  if (overtaken) return;
  if (error.code == Code::kPeerLost) {
    state.troubled_since = state.troubled_since.value_or(now_);
    if (now_ < *state.troubled_since + std::min(kMostTrouble, Millis(run_->timeout_ms))) return;
  }
  fail(level, campaign.save, error);
  state.troubled_since.reset();
  if (error.code != Code::kSuperseded) state.rest_until = now_ + kRestAfterFailure;
  state.retry_failed_at = error.code == Code::kSuperseded ? Time::max() : now_ + kRetryFailedAfter;
  if (level != Level::kStore) return;
  // A node whose write has timed out would never get to the Discard. After a Publish there is only
  // one node to ask, and so the Discard cannot overtake the manifest.
  Campaign cleaners = campaign;
  std::erase_if(cleaners.posts, [&](const auto& post) { return !scene.sites.contains(post.node); });
  std::ranges::stable_partition(cleaners.posts,
                                [&](const auto& post) { return !has_timed_out(scene, post); });
  if (!cleaners.posts.empty())
    state.campaign = numbered(plan_sequel(scene, cleaners, Duty::Discard));
}

// ---- The next save for a level ----

std::optional<codec::Generation> Ladder::protected_save() const {
  const Generation generation = rung(Level::kPeers).reached;
  if (generation == Generation()) return std::nullopt;
  const auto newer = std::ranges::subrange(survey_.upper_bound(generation), survey_.end());
  if (std::ranges::none_of(newer, [](const auto& e) { return e.second.is_whole(Media::kMemory); }))
    return generation;
  const Atlas* atlas = find(generation);
  const bool obsolete =
      !rung(Level::kPeers).lacking.empty() && rung(Level::kStore).reached >= generation;
  if (obsolete || atlas == nullptr || !atlas->is_restorable(Media::kMemory)) return std::nullopt;
  return generation;
}

// Whether trainers still have a slot to write to while this save is held for the level.
bool Ladder::leaves_a_slot(Level level, Generation generation, bool urgent) const {
  std::set<Generation> held;
  for (const Level other : cluster::kUpperLevels) {
    if (stage(other).campaign) held.insert(stage(other).campaign->save.generation);
  }
  // New parity frees the old, so with two slots, or somebody waiting, the last may go meanwhile.
  if (level != Level::kPeers || (slots_ > 2 && !urgent)) {
    if (const auto kept = protected_save()) held.insert(*kept);
  }
  const bool is_new = held.insert(generation).second;
  return held.size() < slots_ || (level != Level::kPeers && (urgent || !is_new));
}

bool Ladder::can_serve(Level level, const Atlas& atlas) const {
  const cluster::Save& save = atlas.save();
  if (save.generation <= rung(level).reached || save.ceiling < level) return false;
  if (level != Level::kStore) return atlas.is_whole(Media::kMemory);
  return (save.generation.attempt >= run_->attempt || adopting_attempt_ != run_->attempt) &&
         atlas.is_restorable(Media::kBoth);
}

// Null if there is nothing to do, and an error that says what holds it up.
Result<const Atlas*> Ladder::choose(Level level) {
  const Stage& state = stage(level);
  const Generation failed = rung(level).failed;
  std::vector<const Atlas*> open;  // newest first
  for (const auto& [generation, atlas] : survey_ | std::views::reverse) {
    if ((generation > failed || now_ >= state.retry_failed_at) && can_serve(level, atlas))
      open.push_back(&atlas);
  }
  const auto required = std::ranges::find_if(open.rbegin(), open.rend(), [&](const Atlas* atlas) {
    return atlas->save().required == level && atlas->save().generation > failed;
  });
  bool urgent = state.wanted > rung(level).reached;
  if (required != open.rend()) {
    open = {*required};
    urgent = true;
  }

  const Millis interval(run_->intervals_ms[number_of(level)]);
  const bool due = urgent || !state.started || now_ >= *state.started + interval;
  if (open.empty()) {
    if (due && leaves_a_slot(level, Generation(), urgent)) hungry_ = hungry_.value_or(level);
    return nullptr;
  }
  if (!due) return ckpt::fail(Code::kBusy, "its interval of {} to pass", duration_text(interval));

  // The protected save takes no further slot, and its parity is already made.
  const bool peers_keep_up =
      rung(Level::kPeers).lacking.empty() && run_->intervals_ms[number_of(Level::kPeers)] == 0;
  if (level != Level::kPeers && peers_keep_up) {
    const Atlas* kept = find(rung(Level::kPeers).reached);
    if (std::ranges::count(open, kept) > 0 && kept->save().generation >= state.wanted) return kept;
    const std::optional<Campaign>& encoding = stage(Level::kPeers).campaign;
    if (level == Level::kDisk && encoding &&
        std::ranges::count(open, find(encoding->save.generation)) > 0)
      return ckpt::fail(Code::kBusy, "the parity of step {}", encoding->save.step);
  }
  for (const Atlas* atlas : open) {
    if (leaves_a_slot(level, atlas->save().generation, urgent)) return atlas;
  }
  return ckpt::fail(Code::kBusy, "a slot that another level holds");
}

void Ladder::start(const Scene& scene, Level level) {
  Stage& state = stage(level);
  proto::RungT& status = rung(level);
  if (state.campaign) return;
  if (!status.lacking.empty()) {
    for (const auto& [generation, atlas] : survey_) {
      if (atlas.save().required == level && generation > std::max(status.reached, status.failed))
        fail(level, atlas.save(), {Code::kUnsupported, status.lacking});
    }
    return;
  }
  status.waiting = state.trouble;
  refuse_hopeless(scene, level);
  if (now_ < state.rest_until) return;
  const Result<const Atlas*> chosen = choose(level);
  if (!chosen) status.waiting = "waiting for " + chosen.error().message;
  if (!chosen || *chosen == nullptr) return;

  const Atlas& atlas = **chosen;
  const Generation generation = atlas.save().generation;
  // An older attempt can no longer commit, so its save goes in as the first of the newest.
  Result<Campaign> planned =
      level == Level::kStore ? plan_flush(scene, atlas, std::max(generation, {run_->attempt, 0}))
                             : plan_protection(scene, atlas, media_of(level));
  if (!planned) return give_up(scene, level, {.save = atlas.save()}, planned.error());
  state.campaign = numbered(*std::move(planned));
  state.started = now_;
}

// Ends the wait for a save that is gone, when no later one can take its place.
void Ladder::refuse_hopeless(const Scene& scene, Level level) {
  Stage& state = stage(level);
  const auto later = std::ranges::subrange(survey_.lower_bound(state.wanted), survey_.end());
  if (state.wanted <= std::max(rung(level).reached, rung(level).failed) ||
      std::ranges::any_of(later, [&](const auto& e) { return can_serve(level, e.second); })) {
    state.hopeless_since.reset();
    return;
  }
  const Error error =
      scene.absent.empty()
          ? Error{Code::kSkipped,
                  "the agents do not hold it whole any more; save it with `require`, and check "
                  "that they all have one coordinator"}
          : Error{Code::kPeerLost, "a part of it was lost with " + names_text(scene.absent)};
  rung(level).waiting = "a save is asked for, but " + error.message;
  state.hopeless_since = state.hopeless_since.value_or(now_);
  if (now_ >= *state.hopeless_since + kHopelessAfter) fail(level, {state.wanted, -1}, error);
}

// ---- Repair ----

void Ladder::repair(const Scene& scene, Level level) {
  Stage& state = stage(level);
  const Atlas* atlas = find(rung(level).reached);
  const Media media = media_of(level);
  if (state.repair) {
    const std::optional<Status> result = state.repair->result(scene);
    if (result && !*result) {
      state.repair_trouble = "repair failed: " + result->error().message;
      // Damage beyond the parity stays, and each try at a disk writes the file anew.
      const Clock::duration so_far = result->code() == Code::kDamaged
                                         ? now_ - state.degraded_since.value_or(now_)
                                         : Clock::duration();
      state.repair_rest_until =
          now_ + std::clamp<Clock::duration>(so_far, kRestAfterFailure, kMostRepairRest);
    }
    if (result || state.repair->save.generation != rung(level).reached) state.repair.reset();
  }
  // A new commit mends everything, and needs the memory that a repair would take.
  if (state.campaign) state.repair.reset();
  const bool degraded = atlas != nullptr && !state.campaign && atlas->is_restorable(Media::kBoth) &&
                        (level == Level::kDisk || protected_save()) &&
                        (!atlas->is_whole(media) || atlas->is_damaged(media) ||
                         atlas->survives(media) < scene.parity);
  if (!degraded) {
    state.degraded_since.reset();
    state.repair_trouble.clear();
    state.repair_rest_until = std::min(state.repair_rest_until, now_ + kRestAfterFailure);
    return;
  }
  state.degraded_since = state.degraded_since.value_or(now_);
  if (!state.repair && now_ >= state.repair_rest_until) {
    Result<Campaign> planned =
        plan_repair(scene, *atlas, media, now_ >= *state.degraded_since + kSparesAfter);
    if (!planned) state.repair_trouble = planned.error().message;
    if (planned && !planned->posts.empty()) state.repair = numbered(*std::move(planned));
  }
  if (rung(level).waiting.empty() && rung(level).lacking.empty())
    rung(level).waiting = state.repair ? state.repair->waiting_text(scene) : state.repair_trouble;
}

// ---- What the agents are told ----

std::map<std::string, proto::OrdersT> Ladder::orders(const Scene& scene) const {
  std::map<std::string, proto::OrdersT> all;
  if (!run_) return all;
  for (const auto& [name, site] : scene.sites) {
    if (site.report != nullptr) all[name];
  }
  std::set<Generation> hold = reading_;
  if (const auto kept = protected_save()) hold.insert(*kept);
  for (const Stage& state : stages_) {
    for (const std::optional<Campaign>* campaign : {&state.campaign, &state.repair}) {
      if (!*campaign) continue;
      if ((*campaign)->duty != Duty::Discard) hold.insert((*campaign)->save.generation);
      for (const Campaign::Post& post : (*campaign)->posts)
        all[post.node].tasks.push_back(post.task);
    }
  }
  for (auto& [name, orders] : all) {
    orders.run = run_;
    orders.standing = standing_;
    orders.active = tenants_ > 0;
    orders.hold = {hold.begin(), hold.end()};
    orders.hungry = number_of(hungry_.value_or(Level::kMemory));
  }
  return all;
}

}  // namespace ckpt::engine
