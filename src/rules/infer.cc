#include "rules/infer.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "base/sizes.h"
#include "base/status.h"
#include "base/text.h"
#include "rules/lengths.h"
#include "rules/problems.h"

namespace ckpt::rules {
namespace {

// One unit, as the ranks have it.
struct Sighting {
  Naming naming;  // with global numbers
  const Tensor* first = nullptr;
  Coordinates first_at{};
  // By tp rank, with the fsdp ranks' chunks joined.
  std::map<int, Dims> shapes;
};

class Inference {
 public:
  Inference(Scheme scheme, std::span<const RankTensors> ranks)
      : scheme_(std::move(scheme)),
        rules_(*scheme_.rules),
        mesh_(scheme_.mesh),
        ranks_(ranks),
        is_complete_(ranks.size() == mesh_.world()) {}

  Result<Cut> run() {
    each_tensor([&](const Tensor& tensor, const Coordinates&) {
      if (!namings_.contains(tensor.name)) {
        namings_.emplace(tensor.name, problems_.identify(rules_, tensor, Side::kLocal));
      }
    });
    CKPT_TRY(problems_.status(scheme_));
    CKPT_TRY(number());
    each_named([&](const Tensor& tensor, const Naming& naming, const Coordinates& at) {
      if (const Status status = sight(tensor, naming, at); !status) {
        problems_.add(tensor.name, status.error().message);
      }
    });
    if (is_complete_ && rules_.renumber_layers && rules_.stages.empty()) find_gaps(kPp);
    if (is_complete_ && rules_.renumber_experts) find_gaps(kEp);
    for (const bool weights : {true, false}) {
      for (const Sighting& sighting : sightings_) {
        if ((sighting.naming.role == Role::kWeight) != weights) continue;
        if (const Status status = add(sighting); !status) {
          problems_.add(sighting.first->name, fmt::format("{} ({})", status.error().message,
                                                          sighting.naming.rule->place));
        }
      }
      CKPT_TRY(problems_.status(scheme_));
    }
    return Cut::of(scheme_, std::move(tensors_));
  }

 private:
  template <typename Visit>
  void each_tensor(Visit visit) const {
    for (const RankTensors& rank : ranks_) {
      const Coordinates at = mesh_.coordinates(rank.rank);
      for (const Tensor& tensor : rank.tensors) visit(tensor, at);
    }
  }
  template <typename Visit>
  void each_named(Visit visit) const {
    each_tensor([&](const Tensor& tensor, const Coordinates& at) {
      if (const auto& naming = namings_.at(tensor.name)) visit(tensor, *naming, at);
    });
  }

  // How many layers or experts each holder has, and how many there must be at least.
  struct Census {
    Dims counts;
    std::int64_t least = 0;
  };
  [[nodiscard]] Census count(MeshAxis axis) const {
    const bool renumbers = axis == kPp ? rules_.renumber_layers : rules_.renumber_experts;
    std::map<std::pair<int, std::int64_t>, std::set<std::int64_t>> numbers;  // by holder and chunk
    std::map<std::pair<int, std::string>, std::map<int, std::int64_t>> stacks;
    each_named([&](const Tensor& tensor, const Naming& naming, const Coordinates& at) {
      const auto& number = axis == kPp ? naming.captures.layer : naming.captures.expert;
      const auto& dim = axis == kPp ? naming.rule->pp : naming.rule->ep;
      if (number) {
        numbers[{at[axis], axis == kPp ? naming.captures.chunk.value_or(0) : 0}].insert(*number);
      } else if (dim && naming.role == Role::kWeight && *dim < tensor.shape.size()) {
        stacks[{at[axis], tensor.name}][*dim == 0 && !naming.rule->is_buffer ? at[kFsdp] : 0] =
            tensor.shape[*dim];
      }
    });
    Census census{Dims(mesh_.size[axis])};
    for (const auto& [where, seen] : numbers) {
      census.counts[where.first] += renumbers ? *seen.rbegin() + 1 : std::ssize(seen);
      census.least = std::max(census.least, *seen.rbegin() + 1);
    }
    for (const auto& [where, chunks] : stacks) {
      std::int64_t length = 0;
      for (const auto& [chunk, its] : chunks) length += its;
      census.counts[where.first] = std::max(census.counts[where.first], length);
    }
    census.least = std::max(census.least, sum_of(census.counts));
    return census;
  }

  Status number() {
    const Census layers = count(kPp);
    const Census experts = count(kEp);
    const auto lacks = [&](const char* size, const Census& census, int chunks, bool renumbers) {
      return !is_complete_ && census.least > 0 && chunks > 1 && renumbers && !scheme_.find(size);
    };
    const bool lacks_layers =
        rules_.stages.empty() &&
        lacks("layers", layers, mesh_.size[kPp] * mesh_.vpp, rules_.renumber_layers);
    if (lacks_layers || lacks("experts", experts, mesh_.size[kEp], rules_.renumber_experts)) {
      return fail(Code::kInvalid,
                  "one rank cannot tell how many {0} there are; give the size '{0}'",
                  lacks_layers ? "layers" : "experts");
    }
    if (is_complete_ && mesh_.vpp == 1 && layers.least > 0) scheme_.stages = layers.counts;
    CKPT_LET(layers_, number_layers(scheme_, layers.least));
    CKPT_LET(experts_, number_experts(scheme_, experts.least));
    scheme_.given["layers"] = layers_.total();
    scheme_.given["experts"] = experts_.total();
    return {};
  }

  Status sight(const Tensor& tensor, Naming naming, const Coordinates& at) {
    Captures& captures = naming.captures;
    if (captures.layer && rules_.renumber_layers) {
      captures.layer = layers_.number(at[kPp], captures.chunk, *captures.layer);
      if (!captures.layer) return fail(Code::kMismatch, "stage {} has no such layer", at[kPp]);
    }
    if (captures.expert && rules_.renumber_experts) {
      captures.expert = experts_.number(at[kEp], {}, *captures.expert);
      if (!captures.expert) return fail(Code::kMismatch, "ep rank {} has no such expert", at[kEp]);
    }
    const auto [found, fresh] = by_name_.emplace(naming.logical_name(0), sightings_.size());
    if (fresh) sightings_.push_back({std::move(naming), &tensor, at});
    Sighting& sighting = sightings_[found->second];
    const auto is_same = [&](MeshAxis axis) { return at[axis] == sighting.first_at[axis]; };
    if (!is_same(kEp) || !is_same(kDp) || !is_same(kPp)) return {};
    const auto [shape, is_first] = sighting.shapes.emplace(at[kTp], tensor.shape);
    const Rule& rule = *sighting.naming.rule;
    if (tensor.shape.size() != sighting.first->shape.size()) {
      return fail(Code::kMismatch, "the ranks differ in its number of dimensions");
    }
    if (!is_first && !tensor.shape.empty() && rule.is_parameter()) {
      shape->second[0] += tensor.shape[0];
    }
    return {};
  }

  // Ranks that kept the global numbers, or stacks of different depths, leave numbers out.
  void find_gaps(MeshAxis axis) {
    if (mesh_.size[axis] == 1) return;
    std::map<std::string, std::set<std::int64_t>> stacks;  // by what comes before the number
    for (const Sighting& sighting : sightings_) {
      Naming naming = sighting.naming;
      std::optional<std::int64_t>& number =
          axis == kPp ? naming.captures.layer : naming.captures.expert;
      if (!number || naming.role != Role::kWeight) continue;
      const std::string name = naming.logical_name(0);
      const std::int64_t own = std::exchange(*number, -1);
      const std::string other = naming.logical_name(0);
      stacks[{name.begin(), std::ranges::mismatch(name, other).in1}].insert(own);
    }
    for (const auto& [stack, numbers] : stacks) {
      if (*numbers.rbegin() + 1 == std::ssize(numbers)) continue;
      problems_.add(
          stack + "N",
          fmt::format("numbering on from rank to rank gives only {} of 0 to {}; if the ranks keep "
                      "the whole model's numbers, the rules need [{}] renumber = false",
                      numbers.size(), *numbers.rbegin(), axis == kPp ? "pipeline" : "experts"));
    }
  }

  // The length of the dimension that tp cuts, and the ranks' widths if the rule leaves them open.
  Result<std::int64_t> tp_length(const Sighting& sighting, Dims& widths) const {
    const Rule& rule = *sighting.naming.rule;
    const int ranks = mesh_.size[kTp];
    const auto& [rank, shape] = *sighting.shapes.begin();
    const std::int64_t own = shape[*rule.tp];
    for (const auto& [other, its] : sighting.shapes) widths.push_back(its[*rule.tp]);
    const bool has_all = std::ssize(widths) == ranks;
    if (!has_all) widths.assign(ranks, own);
    const std::int64_t sum = sum_of(widths);
    const bool is_plain = rule.parts.empty() && !rule.groups && rule.shares.empty();
    if (!is_plain || (!has_all && rule.pad == 0)) widths.clear();

    const bool may_be_padded = rule.pad > 0 && rule.pad * ranks > 1;
    if (may_be_padded && !rule.size) {
      return fail(Code::kMismatch, "to take its padding off, its rule needs size");
    }
    if (rule.size && (may_be_padded || scheme_.find(*rule.size))) {
      CKPT_LET(const std::int64_t size, scheme_.need(*rule.size));
      if (rule.pad > 0 && std::cmp_greater(sum, round_up(size, rule.pad * ranks))) {
        return fail(
            Code::kMismatch,
            "the ranks have a length of {}, which is more than its size of {} with pad = {}", sum,
            size, rule.pad);
      }
      if (sum < size || (sum > size && rule.pad == 0)) widths.clear();
      if (sum < size && !has_all && rule.pad > 0)
        widths = chunk_lengths(size, ranks);  // not padded
      return size;
    }
    if (ranks == 1 || (!rule.groups && (has_all || rule.shares.empty()))) return sum;

    // The rank's share of a length that is sure to divide tells its share of the real one.
    std::int64_t probe = ranks;
    const auto multiply = [&probe](std::int64_t factor) {
      return !__builtin_mul_overflow(probe, factor, &probe) && probe < (std::int64_t{1} << 56);
    };
    std::int64_t weights = rule.parts.empty() ? 1 : 0;
    for (const Amount& part : rule.parts) {
      CKPT_LET(const std::int64_t weight, scheme_.need(part));
      weights += weight;
    }
    CKPT_LET(const std::int64_t groups,
             rule.groups ? scheme_.need(*rule.groups) : sum_of(rule.shares));
    if (groups > own * ranks * std::int64_t{1024} + 1024 || !multiply(weights) ||
        !multiply(groups)) {
      return fail(Code::kMismatch, "its rule's sizes are too large for a length of {}", own);
    }
    CKPT_LET(const Dims lengths,
             rule.names.size() > 1 ? part_lengths(scheme_, rule, probe) : Dims{probe});
    CKPT_LET(const Division division, divide(scheme_, rule, lengths, {}, 1));
    std::int64_t share = 0;
    for (int other = 0; other < ranks; ++other) {
      if (has_all || other == rank) share += division.shares[other].length;
    }
    const std::int64_t common = std::gcd(share, probe);
    const std::int64_t seen = has_all ? sum : own;
    std::int64_t length = 0;
    if (share == 0 || seen % (share / common) != 0 ||
        __builtin_mul_overflow(seen / (share / common), probe / common, &length)) {
      return fail(Code::kMismatch, "its length of {} is not a share that its rule gives", own);
    }
    return length;
  }

  Status add(const Sighting& sighting) {
    const Naming& naming = sighting.naming;
    std::vector<Tensor> members(naming.rule->names.size(), *sighting.first);
    for (std::size_t i = 0; i < members.size(); ++i) members[i].name = naming.logical_name(i);
    const bool is_scalar = sighting.first->shape.empty() || naming.key == "step";
    if (!is_scalar && (naming.role == Role::kWeight || !follow(sighting, members))) {
      CKPT_TRY(measure(sighting, members));
    }
    for (Tensor& member : members) {
      CKPT_TRY(layout::check_shape(member.shape, member.dtype));
      if (naming.role == Role::kWeight && !member.is_value)
        parameters_.add(member.name, tensors_.size());
      tensors_.push_back(std::move(member));
    }
    return {};
  }

  Status measure(const Sighting& sighting, std::vector<Tensor>& members) const {
    const Rule& rule = *sighting.naming.rule;
    if (sighting.naming.is_flattened_by(mesh_) && rule.is_parameter()) {
      return fail(Code::kMismatch, "it is flat under ZeRO, and nothing records its shape");
    }
    Dims shape = sighting.shapes.begin()->second;
    CKPT_TRY(rule.check_fits(shape));
    if (rule.ep && mesh_.size[kEp] > 1) shape[*rule.ep] = experts_.total();
    if (rule.pp && mesh_.size[kPp] > 1) shape[*rule.pp] = layers_.total();
    for (Tensor& member : members) member.shape = shape;
    if (!rule.tp) return {};
    CKPT_LET(const std::int64_t length, tp_length(sighting, members[0].widths));
    CKPT_LET(const Dims lengths,
             members.size() > 1 ? part_lengths(scheme_, rule, length) : Dims{length});
    for (std::size_t i = 0; i < members.size(); ++i) members[i].shape[*rule.tp] = lengths[i];
    return {};
  }

  // False if its weight is not there.
  bool follow(const Sighting& sighting, std::vector<Tensor>& members) const {
    const Rule& rule = *sighting.naming.rule;
    const bool is_whole =
        !rule.tp && !rule.ep && !rule.pp && mesh_.size[kFsdp] == 1 && mesh_.zero_stage() == 0;
    for (Tensor& member : members) {
      const Result<std::optional<Naming>> naming = identify(rules_, member.name, Side::kLogical);
      const auto weight = naming && *naming ? parameters_.find((*naming)->parameter) : std::nullopt;
      if (!weight) return false;
      const Dims& shape = tensors_[*weight].shape;
      if (is_whole) continue;
      member.shape =
          Following::of(rules_, **naming, shape.size(), member.shape.size()).shape_from(shape);
    }
    return true;
  }

  Scheme scheme_;
  const Rules& rules_;
  const Mesh& mesh_;
  std::span<const RankTensors> ranks_;
  bool is_complete_;
  Problems problems_;
  std::unordered_map<std::string, std::optional<Naming>> namings_;
  Numbering layers_;
  Numbering experts_;
  std::vector<Sighting> sightings_;
  std::unordered_map<std::string, std::size_t> by_name_;
  std::vector<Tensor> tensors_;
  Parameters parameters_;
};

}  // namespace

Result<Cut> infer_cut(Scheme scheme, std::span<const RankTensors> ranks) {
  return Inference(std::move(scheme), ranks).run();
}

}  // namespace ckpt::rules
