#include "engine/ladder.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "base/text.h"
#include "engine/placement.h"
#include "net/messages.h"

namespace ckpt::engine {
namespace {

using cluster::Media;
using cluster::number_of;
using proto::Duty;

constexpr Millis kRestAfterLoss{100};
constexpr Millis kRetryFailedAfter{10000};
// For how long lost nodes and broken connections are ridden out before the trainers are told.
constexpr Millis kMostTrouble{30000};
constexpr Millis kHopelessAfter{10000};

}  // namespace

const Stock* Ladder::find(Generation generation) const {
  const auto found = scene_.survey().find(generation);
  return found == scene_.survey().end() ? nullptr : &found->second;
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

Campaign Ladder::begun(Campaign campaign) {
  campaign.begin(last_task_ + 1);
  last_task_ += std::max<std::size_t>(campaign.posts.size(), 1);
  return campaign;
}

// ---- What the agents say ----

void Ladder::hear(const Account* account) {
  if (account == nullptr) return;
  if (!run_ || account->run->attempt > run_->attempt) {
    run_ = account->run;
    stage(Level::kStore).retry_failed_at = Time();  // it takes over what the last one left
  }
  for (const Level level : cluster::kLevels) {
    const Account::Heard& heard = account->heard[number_of(level)];
    reach(level, heard.reached, heard.step);
    stage(level).wanted = std::max(stage(level).wanted, account->wanted[number_of(level)]);
  }
}

void Ladder::observe() {
  if (!run_) {
    for (const Site* site : scene_.roster.by_name) hear(scene_.account(site->id));
  }
  for (const NodeId node : scene_.changed()) hear(scene_.account(node));
  const std::optional<std::uint32_t> slots = scene_.slots();
  slots_ = slots ? std::max(*slots, 2U) : std::numeric_limits<std::size_t>::max();
  standing_->work = scene_.work();
  for (const auto& [generation, stock] : scene_.survey())
    reach(Level::kMemory, generation, stock.save().step);
  rung(Level::kPeers).lacking = scene_.peers_lacking;
  rung(Level::kDisk).lacking = scene_.disk_lacking();
}

void Ladder::decide(Time now) {
  if (!run_) return;
  now_ = now;
  began_ = began_.value_or(now);
  doubted_ = in_doubt();
  hungry_.reset();
  for (const Level level : cluster::kUpperLevels) follow(level);
  if (!stage(Level::kDisk).campaign) adopt_from_disks();
  for (const Level level : cluster::kUpperLevels) {
    rung(level).waiting.clear();
    start(level);
    if (stage(level).campaign)
      rung(level).waiting = stage(level).campaign->waiting_text(scene_, now_);
    if (level != Level::kStore) repair(level);
  }
  rung(Level::kMemory).waiting =
      scene_.absent().empty() || scene_.tenants() == 0 || scene_.survey().empty() ||
              scene_.tenants() >= scene_.survey().rbegin()->second.save().world_size
          ? ""
          : "ranks are missing; lost nodes: " + names_text(scene_.absent());
}

// ---- Campaigns under way ----

void Ladder::follow(Level level) {
  Stage& state = stage(level);
  std::optional<Status> result = state.campaign ? state.campaign->follow(scene_) : std::nullopt;
  if (!result) return;
  const Campaign done = *std::exchange(state.campaign, std::nullopt);
  if (done.duty == Duty::Discard) return;
  if (*result && level != Level::kStore) {
    // The tasks' word is not enough: the inventories must show it all at one moment.
    const Stock* stock = find(done.save.generation);
    if (stock == nullptr || !stock->is_whole(media_of(level)) ||
        stock->survives(media_of(level)) < done.parity) {
      result = Error{Code::kPeerLost, "a part was lost meanwhile"};
    }
    // A later leader knows nothing of this campaign, and may have the node drop its share.
    const auto is_led = [&](const Campaign::Post& post) { return scene_.is_led(*post.site); };
    if (!std::ranges::all_of(done.posts, is_led))
      result = Error{Code::kPeerLost, "a node follows another leader"};
  }
  if (!*result) return give_up(level, done, result->error());
  if (done.duty == Duty::Flush) {
    state.campaign = begun(plan_publication(scene_, done));
    return;
  }
  reach(level, done.save.generation, done.save.step);
  if (level == Level::kStore && done.stored_as.sequence == 0)
    adopting_attempt_ = done.stored_as.attempt;
  state.troubled_since.reset();
  state.trouble.clear();
}

void Ladder::give_up(Level level, const Campaign& campaign, const Error& error) {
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
  if (auto discard = plan_discard(scene_, campaign)) state.campaign = begun(*std::move(discard));
}

// ---- The next save for a level ----

std::optional<codec::Generation> Ladder::protected_save() const {
  const Generation generation = rung(Level::kPeers).reached;
  if (generation == Generation()) return std::nullopt;
  const auto newer =
      std::ranges::subrange(scene_.survey().upper_bound(generation), scene_.survey().end());
  if (std::ranges::none_of(newer, [](const auto& e) { return e.second.is_whole(Media::kMemory); }))
    return generation;
  const Stock* stock = find(generation);
  const bool obsolete =
      !rung(Level::kPeers).lacking.empty() && rung(Level::kStore).reached >= generation;
  const bool lost = stock == nullptr || (!stock->is_restorable(Media::kMemory) && !is_new());
  if (obsolete || lost) return std::nullopt;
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
  const bool takes_another = held.insert(generation).second;
  return held.size() < slots_ || (level != Level::kPeers && (urgent || !takes_another));
}

bool Ladder::can_serve(Level level, const Stock& stock) const {
  const cluster::Save& save = stock.save();
  if (save.generation <= rung(level).reached || save.ceiling < level) return false;
  if (level != Level::kStore) return stock.is_whole(Media::kMemory);
  return (save.generation.attempt >= run_->attempt || adopting_attempt_ != run_->attempt) &&
         stock.is_restorable(Media::kBoth);
}

// Null if there is nothing to do, and an error that says what holds it up.
Result<const Stock*> Ladder::choose(Level level) {
  const Stage& state = stage(level);
  if (level == Level::kPeers && doubted_ != nullptr) {
    if (can_serve(level, *doubted_)) return doubted_;
    return ckpt::fail(Code::kBusy, "the other nodes of step {}", doubted_->save().step);
  }
  const Generation failed = rung(level).failed;
  std::vector<const Stock*> open;  // newest first
  for (const auto& [generation, stock] : scene_.survey() | std::views::reverse) {
    if ((generation > failed || now_ >= state.retry_failed_at) && can_serve(level, stock))
      open.push_back(&stock);
  }
  const auto required = std::ranges::find_if(open.rbegin(), open.rend(), [&](const Stock* stock) {
    return stock->save().required == level && stock->save().generation > failed;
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
    const Stock* kept = find(rung(Level::kPeers).reached);
    if (std::ranges::count(open, kept) > 0 && kept->save().generation >= state.wanted) return kept;
    const std::optional<Campaign>& encoding = stage(Level::kPeers).campaign;
    if (level == Level::kDisk && encoding &&
        std::ranges::count(open, find(encoding->save.generation)) > 0)
      return ckpt::fail(Code::kBusy, "the parity of step {}", encoding->save.step);
  }
  for (const Stock* stock : open) {
    if (leaves_a_slot(level, stock->save().generation, urgent)) return stock;
  }
  return ckpt::fail(Code::kBusy, "a slot that another level holds");
}

void Ladder::start(Level level) {
  Stage& state = stage(level);
  proto::RungT& status = rung(level);
  if (state.campaign) return;
  if (!status.lacking.empty()) {
    for (const auto& [generation, stock] : scene_.survey()) {
      if (stock.save().required == level && generation > std::max(status.reached, status.failed))
        fail(level, stock.save(), {Code::kUnsupported, status.lacking});
    }
    return;
  }
  status.waiting = state.trouble;
  refuse_hopeless(level);
  if (now_ < state.rest_until) return;
  const Result<const Stock*> chosen = choose(level);
  if (!chosen) status.waiting = "waiting for " + chosen.error().message;
  if (!chosen || *chosen == nullptr) return;
  if (const Site* site = unheard(level)) {
    status.waiting =
        fmt::format("waiting for {} to follow this leader", printable(site->node.name));
    return;
  }

  const Stock& stock = **chosen;
  const Generation generation = stock.save().generation;
  // An older attempt can no longer commit, so its save goes in as the first of the newest.
  Result<Campaign> planned =
      level == Level::kStore ? plan_flush(scene_, stock, std::max(generation, {run_->attempt, 0}))
                             : plan_protection(scene_, stock, media_of(level));
  if (!planned) return give_up(level, {Duty::Build, stock.save()}, planned.error());
  state.campaign = begun(*std::move(planned));
  state.started = now_;
}

// Ends the wait for a save that is gone, when no later one can take its place. A required save is
// waited for by the agents, which keep its slots from the trainers meanwhile.
void Ladder::refuse_hopeless(Level level) {
  Stage& state = stage(level);
  const Generation settled = std::max(rung(level).reached, rung(level).failed);
  cluster::Save wish{state.wanted, -1};  // the oldest that is open
  for (const auto& [generation, stock] : scene_.survey()) {
    if (stock.save().required == level && generation.attempt == run_->attempt &&
        generation > settled && (wish.generation <= settled || generation < wish.generation))
      wish = stock.save();
  }
  const auto later =
      std::ranges::subrange(scene_.survey().lower_bound(wish.generation), scene_.survey().end());
  if (wish.generation <= settled ||
      std::ranges::any_of(later, [&](const auto& e) { return can_serve(level, e.second); })) {
    state.hopeless_since.reset();
    return;
  }
  const Error error =
      scene_.absent().empty()
          ? ckpt::fail(Code::kSkipped,
                       "the agents do not hold it whole any more; {}check that they all have one "
                       "coordinator",
                       wish.required == level ? "" : "save it with `require`, and ")
          : Error{Code::kPeerLost, "a part of it was lost with " + names_text(scene_.absent())};
  rung(level).waiting = "a save is asked for, but " + error.message;
  state.hopeless_since = state.hopeless_since.value_or(now_);
  if (now_ >= *state.hopeless_since + kHopelessAfter) fail(level, wish, error);
}

// ---- What the agents are told ----

std::vector<const Campaign*> Ladder::campaigns() const {
  std::vector<const Campaign*> all;
  for (const Stage& state : stages_) {
    if (state.campaign) all.push_back(&*state.campaign);
    if (state.repair) all.push_back(&*state.repair);
  }
  return all;
}

proto::OrdersT Ladder::common_orders() const {
  std::set<Generation> hold = scene_.reading();
  if (const auto kept = protected_save()) hold.insert(*kept);
  if (doubted_ != nullptr) hold.insert(doubted_->save().generation);
  for (const Campaign* campaign : campaigns()) {
    if (campaign->duty != Duty::Discard) hold.insert(campaign->save.generation);
  }
  proto::OrdersT orders;
  orders.run = run_;
  orders.standing = standing_;
  orders.active = scene_.tenants() > 0;
  orders.hold = {hold.begin(), hold.end()};
  orders.hungry = number_of(hungry_.value_or(Level::kMemory));
  return orders;
}

}  // namespace ckpt::engine
