// What a name is under the rules: a weight, or the optimizer state or scale that follows one.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "rules/mesh.h"
#include "rules/rules.h"

namespace ckpt::rules {

enum class Side : std::uint8_t { kLogical, kLocal };
enum class Role : std::uint8_t { kWeight, kState, kScale };

struct Naming {
  const Rule* rule = nullptr;
  std::size_t member = 0;  // which of the rule's names matched
  Captures captures;
  std::string suffix;  // what follows the pattern
  Role role = Role::kWeight;
  std::string parameter;  // the name, or the end of the name, of the weight that it follows
  std::string key;        // of state, such as "exp_avg"
  std::string family;     // of state: the same for one key of one optimizer

  [[nodiscard]] std::string logical_name(std::size_t of_member) const {
    return rule->names[of_member].fill(captures) + suffix;
  }
  // Optimizer state from ZeRO's stage 1 on, and all else in stage 3.
  [[nodiscard]] bool is_flattened_by(const Mesh& mesh) const {
    return mesh.zero_stage() >= (role == Role::kState ? 1 : 3);
  }
};

// Nothing if no rule matches. It is an error if two do.
Result<std::optional<Naming>> identify(const Rules& rules, const std::string& name, Side side);

// Finds a weight by the name that an optimizer knows it under, which may lack a prefix.
class Parameters {
 public:
  void add(const std::string& name, std::size_t index);
  // Of several, that under "model." or else the shortest.
  [[nodiscard]] std::optional<std::size_t> find(const std::string& parameter) const;

 private:
  struct Candidate {
    std::size_t distance = 0;
    std::size_t index = 0;
  };
  std::unordered_map<std::string, Candidate> by_ending_;
};

// How a follower's dimensions stand to those of its weight.
struct Following {
  std::vector<std::optional<std::size_t>> dims;  // for each of the weight's; none where reduced
  Dims block;                                    // likewise: the elements that one stands for
  std::size_t ndim = 0;

  static Following of(const Rules& rules, const Naming& naming, std::size_t weight_ndim,
                      std::size_t own_ndim);
  [[nodiscard]] Dims shape_from(const Dims& weight) const;
  [[nodiscard]] bool is_elementwise() const;
};

}  // namespace ckpt::rules
