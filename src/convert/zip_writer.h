// Laying out a zip as PyTorch does: stored entries that start at multiples of 64 bytes. The
// pump fills in the tensors later, which a library that streams its members cannot allow.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "convert/output.h"

namespace ckpt::convert {

// The zip starts at the body's present end. The body must outlive the writer.
class ZipWriter {
 public:
  explicit ZipWriter(Body& body) : body_(body), start_(body.size()) {}

  void add(std::string name, std::string bytes);
  void add(std::string name, codec::Elements elements, Dtype dtype);
  void finish();

 private:
  struct Entry {
    std::string name;
    std::uint64_t bytes = 0;
    std::uint64_t offset = 0;  // of its header
    std::uint32_t crc = 0;
    std::optional<std::size_t> sum;  // where a tensor's CRC will be
  };
  void add_header(const Entry& entry);
  static std::string directory_line(const Entry& entry, std::uint32_t crc);

  Body& body_;
  std::uint64_t start_;
  std::vector<Entry> entries_;
};

}  // namespace ckpt::convert
