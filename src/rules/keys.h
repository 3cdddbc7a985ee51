// Typed values from a TOML table, with errors that name the file and the line.
#pragma once

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <set>

#include "base/status.h"
#include "base/text.h"
#include "rules/rules.h"

namespace ckpt::rules {

// Reads one table's keys. It keeps the first problem, so that reading can go straight on.
class Keys {
 public:
  Keys(const toml::table& table, const std::string& file, Status& status)
      : table_(table), file_(file), status_(status) {}

  [[nodiscard]] std::string place() const { return place_of(table_); }
  [[nodiscard]] bool has(std::string_view key) const { return table_.contains(key); }
  void refuse(std::string_view why) { refuse(table_, why); }

  // Each of a list's items, or the one that stands in its place.
  template <typename Take>
  void each(std::string_view key, Take take) {
    const toml::node* node = find(key);
    if (node == nullptr) return;
    if (!node->is_array()) return take(*node);
    if (node->as_array()->empty()) refuse(*node, fmt::format("{} is empty", key));
    for (const toml::node& item : *node->as_array()) take(item);
  }

  template <typename T>
  void get(std::string_view key, T& into) {
    if (const toml::node* node = find(key)) read(key, *node, into);
  }
  template <typename T>
  void get(std::string_view key, std::optional<T>& into) {
    if (const toml::node* node = find(key)) read(key, *node, into.emplace());
  }
  template <typename T>
  void get(std::string_view key, std::vector<T>& into) {
    if (has(key)) into.clear();
    each(key, [&](const toml::node& node) {
      T item{};
      read(key, node, item);
      into.push_back(std::move(item));
    });
  }

  // The position of the key's word among the words.
  std::optional<std::size_t> choice(std::string_view key,
                                    std::initializer_list<std::string_view> words) {
    std::optional<std::string> word;
    get(key, word);
    if (!word) return std::nullopt;
    const auto* found = std::ranges::find(words, *word);
    if (found != words.end()) return found - words.begin();
    refuse(*find(key), fmt::format("{} must be one of {}", key, fmt::join(words, ", ")));
    return std::nullopt;
  }

  template <typename Read>
  void tables(std::string_view key, Read read_table) {
    each(key, [&](const toml::node& node) {
      if (!node.is_table()) return refuse(node, fmt::format("{} must be a table", key));
      Keys inner(*node.as_table(), file_, status_);
      read_table(inner, *node.as_table());
      inner.refuse_others();
    });
  }

  void refuse_others() {
    for (const auto& [key, node] : table_) {
      if (known_.contains(key.str())) continue;
      // A misspelt key is the likely cause of any other problem in its table.
      if (was_fine_) status_ = {};
      return refuse(node, fmt::format("there is no key {}; the keys are {}", in_quotes(key.str()),
                                      fmt::join(known_, ", ")));
    }
  }

 private:
  [[nodiscard]] std::string place_of(const toml::node& node) const {
    return fmt::format("{}:{}", printable(file_), node.source().begin.line);
  }
  void refuse(const toml::node& node, std::string_view why) {
    if (status_) status_ = fail(Code::kInvalid, "{}: {}", place_of(node), why);
  }
  const toml::node* find(std::string_view key) {
    known_.emplace(key);
    return table_.get(key);
  }

  void read(std::string_view key, const toml::node& node, bool& into) {
    if (!node.is_boolean()) return refuse(node, fmt::format("{} must be true or false", key));
    into = node.as_boolean()->get();
  }
  void read(std::string_view key, const toml::node& node, std::string& into) {
    if (!node.is_string()) return refuse(node, fmt::format("{} must be text in quotes", key));
    into = node.as_string()->get();
  }
  template <std::integral Number>
  void read(std::string_view key, const toml::node& node, Number& into) {
    const std::int64_t number = node.is_integer() ? node.as_integer()->get() : -1;
    if (number < 0 || number > kMaxAmount) {
      return refuse(node, fmt::format("{} must be a whole number from 0 to 2^40", printable(key)));
    }
    into = static_cast<Number>(number);
  }
  void read(std::string_view key, const toml::node& node, Amount& into) {
    if (node.is_string()) return read(key, node, into.emplace<std::string>());
    read(key, node, into.emplace<std::int64_t>());
  }
  void read(std::string_view key, const toml::node& node, NamePattern& into) {
    std::string text;
    read(key, node, text);
    const Result<NamePattern> pattern = NamePattern::parse(text);
    if (!pattern) return refuse(node, pattern.error().message);
    into = *pattern;
  }

  const toml::table& table_;
  const std::string& file_;
  Status& status_;
  bool was_fine_ = static_cast<bool>(status_);
  std::set<std::string, std::less<>> known_;
};

}  // namespace ckpt::rules
