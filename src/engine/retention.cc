#include "engine/retention.h"

namespace ckpt::engine {

std::vector<codec::StepId> expired_steps(std::span<const codec::StepId> steps,
                                         const std::set<codec::StepId>& pins,
                                         const codec::Retention& retention) {
  std::vector<codec::StepId> expired;
  std::set<Step> seen;
  for (auto id = steps.rbegin(); id != steps.rend(); ++id) {
    const bool superseded = !seen.insert(id->step).second;
    const bool recent = retention.keep == 0 || seen.size() <= retention.keep;
    const bool milestone = retention.keep_every > 0 && id->step % retention.keep_every == 0;
    if (!pins.contains(*id) && (superseded || (!recent && !milestone))) expired.push_back(*id);
  }
  return {expired.rbegin(), expired.rend()};
}

std::vector<codec::StepId> restore_order(std::span<const codec::StepId> steps,
                                         std::optional<Step> step) {
  std::vector<codec::StepId> order;
  for (auto id = steps.rbegin(); id != steps.rend(); ++id) {
    if (!step || (id->step == *step && order.empty())) order.push_back(*id);
  }
  return order;
}

}  // namespace ckpt::engine
