// Sizes that the format fixes or that readers and writers both enforce. docs/format.md lists them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ckpt {

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = 1024 * kKiB;
inline constexpr std::uint64_t kGiB = 1024 * kMiB;

inline constexpr std::uint64_t kBlockBytes = 64 * kKiB;  // covered by one checksum
inline constexpr std::uint64_t kPageBytes = 4 * kKiB;    // the alignment of direct I/O

inline constexpr std::size_t kMaxDims = 64;
inline constexpr std::size_t kMaxNameBytes = 4096;
inline constexpr int kMaxValueDepth = 128;
inline constexpr std::uint64_t kMaxValueBytes = 1 * kGiB;  // all of one rank's values
inline constexpr std::uint64_t kMaxFrameBytes = 1536 * kMiB;
inline constexpr std::uint64_t kMaxTensorBytes = std::uint64_t{1} << 56;
inline constexpr std::uint64_t kMaxPieces = std::uint64_t{1} << 25;
inline constexpr int kMaxRanks = 1 << 20;

constexpr std::uint64_t round_down(std::uint64_t n, std::uint64_t unit) { return n / unit * unit; }
constexpr std::uint64_t divide_up(std::uint64_t n, std::uint64_t unit) {
  return (n + unit - 1) / unit;
}
constexpr std::uint64_t round_up(std::uint64_t n, std::uint64_t unit) {
  return divide_up(n, unit) * unit;
}

}  // namespace ckpt
