// The directory of a zip archive, with ZIP64, that fills a window. Tensors are read where they lie,
// and no library will do for finding that: libzip does not tell where a member's bytes start, and
// Debian 12's minizip 1.1 misreads sizes and offsets beyond 4 GiB.
#pragma once

#include <string>
#include <vector>

#include "foreign/file.h"

namespace ckpt::foreign {

struct ZipMember {
  std::string name;
  std::uint64_t offset = 0;  // of its bytes, which lie inside the window
  std::uint64_t bytes = 0;   // as stored
  std::uint32_t crc = 0;
  bool is_plain = true;  // neither compressed nor encrypted
};

// In the order of their offsets. They do not overlap.
Result<std::vector<ZipMember>> read_zip_directory(const Window& window);

// Continues a CRC-32 from 0.
std::uint32_t zip_crc(std::span<const std::byte> data, std::uint32_t so_far);
// Passes a member that has no CRC: torch.save can be told to leave them zero.
Status check_crc(const Window& window, const ZipMember& member, std::uint32_t found);

}  // namespace ckpt::foreign
