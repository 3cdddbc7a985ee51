// Turning things into text for messages and tables.
#pragma once

#include <charconv>
#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/result.h"

namespace ckpt {

bool is_utf8(std::string_view text);
// `text` with control characters and invalid UTF-8 written as \xNN, so that a name can neither
// steer a terminal nor forge a line of a log.
std::string printable(std::string_view text);
// Likewise, but line breaks stay.
std::string printable_lines(std::string_view text);
std::string in_quotes(std::string_view name);
// With its quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

std::string bytes_text(std::uint64_t bytes);                 // "1.5 GiB"
std::string dims_text(std::span<const std::int64_t> dims);   // "[8, 4]"
std::string duration_text(std::chrono::milliseconds time);   // "2.5 s"
std::string ranks_text(std::span<const int> ranks);          // "rank 2", "ranks 0, 1 and 9 more"
std::string names_text(std::span<const std::string> names);  // "a, b and 9 more"
// The lines, each on its own and indented, for the body of a message. A long list is cut.
std::string list_text(std::span<const std::string> lines);

// The pieces between separators, without the spaces around them.
std::vector<std::string_view> split(std::string_view text, char separator);
// If all of the text is one decimal number.
template <typename Number>
std::optional<Number> number_in(std::string_view text) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}
// "512MiB", "1.5 GB" or "4096". K, M, G and T alone are binary.
Result<std::uint64_t> parse_bytes(std::string_view text);

}  // namespace ckpt
