#include "rules/problems.h"

#include "base/status.h"
#include "base/text.h"

namespace ckpt::rules {

void Problems::add(std::string_view name, std::string_view why) {
  lines_.push_back(fmt::format("{}: {}", in_quotes(name), why));
}

std::optional<Naming> Problems::identify(const Rules& rules, const Tensor& tensor, Side side) {
  // A group may be labelled with a parameter's name, but belongs to no single one.
  if (tensor.is_value && tensor.name.find("param_groups") != std::string::npos) return std::nullopt;
  Result<std::optional<Naming>> naming = rules::identify(rules, tensor.name, side);
  if (!naming) {
    add(tensor.name, naming.error().message);
    return std::nullopt;
  }
  const bool is_listed = *naming && !(*naming)->rule->local.text().empty();
  if (tensor.is_value) return is_listed ? *std::move(naming) : std::nullopt;
  const std::size_t state = tensor.name.find("state.");
  const bool is_positional = state != std::string::npos &&
                             std::isdigit(static_cast<unsigned char>(tensor.name[state + 6])) != 0;
  // `otherwise` must not swallow the state of weights that are cut.
  if (*naming && (is_listed || !is_positional || rules.list.empty())) return *std::move(naming);
  add(tensor.name, "no rule matches it");
  (is_positional ? any_positional_ : any_unmatched_) = true;
  return std::nullopt;
}

Status Problems::status(const Scheme& scheme) const {
  if (lines_.empty()) return {};
  const auto& texts = scheme.rules->texts;
  return fail(Code::kMismatch, "the tensors do not fit the layout {}{}:{}{}{}", scheme.mesh.text(),
              texts.empty() ? "" : " with the rules " + in_quotes(texts.back().name),
              list_text(lines_),
              any_unmatched_ ? "\nAdd rules for them; a file of rules can extend a preset." : "",
              any_positional_ ? "\nThis optimizer knows its parameters only by position. If those "
                                "are the model's, in order, add positions = \"model\" to the rules."
                              : "");
}

}  // namespace ckpt::rules
