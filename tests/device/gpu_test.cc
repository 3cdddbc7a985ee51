// The CUDA path through the public API. Everything here runs on the double and on a real GPU.
#include "device/gpu.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "rig.h"

namespace ckpt::rig {
namespace {

using Kind = Queue::Kind;

// ---- Order ----

TEST_F(Gpu, ASaveHoldsTheResultOfAKernelThatWasStillQueued) {
  for (const Kind kind : {Kind::kLegacy, Kind::kBlocking, Kind::kNonBlocking}) {
    const Queue queue(kind);
    const Buffer w(kMiB);
    const State state{{w.lazy("w")}};
    Checkpointer run = warm(state);
    Gate gate(queue);
    w.fill(queue, 7);
    const Ticket ticket = must(run.save(1, state, {.streams = queue.streams()}));
    EXPECT_FALSE(must(ticket.poll(Level::kStore, kGlance)));
    EXPECT_TRUE(gate.open());
    EXPECT_EQ(must(ticket.wait()), 1);
    EXPECT_TRUE(all_are(saved(1, "w"), 7));
  }
}

TEST_F(Gpu, SaveAndFenceReturnWhileTheStreamIsBusyAndLaterWritesStayOut) {
  const Queue queue;
  const Buffer w(70 * kMiB);  // several batches
  const Buffer buffer(4096);
  const State state{{w.lazy("w"), buffer.eager("buffer")}};
  Checkpointer run = warm(state);
  Gate gate(queue);
  w.fill(queue, 1);
  buffer.fill(queue, 1);
  const Ticket ticket = must(run.save(1, state));
  buffer.fill(queue, 2);
  must(run.fence());
  w.fill(queue, 2);
  EXPECT_TRUE(gate.open()) << "the host waited for the stream";
  must(ticket.wait());
  EXPECT_TRUE(all_are(saved(1, "w"), 1));
  EXPECT_TRUE(all_are(saved(1, "buffer"), 1));
  ASSERT_TRUE(queue.drains());
  EXPECT_TRUE(all_are(w.read(), 2));
}

// Saves ones behind a busy stream, and overwrites them with twos from an idle one.
void overwrite_from_another_stream(Checkpointer run, const Buffer& w, bool fenced) {
  const Queue forward(Kind::kNonBlocking);
  const Queue update(Kind::kNonBlocking);
  w.fill(forward, 1);
  ASSERT_TRUE(forward.drains());
  Gate gate(forward);
  const Ticket ticket = must(run.save(1, {{w.lazy("w")}}, {.streams = forward.streams()}));
  if (fenced) must(run.fence(update.streams()));
  w.fill(update, 2);
  EXPECT_EQ(update.drains(fenced ? kGlance : kPatience), !fenced);
  EXPECT_TRUE(gate.open());
  must(ticket.wait());
  must(run.close());
}

TEST_F(Gpu, AFenceHoldsBackTheStreamThatItIsGiven) {
  const Buffer w(kMiB);
  overwrite_from_another_stream(warm({{w.lazy("w")}}), w, true);
  EXPECT_TRUE(all_are(saved(1, "w"), 1));
}

TEST_F(Gpu, WithoutThatFenceTheWriteReachesTheSnapshot) {
  const Buffer w(kMiB);
  overwrite_from_another_stream(warm({{w.lazy("w")}}), w, false);
  EXPECT_TRUE(all_are(saved(1, "w"), 2));
}

TEST_F(Gpu, EveryStepOfALoopOnTwoStreamsHoldsItsOwnValues) {
  constexpr std::uint8_t kSteps = 8;
  const Queue first(Kind::kNonBlocking, 0);
  const Queue other(Kind::kNonBlocking, last_device());
  const Queue& second = last_device() == 0 ? first : other;  // a device has one stream
  const Buffer a(kMiB + 1, first.device());
  const Buffer b(kMiB + 3, second.device());
  const State state{{a.lazy("a"), b.lazy("b")}};
  const std::vector<Stream> streams = {first.streams()[0], second.streams()[0]};
  Checkpointer run = open();
  for (std::uint8_t step = 1; step <= kSteps; ++step) {
    must(run.fence(streams));
    a.fill(first, step);
    b.fill(second, step + 100);
    must(run.save(step, state, {.require = Level::kStore, .streams = streams}));
  }
  must(run.close());
  for (std::uint8_t step = 1; step <= kSteps; ++step) {
    EXPECT_TRUE(all_are(saved(step, "a"), step));
    EXPECT_TRUE(all_are(saved(step, "b"), step + 100));
  }
}

TEST_F(Gpu, RestoreWaitsForEarlierWorkOnAnyStreamAndIsDoneOnReturn) {
  const Queue queue(Kind::kNonBlocking);
  const Bytes content = noise(kMiB, 1);
  const Buffer w(content);
  State state{{w.lazy("w")}};
  Checkpointer run = warm(state);
  Gate gate(queue);
  w.fill(queue, 9);
  auto restored = std::async(std::launch::async, [&] { return run.restore(state); });
  EXPECT_EQ(restored.wait_for(kGlance), std::future_status::timeout);
  EXPECT_TRUE(gate.open());
  EXPECT_TRUE(must(restored.get()));
  EXPECT_TRUE(w.read() == content);
}

TEST_F(Gpu, CallsLeaveTheThreadsContextAndCaptureModeAsTheyWere) {
  const Buffer w(4096);
  State state{{w.lazy("w")}};
  Checkpointer run = warm(state);
  must(run.fence());
  must(run.restore(state));
  must(run.close());
  CUcontext context = nullptr;
  EXPECT_EQ(cuda().cuCtxGetCurrent(&context), CUDA_SUCCESS);
  EXPECT_EQ(context, nullptr);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  EXPECT_EQ(cuda().cuThreadExchangeStreamCaptureMode(&mode), CUDA_SUCCESS);
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

// ---- Shapes and places ----

struct Strided {
  const char* name;
  Dims shape;
  Dims strides;
  std::int64_t first = 0;  // the element at which the view starts

  static constexpr std::int64_t kWidth = 4;

  [[nodiscard]] TensorView over(TensorView memory) const {
    memory.dtype = Dtype::kFloat32;
    memory.data = static_cast<std::byte*>(memory.data) + first * kWidth;
    memory.shape = shape;
    memory.strides = strides;
    return memory;
  }
  // The byte offset of each element, in C order.
  [[nodiscard]] std::vector<std::int64_t> offsets() const {
    std::vector<std::int64_t> all = {first * kWidth};
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      std::vector<std::int64_t> next;
      for (const std::int64_t start : all) {
        for (std::int64_t i = 0; i < shape[axis]; ++i) {
          next.push_back(start + i * strides[axis] * kWidth);
        }
      }
      all = std::move(next);
    }
    return all;
  }
};

TEST_F(Gpu, ViewsAreSavedByValueAndRestoredWithoutTouchingTheirGaps) {
  const std::vector<Strided> views = {{"transposed", {37, 50}, {1, 37}},
                                      {"columns", {40, 7}, {50, 1}, 3},
                                      {"every other", {31, 11}, {70, 2}},
                                      {"permuted slice", {5, 6, 7}, {2, 400, 20}, 1},
                                      {"broadcast rows", {9, 30}, {0, 1}},
                                      {"broadcast columns", {30, 9}, {1, 0}},
                                      {"overlapping windows", {20, 8}, {3, 1}},
                                      {"reversed", {10, 12}, {-12, -1}, 119},
                                      {"scalar", {}, {}, 5}};
  const Bytes content = noise(16384, 2);
  const Buffer source(content);
  State state;
  for (const Strided& view : views) state.tensors.push_back(view.over(source.lazy(view.name)));
  must(warm(state).close());

  const Source step = must(Source::open(root_));
  for (const Strided& view : views) {
    SCOPED_TRACE(view.name);
    Bytes packed;
    Bytes in_place(content.size());
    for (const std::int64_t at : view.offsets()) {
      packed.insert(packed.end(), &content[at], &content[at + Strided::kWidth]);
      std::memcpy(&in_place[at], &content[at], Strided::kWidth);
    }
    const Strided dense{view.name, view.shape, {}};
    const auto read = [&](const TensorView& target) { must(step.read({&target, 1})); };

    Bytes on_host(packed.size());
    read(dense.over(host_view(view.name, on_host)));
    EXPECT_TRUE(on_host == packed);
    const Buffer contiguous(packed.size());
    read(dense.over(contiguous.eager(view.name)));
    EXPECT_TRUE(contiguous.read() == packed);
    const Buffer alike(content.size());
    read(view.over(alike.eager(view.name)));
    EXPECT_TRUE(alike.read() == in_place);
  }
}

TEST_F(Gpu, MixedStateIsRestoredWithHostAndDeviceSwapped) {
  std::vector<Bytes> contents;
  std::vector<Bytes> hosts;
  std::vector<std::unique_ptr<Buffer>> buffers;
  State saving;
  State restoring;
  for (const std::size_t bytes : {1, 70'001, 3, 2'500'000, 65'536, 1'100'000, 999, 131'073}) {
    const std::size_t i = contents.size();
    const bool from_device = i % 2 == 0;
    const std::string name = "t" + std::to_string(i);
    contents.push_back(noise(bytes, i));
    hosts.push_back(from_device ? Bytes(bytes) : contents[i]);
    buffers.push_back(std::make_unique<Buffer>(from_device ? contents[i] : Bytes(bytes),
                                               i % 3 == 0 ? last_device() : 0));
    saving.tensors.push_back(from_device ? buffers[i]->eager(name) : host_view(name, hosts[i]));
    saving.tensors.back().lazy = i % 4 >= 2;
    restoring.tensors.push_back(from_device ? host_view(name, hosts[i]) : buffers[i]->eager(name));
  }
  must(warm(saving).close());
  EXPECT_TRUE(must(open().restore(restoring)));
  for (std::size_t i = 0; i < contents.size(); ++i) {
    EXPECT_TRUE(hosts[i] == contents[i]) << i;
    EXPECT_TRUE(buffers[i]->read() == contents[i]) << i;
  }
}

TEST_F(Gpu, ATensorLargerThanOneRegistrationSurvives) {
  constexpr std::size_t kStripe = kMiB + 17;  // so that no stripe ends where a registration does
  constexpr std::size_t kStripes = device::kRegistrationBytes / kMiB + 2;
  const auto value_of = [](std::size_t i) { return static_cast<std::uint8_t>(1 + i % 251); };
  const Queue queue;
  const Buffer small(1000);
  const Buffer w(kStripe * kStripes);
  for (std::size_t i = 0; i < kStripes; ++i) w.fill(queue, value_of(i), i * kStripe, kStripe);
  State state{{small.eager("small"), w.lazy("w")}};
  Checkpointer run = warm(state);
  must(run.fence());
  w.fill(queue, 0);
  EXPECT_TRUE(must(run.restore(state)));
  for (std::size_t i = 0; i < kStripes; ++i) {
    ASSERT_TRUE(all_are(w.read(i * kStripe, kStripe), value_of(i))) << "stripe " << i;
  }
}

TEST_F(Gpu, BytesThatManyTensorsWantReachThemAll) {
  const Bytes content = noise(kMiB + 7, 4);
  const Buffer w(content);
  must(warm({{w.lazy("w")}}).close());
  std::vector<std::unique_ptr<Buffer>> buffers(9);  // more than is staged at once
  std::vector<TensorView> views;
  for (auto& buffer : buffers) {
    buffer = std::make_unique<Buffer>(content.size());
    views.push_back(buffer->eager("w"));
  }
  must(must(Source::open(root_)).read(views));
  for (const auto& buffer : buffers) EXPECT_TRUE(buffer->read() == content);
}

TEST_F(Gpu, ATensorThatMovedIsReadFromItsNewAddress) {
  const Buffer before(Bytes(4096, 1));
  const Buffer after(Bytes(4096, 2), last_device());
  Checkpointer run = warm({{before.lazy("w")}});
  must(must(run.save(1, {{after.lazy("w")}})).wait());
  EXPECT_TRUE(all_are(saved(1, "w"), 2));
}

TEST_F(Gpu, ADeviceThatDoesNotExistIsNamedWithItsTensor) {
  const Buffer w(4096);
  State state{{w.lazy("w")}};
  state.tensors[0].device = 99;
  const Result<Ticket> refused = open().save(1, state);
  EXPECT_TRUE(fails(refused, Code::kDevice, "'w'"));
  EXPECT_TRUE(fails(refused, Code::kDevice, "device 99: CUDA_ERROR_INVALID_DEVICE"));
  expected_refusals_ = 1;
}

// ---- Checks ----

TEST_F(Gpu, CheckNamesTheTensorThatAKernelChangedBeforeTheFence) {
  const Queue queue(Kind::kNonBlocking);
  const Buffer steady(5 * kMiB);
  const Buffer changed(5 * kMiB);
  const State state{{steady.lazy("steady"), changed.lazy("changed")}};
  Checkpointer run = open({.check = true});

  changed.fill(queue, 1);
  const Ticket clean = must(run.save(1, state, {.streams = queue.streams()}));
  must(run.fence(queue.streams()));
  changed.fill(queue, 2);
  EXPECT_EQ(must(clean.wait()), 1);

  const Ticket torn = must(run.save(2, state, {.streams = queue.streams()}));
  changed.fill(queue, 3, 5 * kMiB - 1, 1);
  const Status fenced = run.fence(queue.streams());
  EXPECT_TRUE(fails(fenced, Code::kModified, "'changed'"));
  EXPECT_FALSE(fails(fenced, Code::kModified, "'steady'"));
  EXPECT_FALSE(torn.wait());
  EXPECT_EQ(must(Source::open(root_)).step(), 1);
  EXPECT_TRUE(all_are(saved(1, "changed"), 1));
}

class Replicas : public Gpu {
 protected:
  // Two ranks, as threads, each save ones that a queued kernel writes. Rank 1's last byte is given.
  std::vector<Result<Step>> save_on_two_ranks(std::uint8_t last_byte) {
    std::atomic<int> arrivals = 0;
    const auto meet = [&] {
      const int both = (arrivals++ / 2 + 1) * 2;
      return eventually([&] { return arrivals >= both; });
    };
    std::array<std::span<const std::byte>, 2> offered;
    const auto train = [&](int rank) -> Result<Step> {
      const auto all_gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
        offered.at(rank) = mine;
        if (!meet()) return Status(Error{Code::kTimeout, "the other rank did not come"});
        std::ranges::copy(offered[1], std::ranges::copy(offered[0], all.begin()).out);
        EXPECT_TRUE(meet());
        return Status();
      };
      const Queue queue(Kind::kNonBlocking, rank == 0 ? 0 : last_device());
      const Buffer w(5 * kMiB, queue.device());
      Checkpointer run = open({.rank = rank, .world_size = 2, .all_gather = all_gather});
      w.fill(queue, 1);
      if (rank == 1) w.fill(queue, last_byte, 5 * kMiB - 1, 1);
      const Result<Ticket> ticket = run.save(1, {{w.lazy("w")}}, {.streams = queue.streams()});
      if (!ticket) return ticket.error();
      if (const Status fenced = run.fence(queue.streams()); !fenced) return fenced.error();
      w.fill(queue, 50 + rank);
      return ticket->wait();
    };
    auto second = std::async(std::launch::async, train, 1);
    return {train(0), second.get()};
  }
};

TEST_F(Replicas, EqualOnesOnDevicesCommit) {
  for (const Result<Step>& outcome : save_on_two_ranks(1)) EXPECT_EQ(must(outcome), 1);
  EXPECT_TRUE(all_are(saved(1, "w"), 1));
}

TEST_F(Replicas, OneDifferentByteOnADeviceFailsTheSaveOnBothRanks) {
  for (const Result<Step>& outcome : save_on_two_ranks(2)) {
    EXPECT_TRUE(fails(outcome, Code::kMismatch, "'w'"));
  }
  EXPECT_EQ(Source::open(root_).code(), Code::kNotFound);
}

// ---- Without a driver, or with all its devices hidden ----

using NoGpu = Folder;

TEST_F(NoGpu, ADeviceTensorIsRefusedByNameAndHostSavesGoOn) {
  Bytes content = noise(4096, 3);
  State on_host{{host_view("w", content)}};
  State on_device = on_host;
  on_device.tensors[0].device = 0;
  Checkpointer run = warm(on_host);

  const Result<Ticket> refused = run.save(1, on_device);
  EXPECT_TRUE(fails(refused, Code::kDevice, "'w'"));
  EXPECT_TRUE(fails(refused, Code::kDevice, "cannot load the CUDA driver: libcuda.so.1") ||
              fails(refused, Code::kDevice, "CUDA cannot start"));
  EXPECT_TRUE(fails(run.restore(on_device), Code::kDevice, "'w'"));

  EXPECT_EQ(must(must(run.save(2, on_host)).wait()), 2);
  EXPECT_TRUE(saved(2, "w") == content);
}

}  // namespace
}  // namespace ckpt::rig
