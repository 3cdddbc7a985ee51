#include "holding.h"

namespace ckpt::agent {

std::optional<cluster::Object> Holding::parity() const {
  for (const auto& [object, blob] : blobs) {
    if (object.kind == cluster::Object::Kind::kParity) return object;
  }
  return std::nullopt;
}

std::uint64_t Holding::bytes() const {
  std::uint64_t total = 0;
  for (const auto& [object, blob] : blobs) total += blob->bytes();
  return total;
}

std::shared_ptr<proto::HoldingT> Holding::describe() const {
  auto facts = std::make_shared<proto::HoldingT>();
  facts->save = save;
  facts->committed = has(cluster::Object::layout());
  facts->on_disk = !stem.empty();
  for (const auto& [object, blob] : blobs) {
    facts->rebuilt |= blob->rebuilt;
    facts->damaged |= blob->damaged;
  }
  for (const auto& [rank, part] : parts) facts->parts.push_back(part);
  facts->group = group;
  facts->member = member;
  return facts;
}

}  // namespace ckpt::agent
