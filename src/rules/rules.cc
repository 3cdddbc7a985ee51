#include "rules/rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/sizes.h"
#include "base/status.h"
#include "base/text.h"
#include "rules/keys.h"

namespace ckpt::rules {
namespace {

constexpr std::uint64_t kMaxRulesBytes = 1 * kMiB;
constexpr std::size_t kMaxRules = 4096;
constexpr std::size_t kMaxKeyDots = 1024;

std::optional<std::string> contradiction(const Keys& keys, const Rule& rule) {
  using enum NamePattern::Hole;
  if (keys.has("name") == keys.has("fuse")) return "a rule needs either name or fuse";
  if (keys.has("fuse") && (!keys.has("local") || rule.parts.size() != rule.names.size())) {
    return "fuse needs local, and parts with the relative size of each tensor";
  }
  if (keys.has("local") && keys.has("name") && rule.names.size() > 1) {
    return "local renames one name; use choices like {q,k}, or fuse";
  }
  for (const char* key : {"parts", "groups", "shares", "pad", "size"}) {
    if (keys.has(key) && !rule.tp) return fmt::format("{} needs tp, the dimension to cut", key);
  }
  for (const char* key : {"interleave", "repeat"}) {
    if (keys.has(key) && !rule.groups) return fmt::format("{} needs groups", key);
  }
  if (rule.ends_if && !keys.has("stage")) return "ends_if needs stage";
  if (rule.repeat.size() > 1 && rule.repeat.size() != rule.parts.size()) {
    return "repeat needs one item for each of the parts";
  }
  if (keys.has("pad") &&
      (rule.pad == 0 || rule.groups || !rule.parts.empty() || !rule.shares.empty())) {
    return "pad must be positive, and does not go with groups, parts or shares";
  }
  if ((rule.tp && (rule.tp == rule.ep || rule.tp == rule.pp)) || (rule.ep && rule.ep == rule.pp)) {
    return "tp, ep and pp must cut different dimensions";
  }
  if (rule.copies == Copies::kPerRank && (rule.tp || rule.ep || rule.pp)) {
    return "a per-rank tensor is not cut";
  }
  for (const NamePattern& name : rule.names) {
    const bool has_layer = name.has(kLayer);
    if (name.has(kChunk)) return "only local can have {chunk}";
    if (keys.has("local") && !name.has_holes_of(rule.local)) {
      return "local must have the same wildcards as " + in_quotes(name.text());
    }
    if (rule.ep && name.has(kExpert)) return "give either ep or {expert}";
    if ((has_layer && rule.pp) || ((has_layer || rule.pp) && keys.has("stage"))) {
      return "give only one of pp, stage and {layer}";
    }
  }
  return std::nullopt;
}

void read_copies(Keys& keys, std::string_view key, std::string_view equal, Rule& rule) {
  if (const auto word = keys.choice(key, {equal, "average", "per-rank"})) {
    rule.copies = static_cast<Copies>(*word);
  }
}

void read_rule(Keys& keys, std::vector<Rule>& list) {
  Rule rule{.place = keys.place()};
  keys.get("name", rule.names);
  keys.get("fuse", rule.names);
  keys.get("local", rule.local);
  keys.get("except", rule.except);
  keys.get("tp", rule.tp);
  keys.get("ep", rule.ep);
  keys.get("pp", rule.pp);
  if (const auto word = keys.choice("stage", {"first", "last", "ends", "all"})) {
    rule.stage = static_cast<Stage>(*word + 1);
  }
  keys.get("ends_if", rule.ends_if);
  read_copies(keys, "copies", "equal", rule);
  keys.get("buffer", rule.is_buffer);
  keys.get("parts", rule.parts);
  keys.get("groups", rule.groups);
  keys.get("repeat", rule.repeat);
  keys.get("interleave", rule.interleave);
  keys.get("shares", rule.shares);
  keys.get("pad", rule.pad);
  keys.get("size", rule.size);
  if (const auto problem = contradiction(keys, rule)) return keys.refuse(*problem);
  if (list.size() + rule.names.size() > kMaxRules) {
    return keys.refuse(fmt::format("there are more than {} rules", kMaxRules));
  }
  rule.repeat.resize(std::max<std::size_t>(rule.parts.size(), 1),
                     !rule.repeat.empty() && rule.repeat[0]);
  if (keys.has("local")) return list.push_back(std::move(rule));
  for (const NamePattern& name : std::exchange(rule.names, {})) {
    rule.names = {rule.local = name};
    list.push_back(rule);
  }
}

Rule whole_rule(std::string place) {
  return {.place = std::move(place), .names = {{}}, .stage = Stage::kAll, .repeat = {false}};
}

// Those outside strings and comments.
std::size_t count_key_dots(std::string_view text) {
  std::size_t dots = 0;
  for (std::size_t at = 0; at < text.size();) {
    const char first = text[at++];
    if (first == '.') ++dots;
    if (first == '#') at = text.find('\n', at);
    if (first != '"' && first != '\'') continue;
    const std::string end(text.substr(at, 2) == std::string(2, first) ? 3 : 1, first);
    for (at += end.size() - 1; at < text.size() && !text.substr(at).starts_with(end); ++at) {
      if (first == '"' && text[at] == '\\') ++at;
    }
    at = text.find_first_not_of(first, at);
  }
  return dots;
}

// Gives the preset that the text extends, if any.
Result<std::string> add_rules(const RuleText& source, Rules& rules) {
  // toml++ limits the nesting of brackets, but recurses without limit for a key like a.b.c.
  if (count_key_dots(source.text) > kMaxKeyDots) {
    return fail(Code::kInvalid, "{}: its keys have more than the {} dots allowed",
                printable(source.name), kMaxKeyDots);
  }
  toml::table top;
  try {
    top = toml::parse(source.text);
  } catch (const toml::parse_error& error) {
    return fail(Code::kInvalid, "{}:{}: {}", printable(source.name), error.source().begin.line,
                printable(error.description()));
  }
  Status status;
  Keys keys(top, source.name, status);
  std::string extended;
  keys.get("extends", extended);
  keys.get("files", rules.files);
  keys.get("positions", rules.positions);
  Rule otherwise = whole_rule(printable(source.name) + ":otherwise");
  read_copies(keys, "otherwise", "replicated", otherwise);
  if (keys.has("otherwise")) rules.otherwise = otherwise;
  keys.tables("sizes", [&](Keys& inner, const toml::table& table) {
    for (const auto& [name, node] : table)
      inner.get(name.str(), rules.sizes[std::string(name.str())]);
  });
  keys.tables("pipeline", [&](Keys& inner, const toml::table&) {
    inner.get("stages", rules.stages);
    inner.get("renumber", rules.renumber_layers);
  });
  keys.tables("experts", [&](Keys& inner, const toml::table&) {
    inner.get("renumber", rules.renumber_experts);
  });
  keys.tables("scales", [&](Keys& inner, const toml::table&) {
    inner.get("suffix", rules.scale_suffix);
    inner.get("block", rules.scale_block);
    if (rules.scale_suffix.empty() || rules.scale_block.empty()) {
      inner.refuse("scales needs suffix and block");
    }
  });
  keys.tables("tensor", [&](Keys& inner, const toml::table&) { read_rule(inner, rules.list); });
  keys.refuse_others();
  CKPT_TRY(status);
  return extended;
}

const RuleText* preset_named(std::string_view name) {
  const auto found = std::ranges::find(presets(), name, &RuleText::name);
  return found == presets().end() ? nullptr : &*found;
}

std::string preset_names() {
  std::vector<std::string_view> names;
  for (const RuleText& preset : presets()) names.push_back(preset.name);
  return fmt::format("{}", fmt::join(names, ", "));
}

Result<RuleText> read_rule_file(const std::string& path) {
  std::error_code error;
  const std::uint64_t bytes = std::filesystem::file_size(path, error);
  if (error == std::errc::no_such_file_or_directory) {
    return fail(Code::kNotFound, "the rules {} are neither a file nor a preset: {}",
                in_quotes(path), preset_names());
  }
  if (error) return system_error(error.value(), "read", path);
  if (bytes > kMaxRulesBytes) {
    return fail(Code::kInvalid, "{} has more than the {} allowed for rules", printable(path),
                bytes_text(kMaxRulesBytes));
  }
  std::string text(bytes, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) {
    return system_error(errno, "read", path);
  }
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    return fail(Code::kInvalid, "{} is UTF-16; save it as UTF-8", printable(path));
  }
  return RuleText{path, std::move(text)};
}

}  // namespace

Status Rule::check_fits(const Dims& shape) const {
  for (const auto& dim : {tp, ep, pp}) {
    if (!dim || *dim < shape.size()) continue;
    return fail(Code::kMismatch, "its rule cuts dimension {}, but its shape is {}", *dim,
                dims_text(shape));
  }
  return {};
}

Result<Rules> parse_rules(std::vector<RuleText> texts) {
  Rules rules;
  if (texts.empty()) rules.otherwise = whole_rule("no rules");
  for (std::size_t level = 0; level < texts.size(); ++level) {
    const std::size_t before = rules.list.size();
    CKPT_TRY(add_rules(texts[level], rules));
    for (Rule& rule : std::span(rules.list).subspan(before)) rule.level = level;
  }
  rules.texts = std::move(texts);
  return rules;
}

Result<Rules> load_rules(const std::string& preset_or_file) {
  if (preset_or_file.empty()) return parse_rules({});
  const RuleText* preset = preset_named(preset_or_file);
  CKPT_LET(RuleText own, preset != nullptr ? *preset : read_rule_file(preset_or_file));
  std::vector<RuleText> texts = {std::move(own)};
  while (true) {
    Rules ignored;
    CKPT_LET(const std::string extended, add_rules(texts.front(), ignored));
    if (extended.empty()) return parse_rules(std::move(texts));
    preset = preset_named(extended);
    if (preset == nullptr) {
      return fail(Code::kInvalid, "{} extends {}, which is none of the presets: {}",
                  printable(preset_or_file), in_quotes(extended), preset_names());
    }
    texts.insert(texts.begin(), *preset);
  }
}

}  // namespace ckpt::rules
