#include "ckpt/dtype.h"

#include <array>

namespace ckpt {
namespace {

struct Row {
  std::string_view name;
  std::size_t bytes;
};

// In the order of the enum.
// clang-format off
constexpr auto kRows = std::to_array<Row>({
    {"bool", 1}, {"uint8", 1}, {"int8", 1}, {"uint16", 2}, {"int16", 2}, {"uint32", 4},
    {"int32", 4}, {"uint64", 8}, {"int64", 8},
    {"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"float64", 8},
    {"complex32", 4}, {"complex64", 8}, {"complex128", 16},
    {"float8_e4m3fn", 1}, {"float8_e4m3fnuz", 1}, {"float8_e5m2", 1}, {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"float4_e2m1fn_x2", 1},
    {"bits8", 1}, {"bits16", 2}, {"bits1x8", 1}, {"bits2x4", 1}, {"bits4x2", 1},
    {"uint1", 1}, {"uint2", 1}, {"uint3", 1}, {"uint4", 1}, {"uint5", 1}, {"uint6", 1}, {"uint7", 1},
    {"int1", 1}, {"int2", 1}, {"int3", 1}, {"int4", 1}, {"int5", 1}, {"int6", 1}, {"int7", 1},
});
// clang-format on
static_assert(kRows.size() == kDtypeCount);

}  // namespace

std::string_view dtype_name(Dtype dtype) { return kRows.at(static_cast<std::size_t>(dtype)).name; }

std::size_t dtype_bytes(Dtype dtype) { return kRows.at(static_cast<std::size_t>(dtype)).bytes; }

std::optional<Dtype> parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < kRows.size(); ++i) {
    if (kRows[i].name == name) return static_cast<Dtype>(i);
  }
  return std::nullopt;
}

}  // namespace ckpt
