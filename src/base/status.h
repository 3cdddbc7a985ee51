// Making and passing on errors.
#pragma once

#include <fmt/core.h>

#include <string_view>

#include "ckpt/result.h"

namespace ckpt {

template <typename... Args>
Error fail(Code code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

// "cannot <action> <path>: <the text of error_number>"
Error system_error(int error_number, std::string_view action, std::string_view path);

inline Error with_context(std::string_view context, const Error& error) {
  return fail(error.code, "{}: {}", context, error.message);
}

}  // namespace ckpt

#define CKPT_JOIN_EXPANDED(a, b) a##b
#define CKPT_JOIN(a, b) CKPT_JOIN_EXPANDED(a, b)

// Returns the error of a failed Result.
#define CKPT_TRY(expression)                                            \
  do {                                                                  \
    if (const auto& tried = (expression); !tried) return tried.error(); \
  } while (false)

// As CKPT_TRY, and moves the value into `target`, which may be a declaration.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define CKPT_LET(target, expression)                                        \
  auto CKPT_JOIN(let_, __LINE__) = (expression);                            \
  if (!CKPT_JOIN(let_, __LINE__)) return CKPT_JOIN(let_, __LINE__).error(); \
  target = *std::move(CKPT_JOIN(let_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
