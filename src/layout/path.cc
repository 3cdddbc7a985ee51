#include "layout/path.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "layout/holdings.h"

namespace ckpt::layout {
namespace {

using Kind = PathStep::Kind;

std::string hex_of(std::string_view bytes) {
  return fmt::format(
      "{:02x}",
      fmt::join(std::span(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size()), ""));
}

PathStep step_from(const Value& stored) {
  const auto* list = stored.as<Value::List>();
  const auto* kind = list == nullptr || list->empty() ? nullptr : (*list)[0].as<std::string>();
  if (kind == nullptr) return PathStep::of_key(stored);
  if (*kind == "object") return {.kind = Kind::kObject};
  const auto* index = list->size() > 1 ? (*list)[1].as<std::int64_t>() : nullptr;
  const auto* label = list->size() > 2 ? (*list)[2].as<std::string>() : nullptr;
  if (index == nullptr) return PathStep::of_key(stored);
  return {.kind = *kind == "tuple" ? Kind::kTuple : Kind::kList,
          .index = *index,
          .label = label == nullptr ? "" : *label};
}

Value stored_form(const PathStep& step) {
  if (step.kind == Kind::kKey) return step.key;
  if (step.kind == Kind::kObject) return Value::List{"object"};
  Value::List list = {step.kind == Kind::kTuple ? "tuple" : "list", step.index};
  if (!step.label.empty()) list.emplace_back(step.label);
  return list;
}

Path renamed(const Path& path, std::string_view name) {
  const auto is_object = [](const PathStep& step) { return step.kind == Kind::kObject; };
  auto first = path.begin();
  auto last = path.end();
  bool is_used_up = false;
  // The last step is kept at the end or not at all.
  for (; last - first > 1; ++first) {
    if (is_object(*first) && first != path.begin()) continue;
    const std::string start = first->word() + ".";
    if (!name.starts_with(start)) break;
    name.remove_prefix(start.size());
  }
  for (; last != first && !is_used_up && !is_object(last[-1]); --last) {
    const std::string word = last[-1].word();
    is_used_up = name == word;
    if (!is_used_up && !name.ends_with("." + word)) break;
    name.remove_suffix(std::min(name.size(), word.size() + 1));
  }
  Path out(path.begin(), first);
  if (!is_used_up) {
    PathStep middle = PathStep::of_key(std::string(name));
    if (last - first == 1 && !first->label.empty()) {
      middle = *first;
      middle.label = name;
    }
    out.push_back(std::move(middle));
    if (last != first && last != path.end() && is_object(last[-1])) out.push_back(last[-1]);
  }
  out.insert(out.end(), last, path.end());
  return out;
}

}  // namespace

std::string key_text(const Value& key) {
  if (const auto* text = key.as<std::string>()) return "'" + *text + "'";
  if (const auto* number = key.as<std::int64_t>()) return std::to_string(*number);
  if (const auto* flag = key.as<bool>()) return *flag ? "True" : "False";
  if (key.as<Value::None>() != nullptr) return "None";
  if (const auto* number = key.as<double>()) {
    const std::string text = fmt::format("{}", *number);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
  }
  if (const auto* record = key.as<Value::Record>()) {
    std::vector<std::string> fields;
    std::ranges::transform(record->fields, std::back_inserter(fields), key_text);
    const bool is_tuple = record->type == "tuple";
    return fmt::format("{}({}{})", is_tuple ? "" : record->type, fmt::join(fields, ", "),
                       is_tuple && fields.size() == 1 ? "," : "");
  }
  const Result<std::string> bytes = key.encode();
  return "0x" + (bytes ? hex_of(*bytes) : "");
}

bool PathStep::is_key(std::string_view text) const {
  const auto* own = key.as<std::string>();
  return kind == Kind::kKey && own != nullptr && *own == text;
}

std::string PathStep::word() const {
  if (kind == Kind::kObject) return "";
  if (is_position()) return label.empty() ? std::to_string(index) : label;
  const auto* text = key.as<std::string>();
  if (text == nullptr) return key_text(key);
  return text->find('\0') == std::string::npos ? *text : json_string(*text);
}

Path path_of(const EntryInfo& entry) {
  const Result<Value> stored = entry.path.empty() ? Value() : Value::decode(entry.path);
  const auto* steps = stored ? stored->as<Value::List>() : nullptr;
  if (steps == nullptr || steps->empty()) return {PathStep::of_key(entry.name)};
  Path path;
  std::ranges::transform(*steps, std::back_inserter(path), step_from);
  return path;
}

Result<std::string> encode(const Path& path) {
  Value::List steps;
  std::ranges::transform(path, std::back_inserter(steps), stored_form);
  return Value(std::move(steps)).encode();
}

std::string name_of(std::span<const PathStep> path) {
  std::string name;
  const char* dot = "";
  for (const PathStep& step : path) {
    if (step.kind != Kind::kObject) (name += std::exchange(dot, ".")) += step.word();
  }
  return name;
}

std::string spelled_out(const Path& path) {
  std::string name;
  for (const PathStep& step : path) {
    const auto* text = step.key.as<std::string>();
    if (step.kind != Kind::kObject) {
      name += "[" + (text != nullptr ? json_string(*text) : step.word()) + "]";
    }
  }
  return name;
}

Status rename(EntryInfo& entry, const std::string& name) {
  if (name == entry.name) return {};
  CKPT_TRY(check_name(name));
  if (!entry.path.empty()) {
    CKPT_LET(entry.path, encode(renamed(path_of(entry), name)));
  }
  entry.name = name;
  return {};
}

}  // namespace ckpt::layout
