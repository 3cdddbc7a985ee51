#include "codec/frame.h"

#include <array>
#include <bit>
#include <cstring>

#include "base/checksum.h"
#include "base/sizes.h"

namespace ckpt::codec {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr std::array<char, 8> kMagic = {'\x89', 'c', 'k', 'p', 't', '\r', '\n', '\x1a'};

// The same in every version, so that a newer file can be told from a damaged one.
struct Header {
  std::array<char, 8> magic;
  std::uint32_t version;
  FrameKind kind;
  std::uint64_t payload_bytes;
  std::uint32_t payload_crc;
  std::uint32_t header_crc;
};
static_assert(sizeof(Header) == 32);

}  // namespace

std::string make_frame(FrameKind kind, std::string_view payload, std::uint32_t version) {
  std::string frame(sizeof(Header), '\0');
  frame += payload;
  frame.resize(round_up(frame.size(), 8));
  const std::size_t bytes = frame.size() - sizeof(Header);
  Header header{kMagic, version, kind, bytes, crc32c(frame.data() + sizeof(Header), bytes), 0};
  header.header_crc = crc32c(&header, offsetof(Header, header_crc));
  std::memcpy(frame.data(), &header, sizeof header);
  return frame;
}

Result<std::string_view> take_payload(std::string_view& bytes, FrameKind kind) {
  Header header{};
  if (bytes.size() < sizeof header) return fail(Code::kDamaged, "it is cut short");
  std::memcpy(&header, bytes.data(), sizeof header);
  if (header.magic != kMagic ||
      header.header_crc != crc32c(&header, offsetof(Header, header_crc))) {
    return fail(Code::kDamaged, "its header fails its checksum");
  }
  if (header.version != kFormatVersion) {
    return fail(Code::kUnsupported,
                "it has format version {}, and this ckpt reads version {}; upgrade ckpt",
                header.version, kFormatVersion);
  }
  if (header.kind != kind) return fail(Code::kDamaged, "it is another kind of ckpt file");
  if (header.payload_bytes > bytes.size() - sizeof header) {
    return fail(Code::kDamaged, "it is cut short");
  }
  const std::string_view payload = bytes.substr(sizeof header, header.payload_bytes);
  if (crc32c(payload.data(), payload.size()) != header.payload_crc) {
    return fail(Code::kDamaged, "its content fails its checksum");
  }
  bytes.remove_prefix(sizeof header + payload.size());
  return payload;
}

}  // namespace ckpt::codec
