// What only the double can show: counts of driver calls, a stalled copy engine, failures. The last
// tests check that the double enforces the rules that the others rely on.
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "device/download.h"
#include "rig.h"

namespace ckpt::rig {
namespace {

using Kind = Queue::Kind;

class Double : public Gpu {
 protected:
  void SetUp() override {
    Gpu::SetUp();
    ASSERT_NE(cuda().hooks, nullptr) << "this suite needs the double on LD_LIBRARY_PATH";
  }
  static cuda_double::Counts counts() { return cuda().hooks->counts(); }
};

// No copy starts while this is alive and not released.
struct StalledCopies {
  StalledCopies() { hooks.hold_copies(true); }
  StalledCopies(const StalledCopies&) = delete;
  StalledCopies& operator=(const StalledCopies&) = delete;
  ~StalledCopies() { release(); }
  void release() const { hooks.hold_copies(false); }
  const cuda_double::Hooks& hooks = *cuda().hooks;
};

// Saves ones while the copy engine is stalled, and overwrites them with twos on the same stream.
void overwrite_during_slow_copy(Checkpointer run, const Buffer& w, const TensorView& view,
                                bool fenced) {
  const bool protects = fenced || !view.lazy;
  const Queue queue;
  const StalledCopies stall;
  w.fill(queue, 1);
  const Ticket ticket = must(run.save(1, {{view}}));
  if (fenced) must(run.fence());
  w.fill(queue, 2);
  EXPECT_EQ(queue.drains(protects ? kGlance : kPatience), !protects);
  stall.release();
  must(ticket.wait());
}

TEST_F(Double, AFencedWriteWaitsForASlowCopy) {
  const Buffer w(kMiB);
  overwrite_during_slow_copy(open(), w, w.lazy("w"), true);
  EXPECT_TRUE(all_are(saved(1, "w"), 1));
}

TEST_F(Double, AnUnfencedWriteOvertakesASlowCopyAndCorruptsTheSnapshot) {
  const Buffer w(kMiB);
  overwrite_during_slow_copy(open(), w, w.lazy("w"), false);
  EXPECT_TRUE(all_are(saved(1, "w"), 2));
}

TEST_F(Double, AnEagerTensorNeedsNoFence) {
  const Buffer w(kMiB);
  overwrite_during_slow_copy(open(), w, w.eager("w"), false);
  EXPECT_TRUE(all_are(saved(1, "w"), 1));
}

TEST_F(Double, TwoBatchesWithADetourBetweenAreInFlightUntilTheFenceQueuesTheRest) {
  constexpr std::uint64_t kBatch = device::Download::kBatchBytes;
  const Buffer w(2 * kBatch + kMiB);
  const auto queued = [&] { return counts().queued_to_host_bytes - before_.queued_to_host_bytes; };
  Checkpointer run = open();
  const StalledCopies stall;
  const Ticket ticket = must(run.save(1, {{w.lazy("w")}}));
  EXPECT_TRUE(eventually([&] { return queued() == 2 * kBatch; }));
  EXPECT_FALSE(eventually([&] { return queued() > 2 * kBatch; }, kGlance));
  EXPECT_EQ(counts().blocking_events - before_.blocking_events, 2);
  must(run.fence());
  EXPECT_EQ(queued(), 2 * kBatch + kMiB);
  EXPECT_EQ(counts().blocking_events - before_.blocking_events, 2) << "a fence could block on more";
  stall.release();
  must(ticket.wait());
  EXPECT_EQ(queued(), 2 * kBatch + kMiB);
}

TEST(Download, AFenceQueuesFewBatchesOfWhichNoneSpansTwoRegistrationsAndTheLastIsSmall) {
  constexpr std::uint64_t kEnd = 20 * kGiB + 12345;
  device::Download download({}, kEnd, nullptr, {});
  must(download.queue_until(777));
  must(download.queue_until(kEnd));
  std::vector<std::uint64_t> ends = {0};
  while (ends.back() < kEnd) {
    const std::uint64_t end = must(download.advance());
    ASSERT_EQ((end - 1) / device::kRegistrationBytes, ends.back() / device::kRegistrationBytes);
    ends.push_back(end);
  }
  EXPECT_LT(ends.size(), 128);
  EXPECT_LE(kEnd - ends[ends.size() - 2], device::Download::kBatchBytes);
}

TEST_F(Double, EachSlotIsRegisteredOnceForAllDevicesAndNoCopyBlocks) {
  const Buffer a(kMiB, 0);
  const Buffer b(kMiB, 1);
  const State state{{a.lazy("a"), b.eager("b")}};
  const auto registered = [&] { return counts().registrations - before_.registrations; };
  Checkpointer run = open({.slots = 3});
  for (Step step = 0; step < 20; ++step) must(run.save(step, state));
  EXPECT_TRUE(eventually([&] { return registered() >= 3; }));
  EXPECT_EQ(counts().unregistrations, before_.unregistrations);
  must(run.close());
  EXPECT_EQ(registered(), 3);
  EXPECT_EQ(counts().blocking_copies, before_.blocking_copies);
}

TEST_F(Double, ARestoreUploadsFromPinnedMemoryAndWithoutItIfThereIsNone) {
  const Queue queue;
  const Bytes content = noise(9 * kMiB + 5, 1);
  const Buffer w(content);
  State state{{w.lazy("w")}};
  must(warm(state).close());
  for (const bool pins : {true, false}) {
    Checkpointer run = open({.threads = 1});
    w.fill(queue, 0);
    if (!pins) cuda().hooks->fail_next("cuMemHostRegister");
    const cuda_double::Counts before = counts();
    EXPECT_TRUE(must(run.restore(state)));
    EXPECT_EQ(counts().staged_copies == before.staged_copies, pins);
    EXPECT_EQ(counts().injected_failures - before.injected_failures, pins ? 0 : 1);
    EXPECT_TRUE(w.read() == content);
  }
}

// ---- Failures ----

Result<Step> save_and_wait(Checkpointer& run, Step step, const State& state) {
  const Result<Ticket> ticket = run.save(step, state);
  return ticket ? ticket->wait() : ticket.error();
}

TEST_F(Double, ADriverFailureFailsThatSaveAloneAndHarmsNoEarlierStep) {
  const Queue queue;
  const Buffer w(Bytes(kMiB, 0));
  const State state{{w.lazy("w")}};
  Checkpointer run = warm(state);
  std::uint8_t good = 0;
  for (const char* function : {"cuEventCreate", "cuEventRecord", "cuStreamWaitEvent",
                               "cuMemcpyDtoHAsync", "cuEventQuery"}) {
    SCOPED_TRACE(function);
    const std::uint64_t fired = counts().injected_failures;
    w.fill(queue, good + 1);
    cuda().hooks->fail_next(function);
    EXPECT_TRUE(
        fails(save_and_wait(run, good + 1, state), Code::kDevice, "CUDA_ERROR_LAUNCH_FAILED"));
    EXPECT_EQ(counts().injected_failures, fired + 1);
    EXPECT_EQ(must(Source::open(root_)).step(), good);
    EXPECT_TRUE(all_are(saved(good, "w"), good));

    good += 2;
    w.fill(queue, good);
    EXPECT_EQ(must(save_and_wait(run, good, state)), good);
  }
}

TEST_F(Double, AFailureToPinOrToOpenAStreamFailsTheSaveAndTheNextOneWorks) {
  const Buffer w(Bytes(4096, 5));
  const State state{{w.lazy("w")}};
  for (const auto& [function, words] : {std::pair("cuMemHostRegister", "pin host memory"),
                                        std::pair("cuStreamCreate", "create a stream")}) {
    Checkpointer run = open();
    cuda().hooks->fail_next(function);
    EXPECT_TRUE(fails(save_and_wait(run, 1, state), Code::kDevice, words));
    EXPECT_EQ(must(save_and_wait(run, 2, state)), 2);
    EXPECT_TRUE(all_are(saved(2, "w"), 5));
  }
  EXPECT_EQ(counts().injected_failures, before_.injected_failures + 2);
}

TEST_F(Double, AStepWhoseFenceFailedIsNeverCommitted) {
  const Queue queue;
  const Buffer w(kMiB);
  const State state{{w.lazy("w")}};
  Checkpointer run = warm(state);
  const StalledCopies stall;
  w.fill(queue, 1);
  const Ticket ticket = must(run.save(1, state));
  cuda().hooks->fail_next("cuStreamWaitEvent");
  EXPECT_TRUE(fails(run.fence(), Code::kDevice, "order two streams"));
  EXPECT_EQ(counts().injected_failures, before_.injected_failures + 1);
  w.fill(queue, 2);  // the trainer carries on regardless
  EXPECT_TRUE(queue.drains());
  stall.release();
  EXPECT_FALSE(ticket.wait());
  std::ignore = run.close();
  EXPECT_EQ(must(Source::open(root_)).step(), 0);
}

TEST_F(Double, AFailedUploadFailsTheRestoreAndIsNotTakenForDamage) {
  const Queue queue;
  const Buffer w(Bytes(kMiB, 4));
  State state{{w.lazy("w")}};
  Checkpointer run = warm(state);
  must(save_and_wait(run, 1, state));
  w.fill(queue, 0);
  cuda().hooks->fail_next("cuMemcpyHtoDAsync");
  EXPECT_TRUE(fails(run.restore(state), Code::kDevice, "queue a copy"));
  EXPECT_EQ(counts().injected_failures, before_.injected_failures + 1);
  EXPECT_EQ(must(run.restore(state)).value_or(Restored()).step, 1);
  EXPECT_TRUE(all_are(w.read(), 4));
}

TEST_F(Double, ARestoreOfMoreThanItsBuffersHoldWaitsForASlowCopyEngine) {
  const Queue queue;
  const Bytes content = noise(40 * kMiB, 7);
  const Buffer w(content);
  State state{{w.lazy("w")}};
  Checkpointer run = warm(state, {.threads = 2});
  w.fill(queue, 0);
  const StalledCopies stall;
  auto restored = std::async(std::launch::async, [&] { return run.restore(state); });
  EXPECT_EQ(restored.wait_for(3 * kGlance), std::future_status::timeout);
  stall.release();
  EXPECT_TRUE(must(restored.get()));
  EXPECT_TRUE(w.read() == content);
}

// Their caller frees or reuses the host memory next, so no copy may be left running.
TEST_F(Double, FinishingWaitsForEveryDeviceEvenWhenACallFails) {
  const Buffer a(4096, 0);
  const Buffer b(4096, 1);
  const Bytes content(4096, 6);
  for (const Buffer* buffer : {&a, &b}) {
    const TensorView view = buffer->eager("");
    device::Streams streams;
    must(streams.add(0));
    must(streams.add(1));
    const StalledCopies stall;
    must(streams.of(view.device)
             .copy(device::Direction::kToDevice, static_cast<std::byte*>(view.data),
                   reinterpret_cast<const std::byte*>(content.data()), {.width = 4096}));
    cuda().hooks->fail_next("cuEventCreate");
    auto finished = std::async(std::launch::async, [&] { return streams.finish(); });
    EXPECT_EQ(finished.wait_for(kGlance), std::future_status::timeout);
    stall.release();
    EXPECT_TRUE(fails(finished.get(), Code::kDevice, "create an event"));
    EXPECT_TRUE(all_are(buffer->read(), 6));
  }
}

// ---- The double's own rules ----

TEST_F(Double, TheHostCannotReadDeviceMemory) {
  const Buffer w(4096);
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  EXPECT_EQ(syscall(SYS_write, ends[1], w.address(), 1), -1);
  EXPECT_EQ(errno, EFAULT);
  for (const int end : ends) close(end);
}

TEST_F(Double, ItRefusesWrongVersionsMissingContextsShortPitchesAndStraddlingCopies) {
  EXPECT_NE(cuda().find("cuCtxSynchronize", 2000), nullptr);
  EXPECT_EQ(cuda().find("cuCtxSynchronize", 13000), nullptr);
  EXPECT_EQ(cuda().cuCtxSynchronize(), CUDA_ERROR_INVALID_CONTEXT);

  const Buffer w(8192);
  Bytes host(8192);
  const device::InContext current(must(device::primary_context(0)));
  CUDA_MEMCPY2D rows{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                     .srcDevice = w.address(),
                     .srcPitch = 4,
                     .dstMemoryType = CU_MEMORYTYPE_HOST,
                     .dstHost = host.data(),
                     .dstPitch = 8,
                     .WidthInBytes = 8,
                     .Height = 2};
  EXPECT_EQ(cuda().cuMemcpy2DAsync(&rows, nullptr), CUDA_ERROR_INVALID_VALUE);
  rows.srcPitch = 8;
  EXPECT_EQ(cuda().cuMemcpy2DAsync(&rows, nullptr), CUDA_SUCCESS);
  EXPECT_EQ(counts().blocking_copies, before_.blocking_copies + 1);

  for (const int at : {0, 4096}) EXPECT_EQ(cuda().cuMemHostRegister(&host[at], 4096, 0), 0);
  EXPECT_EQ(cuda().cuMemcpyDtoHAsync(&host[4095], w.address(), 2, nullptr),
            CUDA_ERROR_INVALID_VALUE);
  for (const int at : {0, 4096}) EXPECT_EQ(cuda().cuMemHostUnregister(&host[at]), 0);
  expected_refusals_ = 3;
}

TEST_F(Double, OnlyBlockingStreamsAndRecordedEventsWaitForTheLegacyStream) {
  const Queue legacy;
  const Queue blocking(Kind::kBlocking);
  const Queue free(Kind::kNonBlocking);
  const Buffer w(16);
  const device::InContext current(must(device::primary_context(0)));
  CUevent event = nullptr;
  ASSERT_EQ(cuda().cuEventCreate(&event, 0), CUDA_SUCCESS);
  Gate gate(legacy);
  w.fill(blocking, 1);
  EXPECT_EQ(cuda().cuStreamWaitEvent(free.handle(), event, 0), CUDA_SUCCESS);
  EXPECT_EQ(cuda().cuEventRecord(event, nullptr), CUDA_SUCCESS);
  EXPECT_TRUE(free.drains());
  EXPECT_EQ(cuda().cuStreamWaitEvent(free.handle(), event, 0), CUDA_SUCCESS);
  EXPECT_FALSE(free.drains(kGlance));
  EXPECT_FALSE(blocking.drains(Millis(0)));
  EXPECT_TRUE(gate.open());
  EXPECT_TRUE(free.drains());
  EXPECT_TRUE(blocking.drains());
  EXPECT_EQ(cuda().cuEventDestroy(event), CUDA_SUCCESS);
}

}  // namespace
}  // namespace ckpt::rig
