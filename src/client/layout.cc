#include "ckpt/layout.h"

#include "base/status.h"
#include "base/text.h"
#include "layout/holdings.h"
#include "layout/path.h"
#include "rules/infer.h"
#include "rules/problems.h"

namespace ckpt {
namespace {

Placed placed_as(const rules::Cut& cut, const rules::Local& local) {
  const rules::Unit& unit = cut.units()[local.unit];
  Placed placed{unit.copies, {}};
  for (const std::size_t member : unit.members) {
    const rules::Tensor& tensor = cut.tensors()[member];
    const std::size_t before = placed.boxes.size();
    for (const rules::Segment& segment : local.segments) {
      if (segment.tensor != member) continue;
      placed.boxes.push_back(
          {tensor.name, tensor.shape, segment.box.start, segment.box.size, segment.at});
    }
    const Dims zeros(tensor.shape.size());
    if (placed.boxes.size() == before) {
      placed.boxes.push_back({tensor.name, tensor.shape, zeros, zeros, zeros});
    }
  }
  return placed;
}

Result<TensorView> view_of_box(const TensorView& whole, const LogicalBox& box, Copies copies) {
  TensorView view = whole;
  EntryInfo named{whole.name, whole.path};
  CKPT_TRY(layout::rename(named, box.name));
  view.name = named.name;
  view.path = named.path;
  if (copies != Copies::kEqual) {
    view.placement = Placement::kPerRank;
    return view;
  }
  view.shape = box.size;
  view.strides = layout::strides_of(whole);
  std::int64_t skipped = 0;
  for (std::size_t i = 0; i < box.start.size(); ++i) skipped += box.start[i] * view.strides[i];
  view.data = static_cast<std::byte*>(whole.data) +
              skipped * static_cast<std::int64_t>(dtype_bytes(whole.dtype));
  if (box.size == box.logical_shape && box.size == whole.shape) return view;
  view.placement = Placement::kSharded;
  view.logical_shape = box.logical_shape;
  view.offset = box.offset;
  return view;
}

}  // namespace

Result<Layout> Layout::open(const std::string& rules, const std::string& layout,
                            const std::map<std::string, std::int64_t>& sizes) {
  CKPT_LET(const rules::Mesh mesh, rules::Mesh::parse(layout));
  if (mesh.size[rules::kFsdp] > 1 || mesh.zero_stage() > 0) {
    return fail(Code::kUnsupported,
                "one rank cannot tell the shapes behind fsdp or zero; count those ranks as dp, and "
                "describe their shards as boxes");
  }
  CKPT_LET(rules::Rules loaded, rules::load_rules(rules));
  if (rules.empty() && mesh.is_model_parallel()) {
    return fail(Code::kInvalid, "the layout {} needs rules", mesh.text());
  }
  return Layout(std::make_shared<const rules::Scheme>(
      rules::Scheme{std::make_shared<const rules::Rules>(std::move(loaded)), mesh, sizes}));
}

Layout::Layout(std::shared_ptr<const rules::Scheme> scheme) : scheme_(std::move(scheme)) {}

int Layout::world_size() const { return static_cast<int>(scheme_->mesh.world()); }

Result<std::vector<Placed>> Layout::place(int rank, std::span<const TensorView> own) const {
  if (rank < 0 || rank >= world_size()) {
    return fail(Code::kInvalid, "the layout {} has no rank {}", scheme_->mesh.text(), rank);
  }
  rules::RankTensors seen{static_cast<std::uint32_t>(rank)};
  for (const TensorView& view : own) {
    CKPT_TRY(layout::check_shape(view.shape, view.dtype));
    seen.tensors.push_back({view.name, view.dtype, view.shape});
  }
  CKPT_LET(const rules::Cut cut, rules::infer_cut(*scheme_, {&seen, 1}));
  const rules::Coordinates at = scheme_->mesh.coordinates(seen.rank);
  std::unordered_map<std::string, std::size_t> units;
  for (std::size_t unit = 0; unit < cut.units().size(); ++unit) {
    units.emplace(cut.local_name(unit, at), unit);
  }
  std::vector<Placed> out;
  rules::Problems problems;
  for (const TensorView& view : own) {
    const auto unit = units.find(view.name);
    if (unit == units.end()) {
      problems.add(view.name, fmt::format("the rules give rank {} no such tensor", rank));
      continue;
    }
    const rules::Local local = cut.local(unit->second, at);
    if (local.shape != view.shape) {
      problems.add(view.name, fmt::format("its shape is {}, but the rules give rank {} {}",
                                          dims_text(view.shape), rank, dims_text(local.shape)));
    }
    out.push_back(placed_as(cut, local));
  }
  CKPT_TRY(problems.status(*scheme_));
  return out;
}

Result<std::vector<TensorView>> Layout::views(int rank, std::span<const TensorView> own) const {
  for (const TensorView& view : own) {
    CKPT_TRY(layout::check_view(view));
    if (view.placement != Placement::kSharded) continue;
    return fail(Code::kInvalid, "{} is a shard already", in_quotes(view.name));
  }
  CKPT_LET(const std::vector<Placed> placed, place(rank, own));
  std::vector<TensorView> out;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const std::span boxes(placed[i].boxes);
    for (const LogicalBox& box : placed[i].copies == Copies::kEqual ? boxes : boxes.first(1)) {
      CKPT_LET(out.emplace_back(), view_of_box(own[i], box, placed[i].copies));
    }
  }
  return out;
}

}  // namespace ckpt
