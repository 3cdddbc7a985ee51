// Helpers for FlatBuffers.
#pragma once

#include <flatbuffers/flatbuffers.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "base/sizes.h"

namespace ckpt {

// Null unless `bytes` hold a well-formed Table.
template <typename Table>
const Table* verified_root(std::string_view bytes) {
  // The verifier asserts on huge buffers, and does not check the alignment of the whole.
  const auto* data = reinterpret_cast<const std::uint8_t*>(bytes.data());
  if (bytes.size() > kMaxFrameBytes || reinterpret_cast<std::uintptr_t>(data) % 8 != 0) {
    return nullptr;
  }
  // No table is under 4 bytes, so only a buffer that lists some many times over has more.
  const auto max_tables = static_cast<flatbuffers::uoffset_t>(bytes.size() / 4 + 1);
  flatbuffers::Verifier verifier(data, bytes.size(), 16, max_tables);
  return verifier.VerifyBuffer<Table>(nullptr) ? flatbuffers::GetRoot<Table>(data) : nullptr;
}

template <typename Table>
std::string_view finished(flatbuffers::FlatBufferBuilder& builder,
                          flatbuffers::Offset<Table> root) {
  builder.Finish(root);
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

inline auto make_bytes(flatbuffers::FlatBufferBuilder& builder, std::string_view bytes) {
  return builder.CreateVector(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size());
}

// An absent vector reads as empty.
inline std::string bytes_of(const flatbuffers::Vector<std::uint8_t>* vector) {
  if (vector == nullptr) return {};
  return {reinterpret_cast<const char*>(vector->data()), vector->size()};
}

template <typename T>
std::vector<T> vector_of(const flatbuffers::Vector<T>* vector) {
  std::vector<T> out(vector == nullptr ? 0 : vector->size());
  if (!out.empty()) std::memcpy(out.data(), vector->Data(), out.size() * sizeof(T));
  return out;
}

}  // namespace ckpt
