// Writing a member's data and parity to the node's disk.
#include "copier.h"

namespace ckpt::agent {
namespace {

Result<Holding> write(Job& job, Disk& disk, const std::string& stem) {
  proto::DiskRecordT record;
  record.run = job.run;
  record.holding = std::make_shared<proto::HoldingT>(disk_share(*job.task));
  const auto contents = contents_of(*record.holding);
  std::uint64_t total = 0;
  for (const auto& [object, bytes] : contents) total += bytes;
  CKPT_LET(auto writer, disk.writer(stem, total));
  Copier copier(job, job.commons.disk_pace, std::move(writer));
  for (const auto& [object, bytes] : contents) CKPT_TRY(copier.append(object, bytes));
  CKPT_TRY(copier.finish(""));
  record.crc32c = copier.checksums();
  return disk.commit(stem, record);
}

}  // namespace

proto::HoldingT disk_share(const proto::TaskT& task) {
  proto::HoldingT facts;
  facts.save = task.save;
  facts.committed = true;
  facts.on_disk = true;
  facts.parts = task.parts;
  facts.group = task.group;
  facts.member = task.member;
  return facts;
}

Result<Holding> persist(Job& job, Disk& disk) {
  disk.purge();  // the limit counts these as gone
  CKPT_LET(const std::string stem, disk.new_stem(job.run->id, job.task->save.generation));
  Result<Holding> holding = write(job, disk, stem);
  if (!holding) disk.doom(stem);
  return holding;
}

}  // namespace ckpt::agent
