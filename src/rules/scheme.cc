#include "rules/scheme.h"

#include <nlohmann/json.hpp>

#include "base/status.h"
#include "base/text.h"

namespace ckpt::rules {
namespace {

std::optional<std::int64_t> size_in(const Sizes& sizes, const std::string& name) {
  const auto found = sizes.find(name);
  return found == sizes.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

std::optional<std::int64_t> Scheme::find(const Amount& amount) const {
  if (const auto* number = std::get_if<std::int64_t>(&amount)) return *number;
  const auto& name = std::get<std::string>(amount);
  if (const auto size = size_in(given, name)) return size;
  const auto own = rules->sizes.find(name);
  if (own == rules->sizes.end()) return size_in(config, name);
  for (const Amount& choice : own->second) {
    const auto* other = std::get_if<std::string>(&choice);
    if (other == nullptr) return std::get<std::int64_t>(choice);
    if (const auto size = size_in(given, *other)) return size;
    if (const auto size = size_in(config, *other)) return size;
  }
  return std::nullopt;
}

Result<std::int64_t> Scheme::need(const Amount& amount) const {
  const std::optional<std::int64_t> size = find(amount);
  if (size && *size > 0 && *size <= kMaxAmount) return *size;
  if (size) return fail(Code::kInvalid, "its rule has a size of {}", *size);
  const auto& name = std::get<std::string>(amount);
  return fail(Code::kInvalid,
              "its rule needs the size {}, which no config.json gives; use --set {}=N, or sizes in "
              "the API",
              in_quotes(name), printable(name));
}

Stage Scheme::stage_of(const Rule& rule) const {
  return rule.ends_if && find(*rule.ends_if).value_or(0) != 0 ? Stage::kEnds : rule.stage;
}

std::string Scheme::text() const {
  std::string out = mesh.text();
  for (const Sizes* sizes : {&given, &config}) {
    for (const auto& [name, size] : *sizes) out += fmt::format(" {}={}", name, size);
    out += '\n';
  }
  for (const RuleText& each : rules->texts) out += each.text;
  return out;
}

Sizes sizes_in_config(std::string_view json) {
  Sizes sizes;
  // Deeper levels are dropped as they are parsed.
  const auto top = nlohmann::json::parse(
      json, [](int depth, auto /*event*/, auto& /*parsed*/) { return depth <= 2; }, false);
  const auto add = [&sizes](const nlohmann::json& object) {
    if (!object.is_object()) return;
    for (const auto& [name, value] : object.items()) {
      if (value.is_boolean()) sizes.emplace(name, value.get<bool>() ? 1 : 0);
      if (value.is_number_integer()) sizes.emplace(name, value.get<std::int64_t>());
    }
  };
  add(top);
  if (top.contains("text_config")) add(top["text_config"]);
  return sizes;
}

}  // namespace ckpt::rules
