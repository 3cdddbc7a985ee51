// Giving the state, and getting it: from a checkpoint, or from the other groups.
#include "replica_world.h"

namespace ckpt::sim::replicated {

void Group::give() {
  for (Rank& rank : ranks) {
    const quorum::ViewT& view = *rank.sight().view;
    replica::Member& member = rank.member();
    const bool stocked = member.stance().stock == quorum::Stock::Ready;
    if (view.stock && !stocked) member.say().stock = quorum::Stock::Ready;
    const std::uint64_t wanted = view.catch_up ? 0 : view.snapshot;
    if (std::exchange(rank.giving, wanted) != wanted && wanted != 0) {
      const bool has_it = rank.sight().mark == view.snapshot_at;
      (has_it ? member.say().given : member.say().missed) = wanted;
      if (has_it) gift_id_ = wanted, gift_ = weights;
    }
    if (!view.stock && view.keep_after < 0 && stocked) member.say().stock = quorum::Stock::None;
  }
  const quorum::ViewT& view = *sight().view;
  std::erase_if(gradients_, [&](const auto& step) {
    return view.keep_after < 0 ? !view.stock : step.second.step <= view.keep_after;
  });
}

// Those that it can reach.
std::vector<const Group*> Group::donors() const {
  std::vector<const Group*> found;
  const quorum::ViewT& view = *sight().view;
  if (!view.catch_up || view.snapshot != snapshot_ || isolated) return found;
  for (const std::string& address : view.donors) {
    const Group* donor = site_.find(address);
    if (donor != nullptr && !donor->frozen && !donor->isolated && !donor->has_ended())
      found.push_back(donor);
  }
  return found;
}

void Group::fetch(Course& course) {
  if (course.broken || !stage_.chance(60)) return;
  const std::vector<const Group*> reached = donors();
  for (const Group* donor : reached) {
    const auto step =
        std::ranges::find(donor->gradients_, course.fetched, &std::pair<Mark, Mark>::first);
    if (step == donor->gradients_.end()) continue;
    course.kept.push_back(course.fetched = step->second);
    return say([&](auto& stance) { stance.fetched = course.fetched.step; });
  }
  course.broken = !reached.empty() && std::ranges::all_of(reached, [&](const Group* donor) {
    return donor->applied_.step > course.fetched.step;
  });
}

void Group::catch_up() {
  std::optional<Result<std::size_t>> kept;
  if (course_) kept = course_->kept.size();
  if (course_ && course_->kept.empty() && course_->broken) kept = Error{Code::kPeerLost};
  const auto accord =
      decide([&](const auto& sight) { return replica::while_behind(sight, snapshot_, kept); });
  if (!accord) return;
  if (accord->move == replica::Move::kStartOver) return start_over();
  if (accord->move == replica::Move::kLoad)
    return begin_load(accord->id, sight().view->snapshot_at);
  phase_ = Phase::kBetween;
  if (accord->move == replica::Move::kFound)
    decided_ = [this, order = accord->id] { found(order); };
  if (accord->move != replica::Move::kReplay) return;
  decided_ = [this, steps = accord->number] {
    std::deque<Mark>& marks = course_.value().kept;
    for (std::int64_t step = 0; step < steps; ++step, marks.pop_front()) {
      apply(marks.front());
      stand_at(marks.front());
      stage_.count(event::kReplay);
    }
  };
}

void Group::found(std::uint64_t order) {
  course_.reset();
  if (site_.settings.has_root) {
    appoint(0, -1);
    claim();
  }
  if (site_.checkpoint.at) {
    weights = site_.checkpoint;
  } else if (!ranks[0].member().stance().untouched) {
    return end(Error{Code::kPeerLost, "every group with the state is lost, and none has saved"});
  }
  weights.at.epoch = order;
  stage_.tell("{} starts a history at step {}", name, weights.at.step);
  site_.history.found(weights);
  applied_ = weights.at;
  for (Rank& rank : ranks) rank.member().found(applied_);
}

void Group::begin_load(std::uint64_t snapshot, const Mark& at) {
  phase_ = Phase::kLoading;
  decided_ = [this, snapshot, at] {
    snapshot_ = snapshot;
    snapshot_at_ = at;
    appoint(0, -1);
    stand_at({});
    say([&](auto& stance) {
      stance.following = snapshot, stance.fetched = at.step, stance.loaded = false;
    });
    course_ = {at};
  };
}

void Group::load() {
  const quorum::ViewT& view = *sight().view;
  if (!view.catch_up || view.snapshot != snapshot_) return start_over();
  const std::vector<const Group*> reached = donors();
  const auto donor = std::ranges::find(reached, snapshot_, &Group::gift_id_);
  if (donor == reached.end() && stage_.chance(3)) return start_over();
  if (donor == reached.end() || !stage_.chance(30)) return;
  weights = (*donor)->gift_;
  stage_.tell("{} has loaded step {} from {}", name, weights.at.step, (*donor)->name);
  stage_.check(invariant::kOneHistory, weights.at == snapshot_at_,
               "{} loads other weights than the leader's of step {}", name, snapshot_at_.step);
  stage_.count(event::kLoad);
  ++loads;
  stand_at(snapshot_at_);
  for (Rank& rank : ranks) rank.member().note_load();
  phase_ = Phase::kBetween;
}

void Group::start_over() {
  stage_.tell("{} starts its catch-up over", name);
  stage_.count(event::kStartOver);
  course_.reset();
  say([&](auto& stance) { stance.spurned = snapshot_; });
  phase_ = Phase::kBehind;
}

}  // namespace ckpt::sim::replicated
