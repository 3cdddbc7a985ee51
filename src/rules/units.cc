#include "rules/units.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "rules/problems.h"

namespace ckpt::rules {
namespace {

constexpr std::size_t kAbsent = SIZE_MAX;

class UnitFinder {
 public:
  UnitFinder(const Scheme& scheme, std::span<const Tensor> tensors)
      : scheme_(scheme), rules_(*scheme.rules), tensors_(tensors) {}

  Result<Units> run() {
    for (std::size_t index = 0; index < tensors_.size(); ++index) add(index);
    each_unit(&UnitFinder::check_members);
    CKPT_TRY(problems_.status(scheme_));
    CKPT_TRY(number());
    find_weights();
    each_unit(&UnitFinder::divide_weight);
    CKPT_TRY(problems_.status(scheme_));
    each_unit(&UnitFinder::follow);
    CKPT_TRY(problems_.status(scheme_));
    return std::move(units_);
  }

 private:
  [[nodiscard]] const Tensor& first_of(const Unit& unit) const {
    return tensors_[std::ranges::min(unit.members)];
  }
  [[nodiscard]] Dims lengths_of(const Unit& unit, std::size_t dim) const {
    Dims lengths;
    for (const std::size_t member : unit.members) lengths.push_back(tensors_[member].shape[dim]);
    return lengths;
  }

  void each_unit(Status (UnitFinder::*step)(std::size_t)) {
    for (std::size_t index = 0; index < units_.list.size(); ++index) {
      const Status status = (this->*step)(index);
      const Unit& unit = units_.list[index];
      if (!status) {
        problems_.add(first_of(unit).name,
                      fmt::format("{} ({})", status.error().message, unit.naming.rule->place));
      }
    }
  }

  void add(std::size_t index) {
    std::optional<Naming> naming = problems_.identify(rules_, tensors_[index], Side::kLogical);
    if (!naming) return;
    const std::string key = naming->rule->local.fill(naming->captures) + naming->suffix;
    const auto [at, fresh] = by_local_name_.emplace(key, units_.list.size());
    if (fresh) {
      units_.list.push_back({*naming, std::vector(naming->rule->names.size(), kAbsent)});
    }
    Unit& unit = units_.list[at->second];
    if (unit.naming.rule != naming->rule || unit.members[naming->member] != kAbsent) {
      return problems_.add(tensors_[index].name, "it would have the same local name as " +
                                                     in_quotes(first_of(unit).name));
    }
    unit.members[naming->member] = index;
    if (naming->member == 0) unit.naming = *std::move(naming);
  }

  Status check_members(std::size_t index) {
    const Unit& unit = units_.list[index];
    for (std::size_t member = 0; member < unit.members.size(); ++member) {
      const std::string other = in_quotes(unit.naming.logical_name(member));
      if (unit.members[member] == kAbsent) {
        return fail(Code::kMismatch, "it is fused with {}, which is missing", other);
      }
      const Tensor& tensor = tensors_[unit.members[member]];
      if (tensor.dtype != first_of(unit).dtype || tensor.is_value != first_of(unit).is_value) {
        return fail(Code::kMismatch, "it is fused with {}, whose dtype differs", other);
      }
    }
    return {};
  }

  Status number() {
    std::int64_t layers = 0;
    std::int64_t experts = 0;
    for (const Unit& unit : units_.list) {
      const auto& [rule, captures] = std::tie(*unit.naming.rule, unit.naming.captures);
      const Dims& shape = first_of(unit).shape;
      const auto stacked = [&](std::optional<std::size_t> dim) {
        return unit.naming.role == Role::kWeight && dim && *dim < shape.size() ? shape[*dim] : 0;
      };
      layers = std::max({layers, captures.layer.value_or(-1) + 1, stacked(rule.pp)});
      experts = std::max({experts, captures.expert.value_or(-1) + 1, stacked(rule.ep)});
    }
    CKPT_LET(units_.layers, number_layers(scheme_, layers));
    CKPT_LET(units_.experts, number_experts(scheme_, experts));
    return {};
  }

  void find_weights() {
    Parameters parameters;
    for (std::size_t index = 0; index < units_.list.size(); ++index) {
      const Unit& unit = units_.list[index];
      const Tensor& tensor = tensors_[unit.members[0]];
      if (unit.naming.role == Role::kWeight && !tensor.is_value) parameters.add(tensor.name, index);
    }
    is_quantized_.resize(units_.list.size());
    for (const Unit& unit : units_.list) {
      std::optional<std::size_t> weight;
      if (unit.naming.role != Role::kWeight) weight = parameters.find(unit.naming.parameter);
      if (weight && units_.list[*weight].naming.rule != unit.naming.rule) {
        const Unit& other = units_.list[*weight];
        problems_.add(first_of(unit).name,
                      fmt::format("it follows {}, whose rule at {} does not match it; leave the "
                                  "prefix out of that pattern",
                                  in_quotes(first_of(other).name), other.naming.rule->place));
      }
      if (weight && unit.naming.role == Role::kScale && !first_of(unit).shape.empty()) {
        is_quantized_[*weight] = true;
      }
      weights_.push_back(weight);
    }
  }

  [[nodiscard]] std::int64_t block_of(std::size_t index, std::size_t dim) const {
    const std::size_t from_end = first_of(units_.list[index]).shape.size() - dim;
    const Dims& block = rules_.scale_block;
    if (!is_quantized_[index] || from_end > block.size()) return 1;
    return std::max<std::int64_t>(block[block.size() - from_end], 1);
  }

  Status stack(Unit& unit, MeshAxis axis, std::size_t dim, const Numbering& numbering) const {
    const std::int64_t length = first_of(unit).shape[dim];
    if (scheme_.mesh.size[axis] == 1) return {};
    if (length != numbering.total()) {
      return fail(Code::kMismatch, "it stacks {} {}, but there are {}", length,
                  axis == kPp ? "layers" : "experts", numbering.total());
    }
    unit.divisions[axis] = numbering.division(dim);
    return {};
  }

  // Members may differ only along the dimension that joins them.
  [[nodiscard]] Status check_shapes(const Unit& unit) const {
    const Dims& shape = first_of(unit).shape;
    for (const std::size_t member : unit.members) {
      Dims other = tensors_[member].shape;
      const std::optional<Division>& joined = unit.divisions[kTp];
      if (joined && other.size() == shape.size()) other[joined->dim] = shape[joined->dim];
      if (other == shape) continue;
      return fail(Code::kMismatch, "it is fused with {}, whose shape does not fit",
                  in_quotes(tensors_[member].name));
    }
    return {};
  }

  // Also for state whose weight is not there.
  Status divide_weight(std::size_t index) {
    Unit& unit = units_.list[index];
    const Rule& rule = *unit.naming.rule;
    const Tensor& tensor = first_of(unit);
    const bool is_state = unit.naming.role == Role::kState;
    unit.copies = rule.copies;
    if (scheme_.mesh.size[kPp] > 1 && rule.stage == Stage::kUnsaid && !rule.pp &&
        !unit.naming.captures.layer) {
      return fail(Code::kMismatch, "under pp its rule needs {{layer}}, stage or pp");
    }
    if (weights_[index]) return {};
    if (tensor.is_value || (is_state && (tensor.shape.empty() || unit.naming.key == "step"))) {
      return check_shapes(unit);
    }
    if (unit.naming.role == Role::kScale && (rule.tp || rule.ep || rule.pp)) {
      return fail(Code::kMismatch, "it is the scale of {}, which is missing",
                  in_quotes(unit.naming.parameter));
    }
    for (const std::size_t member : unit.members) CKPT_TRY(rule.check_fits(tensors_[member].shape));
    if (rule.tp) {
      CKPT_LET(unit.divisions[kTp], divide(scheme_, rule, lengths_of(unit, *rule.tp), tensor.widths,
                                           block_of(index, *rule.tp)));
    }
    if (rule.ep) CKPT_TRY(stack(unit, kEp, *rule.ep, units_.experts));
    if (rule.pp) CKPT_TRY(stack(unit, kPp, *rule.pp, units_.layers));
    if (!tensor.shape.empty() && rule.is_parameter()) {
      unit.fsdp_dim = 0;
      unit.fsdp_block = block_of(index, 0);
      unit.is_flat = unit.naming.is_flattened_by(scheme_.mesh);
    }
    return check_shapes(unit);
  }

  Status follow(std::size_t index) {
    if (!weights_[index]) return {};
    Unit& unit = units_.list[index];
    const Unit& weight = units_.list[*weights_[index]];
    const Following following = Following::of(rules_, unit.naming, first_of(weight).shape.size(),
                                              first_of(unit).shape.size());
    const bool is_state = unit.naming.role == Role::kState;
    for (std::size_t member = 0; member < unit.members.size(); ++member) {
      const Dims& own = tensors_[unit.members[member]].shape;
      const Tensor& its = tensors_[weight.members[member]];
      if (own == following.shape_from(its.shape)) continue;
      const auto is_cut = [](const auto& division) {
        return division && division->shares.size() > 1;
      };
      if (unit.members.size() == 1 && std::ranges::none_of(weight.divisions, is_cut)) return {};
      return fail(Code::kMismatch, "its shape {} does not follow from the {} of {}", dims_text(own),
                  dims_text(its.shape), in_quotes(its.name));
    }
    const bool is_scalar =
        std::ranges::none_of(following.dims, [](auto dim) { return dim.has_value(); });
    const auto reduce = [&](MeshAxis axis) {
      if (!is_state || is_scalar || scheme_.mesh.size[axis] == 1) return;
      unit.copies = Copies::kAveraged;
      unit.mean_of = weights_[index];
    };
    for (const MeshAxis axis : {kTp, kEp, kPp}) {
      const std::optional<Division>& division = weight.divisions[axis];
      if (!division) continue;
      const std::optional<std::size_t> dim = following.dims[division->dim];
      if (!dim) {
        reduce(axis);
        continue;
      }
      CKPT_LET(unit.divisions[axis], in_blocks(*division, following.block[division->dim],
                                               lengths_of(weight, division->dim)));
      unit.divisions[axis]->dim = *dim;
    }
    if (weight.fsdp_dim) {
      unit.fsdp_dim = following.dims[*weight.fsdp_dim];
      if (!unit.fsdp_dim) reduce(kFsdp);
      unit.is_flat = following.is_elementwise() && unit.naming.is_flattened_by(scheme_.mesh);
    }
    if (is_scalar && unit.copies == Copies::kAveraged) unit.copies = Copies::kEqual;
    return check_shapes(unit);
  }

  const Scheme& scheme_;
  const Rules& rules_;
  std::span<const Tensor> tensors_;
  Units units_;
  Problems problems_;
  std::unordered_map<std::string, std::size_t> by_local_name_;
  // For each unit.
  std::vector<std::optional<std::size_t>> weights_;
  std::vector<bool> is_quantized_;
};

}  // namespace

Result<Units> find_units(const Scheme& scheme, std::span<const Tensor> tensors) {
  return UnitFinder(scheme, tensors).run();
}

}  // namespace ckpt::rules
