#include "base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

namespace ckpt {
namespace {

// The length of the character that starts `text`, or 0 if it is not valid UTF-8.
std::size_t character_bytes(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const std::size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (text.size() < length) return 0;
  std::uint32_t point = lead & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0) != 0x80) return 0;
    point = (point << 6) | (next & 0x3fU);
  }
  constexpr std::array<std::uint32_t, 5> kLeast = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = point >= 0xd800 && point <= 0xdfff;
  return point < kLeast[length] || point > 0x10ffff || surrogate ? 0 : length;
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t length = character_bytes(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(text[0]);
    const std::size_t length = character_bytes(text);
    const bool c1 = length == 2 && lead == 0xc2 && static_cast<unsigned char>(text[1]) < 0xa0;
    if (length == 0 || lead < 0x20 || lead == 0x7f || c1) {
      out += fmt::format("\\x{:02x}", lead);
      text.remove_prefix(1);
    } else {
      out += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return out;
}

std::string printable_lines(std::string_view text) {
  std::string out;
  for (std::size_t end = 0; (end = text.find('\n')) != std::string_view::npos;) {
    (out += printable(text.substr(0, end))) += '\n';
    text.remove_prefix(end + 1);
  }
  return out + printable(text);
}

std::string in_quotes(std::string_view name) { return "'" + printable(name) + "'"; }

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string bytes_text(std::uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024; ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, kUnits[unit]);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    std::string_view piece = text.substr(start, end - start);
    piece.remove_prefix(std::min(piece.find_first_not_of(' '), piece.size()));
    pieces.push_back(piece.substr(0, piece.find_last_not_of(' ') + 1));
    start = end + 1;
  }
  return pieces;
}

Result<std::uint64_t> parse_bytes(std::string_view text) {
  double amount = -1;
  const char* end = std::from_chars(text.begin(), text.end(), amount, std::chars_format::fixed).ptr;
  std::string unit(end, text.end());
  std::erase(unit, ' ');
  for (char& letter : unit)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const std::size_t power = unit.empty() ? 0 : std::string_view("kmgt").find(unit[0]) + 1;
  if (power > 0) unit.erase(0, 1);
  amount *= std::pow(power > 0 && unit == "b" ? 1000.0 : 1024.0, static_cast<double>(power));
  const bool known = unit.empty() || unit == "b" || (power > 0 && (unit == "i" || unit == "ib"));
  if (known && amount >= 1 && amount < 0x1p60) return static_cast<std::uint64_t>(amount);
  return Error{Code::kInvalid, in_quotes(text) + " is not a size, such as 512MiB or 2GiB"};
}

std::string dims_text(std::span<const std::int64_t> dims) {
  return fmt::format("[{}]", fmt::join(dims, ", "));
}

std::string duration_text(std::chrono::milliseconds time) {
  return fmt::format("{:g} s", static_cast<double>(time.count()) / 1000);
}

std::string ranks_text(std::span<const int> ranks) {
  const std::size_t shown = std::min<std::size_t>(ranks.size(), 8);
  std::string out =
      fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks.first(shown), ", "));
  if (shown < ranks.size()) out += fmt::format(" and {} more", ranks.size() - shown);
  return out;
}

std::string names_text(std::span<const std::string> names) {
  const std::size_t shown = std::min<std::size_t>(names.size(), 8);
  std::string text = printable(fmt::format("{}", fmt::join(names.first(shown), ", ")));
  if (shown < names.size()) text += fmt::format(" and {} more", names.size() - shown);
  return text;
}

std::string list_text(std::span<const std::string> lines) {
  const std::size_t shown = std::min<std::size_t>(lines.size(), 500);
  std::string out;
  for (const std::string& line : lines.first(shown)) out += "\n  " + line;
  if (shown < lines.size()) out += fmt::format("\n  and {} more", lines.size() - shown);
  return out;
}

}  // namespace ckpt
