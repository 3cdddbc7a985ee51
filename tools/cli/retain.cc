// pin and gc.
#include <fmt/format.h>

#include "codec/saved_step.h"
#include "engine/collector.h"
#include "output.h"

namespace ckpt::cli {
namespace {

Result<Report> set_pin(store::Store& store, const Arguments& arguments) {
  CKPT_LET(const auto steps, codec::list_steps(store));
  CKPT_LET(const codec::StepId chosen, codec::choose_step(store, steps, arguments.step));
  if (arguments.remove) {
    CKPT_LET(const auto pins, engine::list_pins(store));
    for (const codec::StepId& id : pins) {
      if (id.step == chosen.step) CKPT_TRY(engine::unpin(store, id));
    }
  } else {
    CKPT_TRY(engine::pin(store, chosen));
  }
  return Report{
      fmt::format("step {} is {}\n", chosen.step, arguments.remove ? "not pinned" : "pinned"),
      {{"step", chosen.step}, {"pinned", !arguments.remove}}};
}

// The flags, and otherwise what the run last saved with.
Result<codec::Retention> retention_for(store::Store& store, const Arguments& arguments) {
  CKPT_LET(const auto steps, codec::list_steps(store));
  codec::Retention retention;
  if (!steps.empty()) {
    const Result<codec::Manifest> latest = codec::read_manifest(store, steps.back());
    if (!latest)
      return with_context("nothing was removed, because the latest step cannot be read",
                          latest.error());
    retention = latest->retention;
  }
  return codec::Retention{arguments.keep.value_or(retention.keep),
                          arguments.keep_every.value_or(retention.keep_every)};
}

std::vector<Step> numbers_of(const std::vector<codec::StepId>& ids) {
  std::vector<Step> steps;
  steps.reserve(ids.size());
  for (const codec::StepId& id : ids) steps.push_back(id.step);
  return steps;
}

Result<Report> collect(const std::shared_ptr<store::Store>& store, const Arguments& arguments) {
  CKPT_LET(const codec::Retention retention,
           with_retries([&] { return retention_for(*store, arguments); }));
  engine::Collector collector(store, arguments.dry_run);
  CKPT_LET(const engine::Expiry expiry, collector.expire(retention));
  CKPT_LET(const engine::Sweep sweep, collector.sweep());
  const std::vector<Step> removed = numbers_of(expiry.removed);
  const std::vector<Step> in_use = numbers_of(expiry.in_use);
  Report report{.json = {{"dry_run", arguments.dry_run},
                         {"keep", retention.keep},
                         {"keep_every", retention.keep_every},
                         {"removed", removed},
                         {"in_use", in_use},
                         {"files", sweep.objects},
                         {"bytes", sweep.bytes}}};
  report.text = fmt::format("{} {}{} and {} ({})\n", arguments.dry_run ? "would remove" : "removed",
                            count_text(removed.size(), "step"),
                            removed.empty() ? "" : fmt::format(" ({})", fmt::join(removed, ", ")),
                            count_text(sweep.objects, "file"), bytes_text(sweep.bytes));
  if (removed.empty() && sweep.objects == 0) report.text = "nothing to remove\n";
  if (!in_use.empty())
    report.text += fmt::format("left while being read: {}\n", fmt::join(in_use, ", "));
  return report;
}

}  // namespace

Result<Report> pin(const Arguments& arguments) {
  CKPT_LET(const auto store, store::open_store(arguments.root));
  return with_deadline(kTimeout, "pinning", [store, arguments] {
    return with_retries([&] { return set_pin(*store, arguments); });
  });
}

Result<Report> gc(const Arguments& arguments) {
  CKPT_LET(const auto store, store::open_store(arguments.root));
  return with_deadline(kTimeout, "collecting",
                       [store, arguments] { return collect(store, arguments); });
}

}  // namespace ckpt::cli
