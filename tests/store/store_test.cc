// The directory store, through io_uring and through plain reads and writes.
#include "store/store.h"

#include <cstring>

#include "base/pages.h"
#include "base/sizes.h"
#include "store/file_io.h"
#include "support/support.h"

namespace ckpt::test {
namespace {

using store::Access;
using Directory = RunTest;

TEST_F(Directory, BothWaysOfWritingGiveTheSameFile) {
  constexpr std::size_t kPages = 20;  // more than are in flight at once
  const std::string bytes = random_bytes((kPages + 2) * kPageBytes, 1);
  const Pages pages = must(Pages::map(bytes.size()));
  std::memcpy(pages.data(), bytes.data(), bytes.size());
  for (const bool uring : {true, false}) {
    for (const std::size_t tail : {0, 1, 4096, 4097}) {
      const std::string path = scratch().path((uring ? "uring" : "plain") + std::to_string(tail));
      const auto writer = must(store::file_writer(path, kPages * kPageBytes + tail, uring));
      for (std::size_t page = 0; page < kPages; ++page) {
        must(writer->append({pages.data() + page * kPageBytes, kPageBytes}));
      }
      must(writer->finish(bytes.substr(kPages * kPageBytes, tail)));
      EXPECT_TRUE(read_file(path) == bytes.substr(0, kPages * kPageBytes + tail)) << path;
      EXPECT_TRUE(fails(store::file_writer(path, 0, uring), Code::kExists));
    }
  }
}

TEST_F(Directory, BothWaysOfReadingGiveAnyRangeAndCallAShortOrAbsentFileDamaged) {
  constexpr std::size_t kReads = 30;
  constexpr std::size_t kEach = 1001;
  const std::string bytes = random_bytes(kReads * kEach, 2);
  write_file(scratch().path("object"), bytes);
  for (const bool uring : {true, false}) {
    const Pages pages = must(Pages::map(kReads * kPageBytes));
    const auto buffer = [&](std::size_t i) {
      return std::span(pages.data() + i * kPageBytes, kEach);
    };
    const auto reader = store::file_reader(scratch().path(""), uring);
    for (std::size_t i = 0; i < kReads; ++i) reader->start("object", i * kEach, buffer(i), i);
    for (std::size_t i = 0; i < kReads; ++i) must(reader->wait().status);
    for (std::size_t i = 0; i < kReads; ++i) {
      EXPECT_EQ(std::memcmp(buffer(i).data(), &bytes[i * kEach], kEach), 0) << i;
    }
    reader->start("object", bytes.size() - kEach + 1, buffer(0), 0);
    EXPECT_TRUE(fails(reader->wait().status, Code::kDamaged, {"object", "cut short"}));
    reader->start("absent", 0, buffer(0), 0);
    EXPECT_TRUE(fails(reader->wait().status, Code::kDamaged, {"absent"}));
  }
}

TEST_F(Directory, CreateNeverOverwritesAndReadKeepsToItsLimit) {
  const auto store = must(store::open_store(root()));
  must(store->make_folder("steps"));
  must(store->create("steps/a", "first"));
  EXPECT_TRUE(fails(store->create("steps/a", "second"), Code::kExists));
  must(store->rename("steps/a", "steps/b"));
  EXPECT_EQ(must(store->list("steps")), std::vector<std::string>{"b"});
  EXPECT_EQ(must(store->read("steps/b", 2, 3)), "rst");
  EXPECT_TRUE(fails(store->read("steps/b", 0, 4), Code::kDamaged));
  must(store->remove("steps/b"));
  must(store->remove("steps/b"));
  EXPECT_TRUE(fails(store->size("steps/b"), Code::kNotFound));
}

TEST_F(Directory, AnExclusiveLeaseConflictsWithAnyOther) {
  const auto store = must(store::open_store(root()));
  write_file(store->path("a"), "");
  {
    const auto first = must(store->lease("a", Access::kShared));
    const auto second = must(store->lease("a", Access::kShared));
    EXPECT_TRUE(fails(store->lease("a", Access::kExclusive), Code::kBusy));
  }
  const auto only = must(store->lease("a", Access::kExclusive));
  EXPECT_TRUE(fails(store->lease("a", Access::kShared), Code::kBusy));
}

TEST_F(Directory, ARootThatIsNoDirectoryIsRefused) {
  EXPECT_TRUE(fails(store::open_store(""), Code::kInvalid));
  EXPECT_TRUE(fails(store::open_store("unknown://run"), Code::kUnsupported));
  write_file(root(), "a file");
  EXPECT_FALSE(Checkpointer::open(root()));
  EXPECT_EQ(read_file(root()), "a file");
}

}  // namespace
}  // namespace ckpt::test
