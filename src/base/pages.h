// Host memory for bulk bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "ckpt/result.h"

namespace ckpt {

// Page-aligned, in huge pages where the kernel allows, and absent from forked children, so that
// a data loader's fork neither copies it nor disturbs I/O into it.
class Pages {
 public:
  static Result<Pages> map(std::uint64_t bytes);
  Pages() = default;
  Pages(Pages&& other) noexcept;
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }
  // Faults the range in now, so that the first copy need not.
  [[nodiscard]] Status populate(std::uint64_t begin, std::uint64_t end) const;

 private:
  std::byte* data_ = nullptr;
  std::uint64_t size_ = 0;
};

// What this process can still take, by the machine's memory and its control groups' limits.
// `system_root` is where /proc and /sys are.
std::optional<std::uint64_t> free_memory_bytes(const std::string& system_root = "");

}  // namespace ckpt
