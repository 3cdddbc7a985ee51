#include "sidecar/view.h"

#include "codec/records.h"
#include "net/messages.h"

namespace ckpt::sidecar {
namespace {

using cluster::Object;

constexpr std::uint64_t kMetadataWindowBytes = 256 * kKiB;

}  // namespace

Result<std::shared_ptr<View>> View::open(Terms terms) {
  auto view = std::make_shared<View>(std::move(terms));
  CKPT_LET(view->line_, view->connect(kMetadataWindowBytes));
  return view;
}

Result<View::Line> View::connect(std::uint64_t window_bytes) const {
  Line line;
  CKPT_LET(const Descriptor window, shared_memory("ckpt-window", window_bytes));
  CKPT_LET(line.window, Pages::share(window.get()));
  CKPT_LET(line.channel, net::Channel::connect(terms_.socket));
  proto::OpenT request;
  request.run = terms_.run.id;
  if (terms_.atlas) {
    request.generation = terms_.atlas->save().generation;
    request.sources = terms_.atlas->inventories();
  }
  if (terms_.store) request.root = terms_.store->path("");
  request.sharers = terms_.sharers;
  CKPT_TRY(line.channel->send(cluster::encode(std::move(request)), window.get()));
  CKPT_TRY(await(*line.channel));
  return line;
}

Status View::await(net::Channel& channel, Descriptor* attached, Level* level) const {
  const auto receive = [&]() -> Result<proto::FetchedT> {
    CKPT_LET(net::Packet packet, channel.await(Clock::now() + Millis(terms_.run.timeout_ms)));
    if (attached != nullptr) *attached = std::move(packet.attached);
    return cluster::decode_as<proto::FetchedT>(packet.bytes);
  };
  const Result<proto::FetchedT> answer = receive();
  // The save may be sound, so this is no reason to take an older one.
  if (!answer)
    return fail(Code::kIo, "the agent at {}: {}", printable(terms_.socket), answer.error().message);
  if (level != nullptr) *level = static_cast<Level>(answer->level);
  return answer->code == 0 ? Status() : Error{Code::kDamaged, answer->error};
}

void View::note(Level level) {
  for (Level seen = farthest_; seen < level && !farthest_.compare_exchange_weak(seen, level);) {
  }
}

const View::Loan& View::borrow(std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  const auto [at, fresh] = loans_.try_emplace(rank);
  Descriptor file;
  if (fresh && line_.channel->send(cluster::encode(proto::BorrowT{.rank = rank})) &&
      await(*line_.channel, &file, &at->second.level)) {
    if (Result<Pages> slot = Pages::share(file.get(), false)) at->second.slot = *std::move(slot);
  }
  return at->second;
}

std::string View::path(std::string_view name) const {
  return terms_.store ? terms_.store->path(name)
                      : fmt::format("the agents' {}", name.empty() ? "memory and disks" : name);
}

std::string View::manifest() const {
  const cluster::Save& save = terms_.atlas->save();
  codec::Manifest manifest{
      .run_id = terms_.run.uuid,
      .id = terms_.id,
      .layout_hash = save.layout_hash,
      .layout_objects = {codec::layout_name(save.generation, save.layout_hash, 0)}};
  for (const auto& [rank, part] : terms_.atlas->parts()) {
    manifest.parts.push_back({codec::part_name(save.generation, rank),
                              part.bytes,
                              part.bytes,
                              part.index_bytes,
                              part.index_hash,
                              {}});
  }
  return codec::encode(manifest);
}

Result<std::string> View::read_object(const Object& object, std::uint64_t begin,
                                      std::uint64_t end) {
  const std::lock_guard lock(mutex_);
  std::string bytes;
  for (std::uint64_t at = round_down(begin, kBlockBytes); at < end; at += kMetadataWindowBytes) {
    const std::uint64_t count = std::min(kMetadataWindowBytes, round_up(end, kBlockBytes) - at);
    Level level = Level::kMemory;
    CKPT_TRY(line_.channel->send(
        cluster::encode(proto::FetchT{.object = object, .offset = at, .bytes = count})));
    CKPT_TRY(await(*line_.channel, nullptr, &level));
    note(level);
    bytes.append(reinterpret_cast<const char*>(line_.window.data()), count);
  }
  return bytes.substr(begin % kBlockBytes, end - begin);
}

Result<std::string> View::read(const std::string& name, std::uint64_t offset,
                               std::uint64_t max_bytes) {
  if (terms_.store) {
    note(Level::kStore);
    return terms_.store->read(name, offset, max_bytes);
  }
  if (name == codec::in_folder(codec::kSteps, codec::manifest_name(terms_.id))) return manifest();
  const auto object = codec::parse_object_name(name.substr(name.find('/') + 1));
  if (!object) return fail(Code::kNotFound, "{} does not exist", path(name));
  if (object->is_layout) return read_object(Object::layout(), 0, terms_.atlas->save().layout_bytes);
  return read_object(Object::part(object->rank), offset, offset + max_bytes);
}

Result<std::unique_ptr<store::Lease>> View::lease(const std::string& name, store::Access access) {
  if (terms_.store) return terms_.store->lease(name, access);
  return std::make_unique<store::Lease>();
}

}  // namespace ckpt::sidecar
