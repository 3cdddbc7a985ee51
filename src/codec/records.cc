#include "codec/records.h"

#include <algorithm>
#include <utility>

#include "base/sizes.h"
#include "base/text.h"
#include "codec/frame.h"
#include "disk_generated.h"

namespace ckpt::codec {
namespace {

using flatbuffers::FlatBufferBuilder;
using flatbuffers::Offset;

std::vector<std::string> strings_of(const flatbuffers::Vector<Offset<flatbuffers::String>>* list) {
  std::vector<std::string> out;
  if (list != nullptr) {
    for (const flatbuffers::String* text : *list) out.push_back(text->str());
  }
  return out;
}

Hash hash_from(const disk::Hash* hash) {
  return hash == nullptr ? Hash() : Hash{hash->low(), hash->high()};
}

// This also keeps a file from leading a reader out of the run.
Status check_object_name(const std::string& name, bool (*is_name)(std::string_view)) {
  if (is_name(name)) return {};
  return fail(Code::kDamaged, "it refers to {}, which is no object's name", in_quotes(name));
}

Result<Extent> decode_extent(const disk::Extent& stored, std::uint64_t expected_offset) {
  if (stored.codec() > disk::Codec::MAX) {
    return fail(Code::kUnsupported, "it uses codec {}, which this ckpt lacks; upgrade ckpt",
                static_cast<int>(stored.codec()));
  }
  Extent extent{stored.offset(), stored.bytes(), stored.object()->str(), stored.object_offset()};
  bool fits = stored.offset() == expected_offset && stored.offset() % kBlockBytes == 0 &&
              std::max(stored.bytes(), stored.object_offset()) <= kMaxTensorBytes;
  std::uint64_t stored_bytes = stored.bytes();
  if (stored.codec() == disk::Codec::Planes) {
    stored_bytes = 0;
    std::uint64_t left = stored.bytes();
    for (const std::uint32_t length : vector_of(stored.block_bytes())) {
      const std::uint64_t block = std::min(left, kBlockBytes);
      fits = fits && length > 0 && length <= block;
      left -= block;
      extent.packed_ends.push_back(stored_bytes += length);
    }
    fits = fits && left == 0;
  }
  if (fits && stored.stored_bytes() == stored_bytes) return extent;
  return fail(Code::kDamaged, "its extent at offset {} is out of place", stored.offset());
}

Offset<disk::Extent> encode_extent(FlatBufferBuilder& builder, const Extent& extent) {
  std::vector<std::uint32_t> lengths;
  lengths.reserve(extent.packed_ends.size());
  std::uint64_t last = 0;
  for (const std::uint64_t end : extent.packed_ends)
    lengths.push_back(static_cast<std::uint32_t>(end - std::exchange(last, end)));
  const auto object = builder.CreateSharedString(extent.object);
  const auto block_bytes = extent.is_packed() ? builder.CreateVector(lengths) : 0;
  return disk::CreateExtent(builder, extent.offset, extent.bytes, object, extent.object_offset,
                            extent.is_packed() ? last : extent.bytes,
                            extent.is_packed() ? disk::Codec::Planes : disk::Codec::Raw, nullptr,
                            block_bytes);
}

}  // namespace

std::vector<std::string> Manifest::objects() const {
  std::vector<std::string> names = layout_objects;
  for (const PartRecord& part : parts) {
    names.push_back(part.object);
    names.insert(names.end(), part.other_objects.begin(), part.other_objects.end());
  }
  return names;
}

std::uint64_t Manifest::bytes() const {
  std::uint64_t total = 0;
  for (const PartRecord& part : parts) total += part.bytes + part.index_bytes;
  return total;
}

std::uint64_t Manifest::written_bytes() const {
  std::uint64_t total = 0;
  for (const PartRecord& part : parts) total += part.index_offset + part.index_bytes;
  return total;
}

const Extent& PartIndex::extent_at(std::uint64_t offset) const {
  return *(std::ranges::upper_bound(extents, offset, {}, &Extent::offset) - 1);
}

std::set<std::string> PartIndex::objects() const {
  std::set<std::string> names;
  for (const Extent& extent : extents) names.insert(extent.object);
  return names;
}

std::string encode(const Run& run) {
  FlatBufferBuilder builder;
  const auto root = disk::CreateRunDirect(builder, run.id.c_str(), run.created_unix_ms);
  return make_frame(FrameKind::kRun, finished(builder, root));
}

Result<Run> decode_run(std::string_view bytes) {
  CKPT_LET(const auto* stored, only_frame<disk::Run>(bytes, FrameKind::kRun));
  return Run{stored->id()->str(), stored->created_unix_ms()};
}

std::string encode(const Manifest& manifest) {
  FlatBufferBuilder builder;
  std::vector<Offset<disk::Part>> parts;
  for (const PartRecord& part : manifest.parts) {
    const auto object = builder.CreateString(part.object);
    const auto others =
        part.other_objects.empty() ? 0 : builder.CreateVectorOfStrings(part.other_objects);
    const disk::Hash hash(part.index_hash.low, part.index_hash.high);
    parts.push_back(disk::CreatePart(builder, object, part.bytes, part.index_offset,
                                     part.index_bytes, &hash, others));
  }
  std::vector<Offset<disk::Attachment>> attachments;
  for (const auto& [name, content] : manifest.attachments) {
    const auto its_name = builder.CreateString(name);
    attachments.push_back(disk::CreateAttachment(builder, its_name, make_bytes(builder, content)));
  }
  const auto attachment_list = attachments.empty() ? 0 : builder.CreateVector(attachments);
  const auto run_id = builder.CreateString(manifest.run_id);
  const auto layouts = builder.CreateVectorOfStrings(manifest.layout_objects);
  const auto part_list = builder.CreateVector(parts);
  const disk::Hash hash(manifest.layout_hash.low, manifest.layout_hash.high);
  const Generation origin = manifest.origin.value_or(Generation());
  const auto root = disk::CreateManifest(
      builder, run_id, manifest.id.generation.attempt, manifest.id.generation.sequence,
      manifest.id.step, manifest.created_unix_ms, 0, &hash, layouts, part_list,
      manifest.retention.keep, manifest.retention.keep_every, origin.attempt, origin.sequence,
      manifest.ranks, attachment_list);
  return make_frame(FrameKind::kManifest, finished(builder, root));
}

Result<Manifest> decode_manifest(std::string_view bytes) {
  CKPT_LET(const auto* stored, only_frame<disk::Manifest>(bytes, FrameKind::kManifest));
  if (const auto features = strings_of(stored->features()); !features.empty()) {
    return fail(Code::kUnsupported, "it needs the feature {}, which this ckpt lacks; upgrade ckpt",
                in_quotes(features[0]));
  }
  Manifest manifest{.run_id = stored->run_id()->str(),
                    .id = {{stored->attempt(), stored->sequence()}, stored->step()},
                    .created_unix_ms = stored->created_unix_ms(),
                    .layout_hash = hash_from(stored->layout_hash()),
                    .layout_objects = strings_of(stored->layout_objects()),
                    .retention = {stored->keep(), stored->keep_every()},
                    .ranks = stored->world_size()};
  if (stored->attachments() != nullptr) {
    for (const disk::Attachment* each : *stored->attachments())
      manifest.attachments.push_back({each->name()->str(), std::string(bytes_of(each->content()))});
  }
  if (stored->origin_attempt() != 0)
    manifest.origin = {stored->origin_attempt(), stored->origin_sequence()};
  if (stored->parts()->size() > kMaxRanks) {
    return fail(Code::kDamaged, "it lists {} parts, and at most {} are allowed",
                stored->parts()->size(), kMaxRanks);
  }
  if (stored->parts()->size() == 0 || manifest.ranks > stored->parts()->size() ||
      manifest.layout_objects.empty()) {
    return fail(Code::kDamaged, "it lists {} parts and {} layouts", stored->parts()->size(),
                manifest.layout_objects.size());
  }
  for (const disk::Part* part : *stored->parts()) {
    if (std::max(part->bytes(), part->index_offset()) > kMaxTensorBytes ||
        part->index_bytes() > kMaxFrameBytes) {
      return fail(Code::kDamaged, "part {} has more than the {} allowed, or its index more than {}",
                  manifest.parts.size(), bytes_text(kMaxTensorBytes), bytes_text(kMaxFrameBytes));
    }
    manifest.parts.push_back({part->object()->str(), part->bytes(), part->index_offset(),
                              part->index_bytes(), hash_from(part->index_hash()),
                              strings_of(part->other_objects())});
  }
  for (const std::string& name : manifest.objects())
    CKPT_TRY(check_object_name(name, is_object_name));
  return manifest;
}

std::string encode(const PartIndex& index) {
  FlatBufferBuilder builder(kKiB + std::span(index.checksums).size_bytes() +
                            std::span(index.fingerprints).size_bytes());
  std::vector<Offset<disk::Extent>> extents;
  extents.reserve(index.extents.size());
  for (const Extent& extent : index.extents) extents.push_back(encode_extent(builder, extent));
  std::vector<Offset<disk::EncodedValue>> values;
  values.reserve(index.values.size());
  for (const std::string& value : index.values) {
    values.push_back(disk::CreateEncodedValue(builder, make_bytes(builder, value)));
  }
  std::vector<disk::Hash> fingerprints;
  fingerprints.reserve(index.fingerprints.size());
  for (const Hash& each : index.fingerprints) fingerprints.emplace_back(each.low, each.high);
  const auto root = disk::CreatePartIndexDirect(
      builder, index.bytes, &extents, &index.checksums, &values,
      fingerprints.empty() ? nullptr : &fingerprints, index.audited_blocks);
  return make_frame(FrameKind::kPartIndex, finished(builder, root));
}

Result<PartIndex> decode_part_index(std::string_view bytes, bool (*is_name)(std::string_view)) {
  CKPT_LET(const auto* stored, only_frame<disk::PartIndex>(bytes, FrameKind::kPartIndex));
  PartIndex index{.bytes = stored->bytes(),
                  .checksums = vector_of(stored->crc32c()),
                  .audited_blocks = stored->audited_blocks()};
  std::uint64_t covered = 0;
  for (const disk::Extent* extent : *stored->extents()) {
    CKPT_LET(index.extents.emplace_back(), decode_extent(*extent, covered));
    CKPT_TRY(check_object_name(index.extents.back().object, is_name));
    covered += extent->bytes();
    if (covered > kMaxTensorBytes) break;
  }
  if (covered != index.bytes || index.checksums.size() != divide_up(covered, kBlockBytes)) {
    return fail(Code::kDamaged,
                "it has extents of {} bytes and {} checksums for a part of {} bytes", covered,
                index.checksums.size(), index.bytes);
  }
  if (const auto* fingerprints = stored->fingerprints()) {
    if (fingerprints->size() != index.checksums.size()) {
      return fail(Code::kDamaged, "it has {} fingerprints for {} blocks", fingerprints->size(),
                  index.checksums.size());
    }
    // The verifier does not check that a list of structs is aligned.
    index.fingerprints.resize(fingerprints->size());
    std::copy_n(fingerprints->Data(), fingerprints->size() * sizeof(Hash),
                reinterpret_cast<std::uint8_t*>(index.fingerprints.data()));
  }
  for (const disk::EncodedValue* value : *stored->values())
    index.values.push_back(bytes_of(value->cbor()));
  return index;
}

}  // namespace ckpt::codec
