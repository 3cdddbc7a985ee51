#include "replica/member.h"

#include <algorithm>

namespace ckpt::replica {

bool Member::follow(std::uint64_t realm, std::uint64_t term) {
  std::uint64_t& highest = terms_[realm];
  if (term < highest) return false;
  highest = term;
  if (realm == stance_.realm && term == stance_.term) return true;
  say().realm = realm;
  stance_.term = term;
  // An open vote stays so: the last leader may have committed it, and told only the others.
  auto view = std::make_shared<quorum::ViewT>();
  view->code = sight_.view->code;
  view->error = sight_.view->error;
  view->released = sight_.view->released;
  sight_.view = std::move(view);
  return true;
}

void Member::settle_vote(const quorum::ViewT& view) {
  if (view.head == stance_.vote) {
    sight_.verdict = Verdict::kCommitted;
    sight_.mark = stance_.mark = stance_.vote;
    sight_.final_step = sight_.mark.step - 1;
    stance_.untouched = stance_.unproven = false;
  } else if (view.found != 0 || (view.head && view.epoch != stance_.vote.epoch)) {
    sight_.verdict = Verdict::kLost;
    if (stance_.leaving && !stance_.closing) say().leaving = false;
  } else {
    if (!view.explain || stance_.explained) return;
    say().explained = true;
    stance_.entry_names = std::move(digests_.names);
    stance_.entry_digests = std::move(digests_.hashes);
    return;
  }
  stance_.vote = {};
  stance_.explained = false;
  stance_.entry_names.clear();
  stance_.entry_digests.clear();
}

void Member::receive(quorum::ViewT view) {
  if (view.realm != stance_.realm || view.term != stance_.term || sight_.view->code != 0) return;
  if (stance_.vote) settle_vote(view);
  if (view.heal != 0 && view.heal != stance_.healing) {
    stand_at({});
    stance_.healing = view.heal;
  }
  if (sight_.mark && view.final_step >= sight_.mark.step) sight_.final_step = sight_.mark.step;
  if (view.call != 0 && view.call != stance_.call) say().call = view.call;
  sight_.view = std::make_shared<quorum::ViewT>(std::move(view));
  if (sight_.view->seat < 0 || sight_.view->names.empty()) return;
  sight_.seating = sight_.view;
  stance_.epoch = sight_.view->epoch;
  stance_.epoch_number = sight_.view->epoch_number;
  stance_.epoch_seats = static_cast<std::uint32_t>(sight_.view->names.size());
}

void Member::vote(const Mark& step, catchup::Digests digests, bool last) {
  const bool in_time = sight_.is_current() && sight_.view->epoch == step.epoch;
  sight_.verdict = in_time ? Verdict::kOpen : Verdict::kLost;
  if (!in_time) return;
  say().vote = step;
  stance_.digest = digests.all;
  stance_.leaving = last;
  digests_ = std::move(digests);
}

void Member::stand_at(const Mark& mark) {
  sight_.mark = say().mark = mark;
  if (mark) {
    sight_.final_step = std::max<Step>(mark.step - 1, 0);
    return;
  }
  stance_.untouched = false;
  stance_.leaving = stance_.closing;
}

void Member::found(const Mark& first) {
  stand_at(first);
  stance_.unproven = false;
  sight_.final_step = first.step;
}

}  // namespace ckpt::replica
