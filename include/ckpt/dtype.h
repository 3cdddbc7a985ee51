#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "ckpt/result.h"

namespace ckpt {

// Element types. ckpt moves bits and never converts them.
// The numbers are shared with the C API and never change; files hold the names.
enum class Dtype : std::uint8_t {
  kBool,
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kUint64,
  kInt64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
  kFloat8E4m3fn,
  kFloat8E4m3fnuz,
  kFloat8E5m2,
  kFloat8E5m2fnuz,
  kFloat8E8m0fnu,
  kFloat4E2m1fnX2,
  kBits8,
  kBits16,
  kBits1x8,
  kBits2x4,
  kBits4x2,
  // PyTorch gives each of these a whole byte.
  kUint1,
  kUint2,
  kUint3,
  kUint4,
  kUint5,
  kUint6,
  kUint7,
  kInt1,
  kInt2,
  kInt3,
  kInt4,
  kInt5,
  kInt6,
  kInt7,
};

inline constexpr int kDtypeCount = static_cast<int>(Dtype::kInt7) + 1;

// PyTorch's spelling without its prefix, such as "bfloat16". The text is NUL-terminated.
CKPT_API std::string_view dtype_name(Dtype dtype);
CKPT_API std::size_t dtype_bytes(Dtype dtype);
CKPT_API std::optional<Dtype> parse_dtype(std::string_view name);

}  // namespace ckpt
