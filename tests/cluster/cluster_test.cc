// The parts of src/cluster that need no process.
#include <fcntl.h>

#include <set>
#include <thread>

#include "base/text.h"
#include "cluster/atlas.h"
#include "cluster/grouping.h"
#include "cluster/shared_slot.h"
#include "support/support.h"

namespace ckpt::test {
namespace {

using cluster::Candidate;
using cluster::SharedSlot;

std::vector<Candidate> racks_of(int racks, int nodes_each) {
  std::vector<Candidate> nodes;
  for (int i = 0; i < racks * nodes_each; ++i) {
    const std::string rack(1, static_cast<char>('a' + i / nodes_each));
    nodes.push_back({rack + std::to_string(i), rack, {{static_cast<std::uint32_t>(i), 100, 1}}});
  }
  return nodes;
}

std::vector<std::string> domains_of(const std::vector<std::shared_ptr<proto::GroupT>>& groups) {
  std::vector<std::string> all;
  for (const auto& group : groups) {
    all.emplace_back();
    for (const auto& member : group->members) all.back() += member->node[0];
  }
  return all;
}

using Domains = std::vector<std::string>;

TEST(Grouping, DealsEachDomainOutOverTheGroups) {
  EXPECT_EQ(domains_of(cluster::form_groups(racks_of(4, 3), 1, 4)),
            Domains({"abcd", "abcd", "abcd"}));
  EXPECT_EQ(domains_of(cluster::form_groups(racks_of(3, 4), 2, 6)), Domains({"aabbcc", "aabbcc"}));
}

TEST(Grouping, NeverLeavesAGroupTooSmallForItsParity) {
  for (int nodes = 1; nodes < 26; ++nodes) {
    std::size_t grouped = 0;
    for (const auto& group : cluster::form_groups(racks_of(nodes, 1), 2, 3)) {
      EXPECT_GT(group->members.size(), 2);
      grouped += group->members.size();
    }
    EXPECT_EQ(grouped, nodes < 3 ? 0 : nodes);
  }
}

TEST(Grouping, TakesIdleNodesOnlyToMakeUpTheNumberAndFromOtherDomains) {
  std::vector<Candidate> nodes = racks_of(3, 2);
  for (std::size_t i = 1; i < nodes.size(); ++i) nodes[i].parts.clear();
  EXPECT_EQ(domains_of(cluster::form_groups(nodes, 1, 8)), Domains({"ab"}));
  EXPECT_EQ(domains_of(cluster::form_groups(nodes, 2, 8)), Domains({"abc"}));
}

TEST(SharedSlots, APinAndAWriteExcludeEachOther) {
  SharedSlot agent = must(SharedSlot::create(kBlockBytes));
  SharedSlot trainer = must(SharedSlot::attach(Descriptor(dup(agent.descriptor()))));
  EXPECT_EQ(agent.id(), trainer.id());
  EXPECT_FALSE(trainer.take(3));
  ASSERT_TRUE(agent.assign(3));
  const cluster::Stamp first = must(trainer.take(3));
  EXPECT_FALSE(agent.pin(first) || agent.assign(4) || agent.retire(false) || trainer.take(3));
  ASSERT_TRUE(trainer.seal(first, {3, 1}) && agent.pin(first));
  trainer.clear(first);
  EXPECT_FALSE(trainer.take(3) || agent.retire(false));
  EXPECT_EQ(agent.generation(), codec::Generation(3, 1));

  agent.unpin();
  const cluster::Stamp second = must(trainer.take(3));
  EXPECT_FALSE(agent.holds(first) || agent.pin(first));
  ASSERT_TRUE(agent.retire(true));
  EXPECT_FALSE(trainer.seal(second, {3, 2}) || trainer.take(3, true));
}

TEST(SharedSlots, AnEarlierAttemptCannotTakeASlotThatWasPassedOn) {
  SharedSlot slot = must(SharedSlot::create(kBlockBytes));
  ASSERT_TRUE(slot.assign(1) && slot.assign(2));
  EXPECT_FALSE(slot.take(1, true));
  EXPECT_TRUE(slot.take(2));
}

TEST(SharedSlots, PinnedContentNeverChangesUnderARacingWriter) {
  SharedSlot slot = must(SharedSlot::create(kBlockBytes));
  ASSERT_TRUE(slot.assign(1));
  auto* content = reinterpret_cast<cluster::Stamp*>(slot.data());
  std::atomic<cluster::Stamp> sealed{0};
  std::atomic<bool> done{false};
  std::thread writer([&] {
    for (; !done; std::this_thread::yield()) {
      const auto stamp = slot.take(1);
      if (!stamp) continue;
      *content = *stamp;
      slot.seal(*stamp, {1, *stamp});
      sealed = *stamp;
    }
  });
  std::set<cluster::Stamp> seen;
  for (; seen.size() < 50; std::this_thread::yield()) {
    const cluster::Stamp stamp = sealed;
    if (!slot.pin(stamp)) continue;
    std::this_thread::yield();
    EXPECT_EQ(*content, stamp);
    seen.insert(stamp);
    slot.unpin();
  }
  done = true;
  writer.join();
}

TEST(SharedSlots, AFileThatCouldShrinkIsRefused) {
  const Scratch scratch;
  write_file(scratch.path("file"), std::string(kBlockBytes + kPageBytes, '\0'));
  EXPECT_TRUE(fails(SharedSlot::attach(Descriptor(open(scratch.path("file").c_str(), O_RDWR))),
                    Code::kInvalid, {"sealed"}));
}

proto::CensusT sample_census() {
  proto::CensusT census;
  const auto group = cluster::form_groups(racks_of(3, 1), 1, 8)[0];
  for (std::uint32_t member = 0; member < 3; ++member) {
    auto holding = std::make_shared<proto::HoldingT>();
    holding->save = {.generation = {1, 1}, .world_size = 3};
    holding->committed = true;
    holding->parts = group->members[member]->parts;
    holding->group = group;
    holding->member = member;
    census.inventories.push_back(std::make_shared<proto::InventoryT>());
    census.inventories.back()->holdings = {holding};
  }
  return census;
}

TEST(ClusterMessages, AnotherVersionIsNamed) {
  std::string bytes = cluster::encode(proto::BeatT());
  bytes[4] = 9;
  EXPECT_TRUE(fails(cluster::decode(bytes), Code::kUnsupported, {"version 9", "version 1"}));
}

TEST(ClusterMessages, EveryTruncationOrChangedByteIsRefusedOrSafeToUse) {
  const std::string whole = cluster::encode(sample_census());
  EXPECT_EQ(cluster::encode(must(cluster::decode(whole))), whole);
  int refused = 0;
  int used = 0;
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string changed = whole;
    changed[at] = static_cast<char>(changed[at] ^ (at % 2 == 0 ? 0x01 : 0x80));
    for (const std::string& bytes : {whole.substr(0, at), changed}) {
      const auto census = cluster::decode_as<proto::CensusT>(bytes);
      ++(census ? used : refused);
      if (!census) continue;
      for (const auto& [generation, atlas] : cluster::survey(census->inventories)) {
        EXPECT_GE(atlas.survives(cluster::Media::kBoth), 0);
      }
    }
  }
  EXPECT_GT(refused, std::ssize(whole) / 2);
  EXPECT_GT(used, 0);
}

TEST(SizesInText, AreReadWithTheirUnits) {
  EXPECT_EQ(must(parse_bytes("4096")), 4096);
  EXPECT_EQ(must(parse_bytes("2GiB")), 2 * kGiB);
  EXPECT_EQ(must(parse_bytes("1.5 m")), 1536 * kKiB);
  EXPECT_EQ(must(parse_bytes("3MB")), 3000000);
  for (const char* text :
       {"", "GiB", "0", "-1", "1e9", "2 gigs", "nan", "inf", "1ib", "9999999TiB"})
    EXPECT_TRUE(fails(parse_bytes(text), Code::kInvalid, {"not a size"})) << text;
}

}  // namespace
}  // namespace ckpt::test
