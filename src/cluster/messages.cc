#include "cluster/messages.h"

#include <cstring>

#include "base/flat.h"
#include "cluster/soundness.h"

namespace ckpt::cluster {
namespace {

struct Header {
  std::array<char, 4> magic = {'c', 'k', 'p', 't'};
  std::uint32_t version = kProtocolVersion;
};

template <std::size_t kIndex = 0>
Result<Message> unpack(const proto::Envelope& envelope) {
  if constexpr (kIndex == std::variant_size_v<Message>) {
    return fail(Code::kInvalid, "a message has an unknown type");
  } else {
    using Native = std::variant_alternative_t<kIndex, Message>;
    using Table = typename Native::TableType;
    if (envelope.body_type() != proto::BodyTraits<Table>::enum_value) {
      return unpack<kIndex + 1>(envelope);
    }
    Native message;
    static_cast<const Table*>(envelope.body())->UnPackTo(&message);
    return Message(std::move(message));
  }
}

}  // namespace

std::string encode(const Message& message) {
  flatbuffers::FlatBufferBuilder builder;
  const auto pack = [&builder]<typename Native>(const Native& body) {
    using Table = typename Native::TableType;
    return proto::CreateEnvelope(builder, proto::BodyTraits<Table>::enum_value,
                                 Table::Pack(builder, &body).Union());
  };
  const Header header;
  return std::string(reinterpret_cast<const char*>(&header), sizeof header)
      .append(finished(builder, std::visit(pack, message)));
}

Result<Message> decode(std::string_view bytes) {
  Header header{.magic = {}};
  if (bytes.size() > sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  if (header.magic != Header().magic) return fail(Code::kInvalid, "a message is malformed");
  if (header.version != kProtocolVersion) {
    return fail(Code::kUnsupported,
                "one side speaks version {} of the protocol, and the other version {}; run one "
                "release of ckpt everywhere",
                header.version, kProtocolVersion);
  }
  const auto* envelope = verified_root<proto::Envelope>(bytes.substr(sizeof header));
  if (envelope == nullptr || envelope->body() == nullptr) {
    return fail(Code::kInvalid, "a message is malformed");
  }
  CKPT_LET(Message message, unpack(*envelope));
  if (!is_sound(message)) return fail(Code::kInvalid, "a message is malformed: it is out of range");
  return message;
}

std::shared_ptr<proto::StandingT> blank_standing() {
  auto standing = std::make_shared<proto::StandingT>();
  standing->rungs.resize(kLevels.size());
  for (auto& each : standing->rungs) each = std::make_shared<proto::RungT>();
  return standing;
}

}  // namespace ckpt::cluster

namespace flatbuffers {

namespace cluster = ckpt::cluster;
namespace proto = ckpt::proto;

proto::Digest Pack(const ckpt::Hash& plain) { return {plain.low, plain.high}; }
ckpt::Hash UnPack(const proto::Digest& packed) { return {packed.low(), packed.high()}; }

proto::Generation Pack(const cluster::Generation& plain) { return {plain.attempt, plain.sequence}; }
cluster::Generation UnPack(const proto::Generation& packed) {
  return {packed.attempt(), packed.sequence()};
}

proto::Object Pack(const cluster::Object& plain) {
  return {static_cast<std::uint8_t>(plain.kind), plain.index, plain.group};
}
cluster::Object UnPack(const proto::Object& packed) {
  return {static_cast<cluster::Object::Kind>(packed.kind()), packed.index(), packed.group()};
}

proto::Part Pack(const cluster::Part& plain) {
  return {plain.rank, plain.bytes, plain.index_bytes, Pack(plain.index_hash)};
}
cluster::Part UnPack(const proto::Part& packed) {
  return {packed.rank(), packed.bytes(), packed.index_bytes(), UnPack(packed.index_hash())};
}

proto::Save Pack(const cluster::Save& plain) {
  return {Pack(plain.generation),
          plain.step,
          Pack(plain.layout_hash),
          plain.layout_bytes,
          plain.world_size,
          cluster::number_of(plain.ceiling),
          cluster::number_of(plain.required)};
}
cluster::Save UnPack(const proto::Save& packed) {
  return {UnPack(packed.generation()),
          packed.step(),
          UnPack(packed.layout_hash()),
          packed.layout_bytes(),
          packed.world_size(),
          static_cast<ckpt::Level>(packed.ceiling()),
          static_cast<ckpt::Level>(packed.required())};
}

}  // namespace flatbuffers
