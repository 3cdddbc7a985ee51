#include "engine/restore.h"

#include <algorithm>
#include <set>

#include "engine/catalog.h"
#include "engine/retention.h"

namespace ckpt::engine {
namespace {

// A run that is still saving may remove a step between its listing and its opening.
constexpr int kListTries = 20;
constexpr std::size_t kMaxCandidates = 1000;

std::string sentences(const std::vector<std::string>& problems) {
  return problems.size() == 1 ? " " + problems[0] : list_text(problems);
}

// What one rank makes of one step.
struct Intent {
  std::shared_ptr<const Catalog> catalog;
  Binding binding;
  Match match;
  std::vector<std::uint8_t> used;  // by the catalog's keys
  Restored restored;
};

class Restore {
 public:
  Restore(const std::shared_ptr<Keeper>& keeper, const Options& options, const Binder& binder,
          const RestoreOptions& request)
      : keeper_(keeper), options_(options), binder_(binder), request_(request) {}

  Result<std::optional<Restored>> run(std::shared_ptr<store::Store> own) {
    Result<std::shared_ptr<store::Store>> store =
        request_.source.empty() ? std::move(own) : store::open_store(request_.source);
    for (int tries = 1;; ++tries) {
      CKPT_LET(const std::vector<codec::StepId> candidates, agree_on_candidates(store));
      if (candidates.empty()) return std::optional<Restored>();
      Result<Restored> restored = first_usable(*store, candidates);
      if (restored) return std::optional(*std::move(restored));
      if (restored.code() == Code::kNotFound && tries < kListTries) continue;
      return fail(
          restored.code(), "{}\n{}", restored.error().message,
          modified_ ? "The state was modified, and must not be used." : "The state is unchanged.");
    }
  }

 private:
  // One vote. Its error has the worst code, and every rank's problems.
  Result<wire::VerdictT> agree(wire::VoteT vote, const Status& status) {
    if (!status) {
      vote.code = static_cast<std::uint8_t>(status.code());
      vote.problems.push_back(status.code() == Code::kDamaged
                                  ? status.error().message
                                  : keeper_->own(status.error()).message);
    }
    return keeper_->vote(std::move(vote));
  }
  static Status status_of(const wire::VerdictT& verdict) {
    if (verdict.code == 0) return {};
    return Error{static_cast<Code>(verdict.code), sentences(verdict.problems)};
  }
  Status agree(const Status& status) {
    const Result<wire::VerdictT> verdict = agree({}, status);
    return verdict ? status_of(*verdict) : Error{verdict.code(), " " + verdict.error().message};
  }

  Status list(const std::shared_ptr<store::Store>& store, std::vector<std::string>& names) const {
    CKPT_LET(const auto steps,
             with_deadline(options_.timeout, "listing " + printable(store->path("")),
                           [store] { return codec::list_steps(*store); }));
    // Only the run's own root may be empty: a source that was named has to have a step.
    if (request_.step || !request_.source.empty())
      CKPT_TRY(codec::choose_step(*store, steps, request_.step));
    for (const codec::StepId& id : restore_order(steps, request_.step)) {
      if (names.size() < kMaxCandidates) names.push_back(codec::manifest_name(id));
    }
    return {};
  }

  Result<std::vector<codec::StepId>> agree_on_candidates(
      const Result<std::shared_ptr<store::Store>>& store) {
    wire::VoteT vote;
    const Status listed = !store               ? store.error()
                          : options_.rank == 0 ? list(*store, vote.texts)
                                               : Status();
    CKPT_LET(const wire::VerdictT verdict, agree(std::move(vote), listed));
    if (const Status status = status_of(verdict); !status) {
      return fail(status.code(), "cannot restore:{}", status.error().message);
    }
    std::vector<codec::StepId> candidates;
    for (const std::string& name : verdict.texts) {
      if (const auto id = codec::parse_manifest_name(name)) candidates.push_back(*id);
    }
    return candidates;
  }

  Result<Restored> first_usable(const std::shared_ptr<store::Store>& store,
                                const std::vector<codec::StepId>& candidates) {
    std::vector<std::string> damage;
    std::string story;
    for (const codec::StepId& id : candidates) {
      Result<Restored> restored = try_step(store, id);
      if (restored) {
        for (std::string& line : damage)
          line += fmt::format("\nStep {} was restored instead.", id.step);
        restored->warnings.insert(restored->warnings.begin(), damage.begin(), damage.end());
        return restored;
      }
      const std::string line =
          fmt::format("cannot restore step {}:{}", id.step, restored.error().message);
      if (damage.size() < 20) story += (story.empty() ? "" : "\n") + line;
      if (restored.code() != Code::kDamaged) return Error{restored.code(), story};
      damage.push_back(fmt::format("step {} is damaged:{}", id.step, restored.error().message));
    }
    return Error{Code::kDamaged, story + (request_.step ? "" : "\nThere is no older step.")};
  }

  Result<Restored> try_step(const std::shared_ptr<store::Store>& store, const codec::StepId& id) {
    Intent intent;
    wire::VoteT vote;
    const Status bound = bind(store, id, intent, vote.problems);
    if (!vote.problems.empty()) vote.code = static_cast<std::uint8_t>(Code::kMismatch);
    vote.flags = intent.used;
    Result<wire::VerdictT> verdict = agree(std::move(vote), bound);
    if (!verdict) return Error{verdict.code(), " " + verdict.error().message};
    // Flags are complete only if every rank got as far as matching.
    if (verdict->code == 0 ||
        (verdict->code == static_cast<std::uint8_t>(Code::kMismatch) && bound)) {
      note_unexpected(intent, *verdict);
    }
    CKPT_TRY(status_of(*verdict));

    if (request_.verify_first) CKPT_TRY(agree(intent.catalog->rehearse(intent.match)));
    for (const Match::Target& target : intent.match.targets) {
      if (!target.view->scratch) touched_.insert(target.view->name);
    }
    modified_ = true;
    CKPT_TRY(agree(intent.catalog->fill(intent.match)));
    return std::move(intent.restored);
  }

  Status bind(const std::shared_ptr<store::Store>& store, const codec::StepId& id, Intent& intent,
              std::vector<std::string>& problems) {
    CKPT_LET(auto step, open_step(store, id, options_.timeout));
    const auto saved_ranks = static_cast<int>(step->manifest().parts.size());
    intent.restored = {.step = id.step, .saved_world_size = saved_ranks};
    intent.catalog = std::make_shared<const Catalog>(
        std::move(step),
        saved_ranks == options_.world_size ? std::optional<std::uint32_t>(options_.rank)
                                           : std::nullopt,
        codec::ReadLimits{thread_count(options_.threads), options_.timeout,
                          [keeper = keeper_] { keeper->show_progress(); }});
    CKPT_LET(intent.binding, binder_(Source(intent.catalog)));
    for (const auto* indexes : {&intent.binding.values, &intent.binding.taken}) {
      if (!indexes->empty() && std::ranges::max(*indexes) >= intent.catalog->listings().size()) {
        return Error{Code::kInvalid, "the binding names an entry that the source lacks"};
      }
    }
    intent.match = intent.catalog->match(intent.binding.tensors);
    problems = intent.binding.problems;
    problems.insert(problems.end(), intent.match.problems.begin(), intent.match.problems.end());
    note_use(intent, problems);
    if (!problems.empty()) return {};
    CKPT_LET(problems, intent.catalog->find_broken_ties(intent.match));
    return {};
  }

  // Works out what this rank uses, lacks and leaves.
  void note_use(Intent& intent, std::vector<std::string>& problems) const {
    const Catalog& catalog = *intent.catalog;
    Restored& restored = intent.restored;
    intent.used.assign(catalog.key_count(), 0);
    const auto use = [&](std::size_t index) { intent.used[catalog.listings().at(index).key] = 1; };
    for (const TensorView& view : intent.binding.tensors) {
      if (const auto index = catalog.find(view.name)) use(*index);
    }
    std::ranges::for_each(intent.binding.values, use);
    std::ranges::for_each(intent.binding.taken, use);

    restored.missing = intent.match.missing;
    restored.missing.insert(restored.missing.end(), intent.binding.missing.begin(),
                            intent.binding.missing.end());
    for (const std::string& name : restored.missing) {
      if (request_.strict)
        problems.push_back(in_quotes(name) + " is in the state, but not in the checkpoint");
    }
    const bool resized = restored.saved_world_size != options_.world_size;
    const auto is_foreign = [&](std::size_t index) {
      const layout::Entry& entry = *catalog.listings().at(index).entry;
      if (!resized || entry.placement != Placement::kPerRank) return false;
      restored.missing.push_back(entry.name);
      if (request_.strict) {
        problems.push_back(fmt::format(
            "{} is per-rank state from a world size of {}, and cannot be restored on {}; without "
            "strict it is left as it is",
            in_quotes(entry.name), restored.saved_world_size, options_.world_size));
      }
      return true;
    };
    std::erase_if(intent.match.targets,
                  [&](const Match::Target& target) { return is_foreign(target.entry); });
    for (const std::size_t index : intent.binding.values) is_foreign(index);
    // Nobody else can account for a rank's own entries.
    for (const Catalog::Listing& listing : catalog.listings()) {
      if (!resized && listing.entry->placement == Placement::kPerRank &&
          intent.used[listing.key] == 0) {
        leave(listing.entry->name, restored, problems);
      }
    }
    std::set<std::string> stale = touched_;
    for (const Match::Target& target : intent.match.targets) stale.erase(target.view->name);
    for (const std::string& name : stale) {
      problems.push_back(in_quotes(name) +
                         " was partly filled from a damaged step, and this step lacks it");
    }
  }

  void note_unexpected(Intent& intent, wire::VerdictT& verdict) const {
    const bool resized = intent.restored.saved_world_size != options_.world_size;
    for (const Catalog::Listing& listing : intent.catalog->listings()) {
      if ((resized || listing.entry->placement != Placement::kPerRank) &&
          verdict.flags.at(listing.key) == 0) {
        leave(listing.entry->name, intent.restored, verdict.problems);
      }
    }
    if (!verdict.problems.empty()) verdict.code = static_cast<std::uint8_t>(Code::kMismatch);
  }

  void leave(const std::string& name, Restored& restored,
             std::vector<std::string>& problems) const {
    restored.unexpected.push_back(name);
    if (request_.strict)
      problems.push_back(in_quotes(name) + " is in the checkpoint, but not in the state");
  }

  const std::shared_ptr<Keeper>& keeper_;
  const Options& options_;
  const Binder& binder_;
  const RestoreOptions& request_;
  bool modified_ = false;
  std::set<std::string> touched_;  // the tensors that a read has begun to fill
};

}  // namespace

Result<std::optional<Restored>> restore(const std::shared_ptr<Keeper>& keeper,
                                        const Options& options, std::shared_ptr<store::Store> own,
                                        const Binder& binder, const RestoreOptions& request) {
  return Restore(keeper, options, binder, request).run(std::move(own));
}

}  // namespace ckpt::engine
