// Tables, times and values as the commands show them.
#pragma once

#include <string>
#include <vector>

#include "commands.h"

namespace ckpt::cli {

using Row = std::vector<std::string>;

// The first row is the heading. `alignment` has an 'l' or an 'r' for each column.
std::string table(const std::vector<Row>& rows, std::string_view alignment);

std::string utc_text(std::int64_t unix_ms);
// "1 step", "2 steps"
std::string count_text(std::size_t count, std::string_view noun);

// For a key that is known to be new. Looking for it first would take quadratic time.
void add_member(Json& object, const std::string& key, Json value);
// For display: what JSON lacks is shown as text, so this cannot always be turned back.
Json json_of(const Value& value);
std::string json_text(const Json& json, int indent);

}  // namespace ckpt::cli
