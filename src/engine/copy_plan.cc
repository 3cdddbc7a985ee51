#include "engine/copy_plan.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace ckpt::engine {
namespace {

using layout::Comparison;
using layout::Section;

constexpr std::uint64_t kChunkBytes = 1 * kMiB;

bool is_lazy(Section section) {
  return section == Section::kDeviceLazy || section == Section::kHostLazy;
}

device::Region region_of(const TensorView& view, std::size_t index, const Dims& packed) {
  Pattern pattern = Pattern::of(view.shape, layout::strides_of(view), packed,
                                dtype_bytes(view.dtype), Pattern::Lead::kTo);
  const std::uint64_t bytes = pattern.bytes();
  return {static_cast<std::byte*>(view.data), view.device, std::move(pattern), 0, bytes, index};
}

void cut_into_chunks(CopyPlan& plan) {
  const std::uint64_t end = plan.assignment.bytes;
  std::uint64_t host = end;
  std::uint64_t eager = end;
  for (const device::Region& region : plan.regions) {
    const Section section = (*plan.items)[region.item].section;
    if (section == Section::kDeviceEager) plan.device_eager_bytes = region.end();
    if (region.device == kHost) host = std::min(host, region.offset);
    if (section == Section::kHostEager)
      eager = std::min(eager, round_down(region.offset, kBlockBytes));
  }
  plan.cuts = {0};
  const auto cut_until = [&](std::uint64_t stop) {
    while (plan.cuts.back() < stop) {
      plan.cuts.push_back(std::min(stop, round_down(plan.cuts.back(), kChunkBytes) + kChunkBytes));
    }
    return plan.chunks();
  };
  plan.first_host_chunk = cut_until(host);
  plan.first_eager_chunk = cut_until(eager);
  cut_until(end);
}

void bind(const State& state, CopyPlan& plan) {
  for (std::size_t i = 0; i < state.tensors.size(); ++i) {
    const layout::Item& item = (*plan.items)[i];
    if (item.bytes() == 0) continue;
    device::Region region = region_of(state.tensors[i], i, item.strides);
    // A tie is as eager as the item that it follows.
    const bool lazy = is_lazy(
        item.tied_item == layout::kUntied ? item.section : (*plan.items)[item.tied_item].section);
    if (lazy && item.tied_item == layout::kUntied) plan.lazy.push_back(region);
    if (const Comparison how = plan.assignment.comparisons[i]; how != Comparison::kNone) {
      (lazy ? plan.lazy_replicas : plan.eager_replicas)
          .push_back({how == Comparison::kAsStored
                          ? region
                          : region_of(state.tensors[i], i, layout::c_order_strides(item.box.size)),
                      item.replica_key()});
    }
    if (plan.assignment.offsets[i] != layout::kNotWritten) {
      region.offset = static_cast<std::uint64_t>(plan.assignment.offsets[i]);
      plan.regions.push_back(std::move(region));
    }
  }
  std::ranges::sort(plan.regions, {}, &device::Region::offset);
  cut_into_chunks(plan);
}

}  // namespace

bool PlanCache::is_unchanged(const State& state) const {
  return plan_ && state.tensors == tensors_ &&
         std::ranges::equal(state.values, std::span(*plan_->items).subspan(tensors_.size()),
                            [](const NamedValue& value, const layout::Item& item) {
                              return value.name == item.name && value.path == item.path &&
                                     value.placement == item.placement;
                            });
}

Result<std::shared_ptr<const CopyPlan>> PlanCache::plan_for(const State& state,
                                                            const Assign& assign) {
  if (is_unchanged(state)) return plan_;
  CKPT_LET(layout::Holdings items, layout::describe(state));
  for (const TensorView& view : state.tensors) {
    if (const Status added = streams_.add(view.device); !added) {
      return with_context("tensor " + in_quotes(view.name), added.error());
    }
  }
  auto plan = std::make_shared<CopyPlan>();
  plan->streams = streams_;
  if (plan_ && items == *plan_->items) {
    plan->items = plan_->items;
    plan->assignment = plan_->assignment;
  } else {
    forget();
    CKPT_LET(plan->assignment, assign(items));
    plan->items = std::make_shared<const layout::Holdings>(std::move(items));
  }
  bind(state, *plan);
  tensors_ = state.tensors;
  plan_ = std::move(plan);
  return plan_;
}

}  // namespace ckpt::engine
