#include "ckpt/source.h"

#include "engine/catalog.h"

namespace ckpt {

Result<Source> Source::open(const std::string& root, const SourceOptions& options) {
  CKPT_LET(auto step, engine::open_step(root, options.step, options.timeout));
  const std::size_t ranks = step->manifest().parts.size();
  if (options.rank && (*options.rank < 0 || std::cmp_greater_equal(*options.rank, ranks))) {
    return fail(Code::kInvalid, "there is no rank {}: the world size was {}", *options.rank, ranks);
  }
  return Source(std::make_shared<const engine::Catalog>(
      std::move(step), options.rank,
      codec::ReadLimits{thread_count(options.threads), options.timeout, {}}));
}

Source::Source(std::shared_ptr<const engine::Catalog> catalog) : catalog_(std::move(catalog)) {}

Step Source::step() const { return catalog_->step().manifest().id.step; }

int Source::world_size() const {
  return static_cast<int>(catalog_->step().manifest().parts.size());
}

std::size_t Source::size() const { return catalog_->listings().size(); }

const EntryInfo& Source::entry(std::size_t index) const {
  return *catalog_->listings()[index].entry;
}

std::optional<std::size_t> Source::find(std::string_view name) const {
  return catalog_->find(name);
}

Result<Value> Source::value(std::size_t index) const { return catalog_->value(index); }

Status Source::read(std::span<const TensorView> views) const {
  const engine::Match match = catalog_->match(views);
  std::vector<std::string> problems = match.problems;
  for (const std::string& name : match.missing)
    problems.push_back(in_quotes(name) + " is not in the checkpoint");
  if (problems.empty()) {
    CKPT_LET(problems, catalog_->find_broken_ties(match));
  }
  const std::string context = fmt::format("cannot read step {}", step());
  if (!problems.empty()) return fail(Code::kMismatch, "{}:{}", context, list_text(problems));
  const Status filled = catalog_->fill(match);
  return filled ? filled : with_context(context, filled.error());
}

}  // namespace ckpt
