// A file of layout rules, as docs/layouts.md describes it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ckpt/layout.h"
#include "rules/name_pattern.h"

namespace ckpt::rules {

// A number, or the name of a size.
using Amount = std::variant<std::int64_t, std::string>;
inline constexpr std::int64_t kMaxAmount = std::int64_t{1} << 40;

enum class Stage : std::uint8_t { kUnsaid, kFirst, kLast, kEnds, kAll };

struct Rule {
  std::string place;               // "llama:12"
  std::size_t level = 0;           // a file's rules outrank those of the preset that it extends
  std::vector<NamePattern> names;  // of the logical tensor; several if they are fused
  NamePattern local;
  std::vector<NamePattern> except;
  // The dimensions that the axes cut.
  std::optional<std::size_t> tp;
  std::optional<std::size_t> ep;
  std::optional<std::size_t> pp;
  Stage stage = Stage::kUnsaid;
  std::optional<Amount> ends_if;
  Copies copies = Copies::kEqual;
  bool is_buffer = false;

  // How tp cuts.
  std::vector<Amount> parts;
  std::optional<Amount> groups;
  std::vector<bool> repeat;  // for each part
  bool interleave = false;
  std::vector<std::int64_t> shares;
  std::int64_t pad = 0;
  std::optional<Amount> size;

  // Whether FSDP and ZeRO share it out.
  [[nodiscard]] bool is_parameter() const { return !is_buffer && copies != Copies::kPerRank; }
  // Refuses a shape that lacks a dimension which the rule cuts.
  [[nodiscard]] Status check_fits(const Dims& shape) const;
};

struct RuleText {
  std::string name;
  std::string text;
};

struct Rules {
  std::vector<RuleText> texts;  // that they were parsed from, the extended preset first
  std::vector<Rule> list;
  std::optional<Rule> otherwise;
  std::string files;
  std::string positions;  // the module whose order an optimizer's numbers follow
  std::map<std::string, std::vector<Amount>> sizes;  // the first that is known counts
  std::vector<std::int64_t> stages;
  bool renumber_layers = true;
  bool renumber_experts = true;
  std::string scale_suffix;
  Dims scale_block;
};

std::span<const RuleText> presets();

// A preset's name or a file's path. The empty text gives the rules that keep every tensor whole.
Result<Rules> load_rules(const std::string& preset_or_file);
// Later texts add to earlier ones, and `extends` is not followed.
Result<Rules> parse_rules(std::vector<RuleText> texts);

}  // namespace ckpt::rules
