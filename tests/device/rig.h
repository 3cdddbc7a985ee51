// A trainer's side of CUDA, made of driver calls alone, so that it works on the double and on a
// GPU.
#pragma once

#include <cudaTypedefs.h>
#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/sizes.h"
#include "ckpt/checkpointer.h"
#include "device/cuda_driver.h"
#include "double/hooks.h"

// The calls that the tests need and the library does not.
#define CKPT_RIG_FUNCTIONS(X) \
  X(cuDeviceGetCount, 2000)   \
  X(cuCtxGetCurrent, 4000)    \
  X(cuStreamQuery, 2000)      \
  X(cuLaunchHostFunc, 10000)  \
  X(cuMemAlloc, 3020)         \
  X(cuMemFree, 3020)          \
  X(cuMemsetD8Async, 3020)

namespace ckpt::rig {

using Bytes = std::vector<std::uint8_t>;
using Millis = std::chrono::milliseconds;

// The deadline for what must happen, and how long to watch for what must not.
inline constexpr Millis kPatience{30'000};
inline constexpr Millis kGlance{100};

struct Cuda : device::Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CKPT_RIG_MEMBER(name, version) PFN_##name##_v##version name = nullptr;
  CKPT_RIG_FUNCTIONS(CKPT_RIG_MEMBER)
#undef CKPT_RIG_MEMBER
  void* (*find)(const char* name, int version) = nullptr;
  const cuda_double::Hooks* hooks = nullptr;  // null on a real driver
};

// These throw on failure, which fails the test.
const Cuda& cuda();
int last_device();
template <typename T>
T must(Result<T> result) {
  if (!result) throw std::runtime_error(result.error().message);
  return *std::move(result);
}

// Makes a context current for this call only: the library must not count on finding one.
CUresult call_on(int device, const std::function<CUresult()>& call);
bool eventually(const std::function<bool()>& condition, Millis limit = kPatience);
Bytes noise(std::size_t bytes, unsigned seed);
testing::AssertionResult all_are(const Bytes& bytes, std::uint8_t value);
testing::AssertionResult fails(const Error* error, Code code, const std::string& words);
template <typename T>
testing::AssertionResult fails(const Result<T>& result, Code code, const std::string& words) {
  return fails(result ? nullptr : &result.error(), code, words);
}
TensorView host_view(const std::string& name, Bytes& bytes);

class Queue {
 public:
  enum class Kind : std::uint8_t { kLegacy, kBlocking, kNonBlocking };
  explicit Queue(Kind kind = Kind::kLegacy, int device = 0);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  [[nodiscard]] int device() const { return stream_.device; }
  [[nodiscard]] CUstream handle() const { return static_cast<CUstream>(stream_.handle); }
  [[nodiscard]] std::span<const Stream> streams() const { return {&stream_, 1}; }
  [[nodiscard]] bool drains(Millis limit = kPatience) const;

 private:
  Stream stream_;
};

// Stands for a long kernel: what is queued after it waits until it is opened. It gives way by
// itself after kPatience. A real driver runs one host function at a time, so use one gate at once.
class Gate {
 public:
  explicit Gate(const Queue& queue);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open(); }

  // False if it had already given way, as it does when the host waits for the stream.
  bool open();

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

// Device memory, zeroed at first.
class Buffer {
 public:
  explicit Buffer(std::size_t bytes, int device = 0);
  explicit Buffer(const Bytes& content, int device = 0);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  [[nodiscard]] CUdeviceptr address() const { return address_; }
  [[nodiscard]] TensorView eager(const std::string& name) const;
  [[nodiscard]] TensorView lazy(const std::string& name) const;
  // Queues a kernel, and does not wait for it.
  void fill(const Queue& queue, std::uint8_t value) const { fill(queue, value, 0, bytes_); }
  void fill(const Queue& queue, std::uint8_t value, std::size_t offset, std::size_t bytes) const;
  // What the memory holds now, without waiting for other streams.
  [[nodiscard]] Bytes read() const { return read(0, bytes_); }
  [[nodiscard]] Bytes read(std::size_t offset, std::size_t bytes) const;

 private:
  Queue own_;
  std::size_t bytes_;
  CUdeviceptr address_ = 0;
};

// A temporary folder for a run.
class Folder : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] Checkpointer open(Options options = {}) const;
  // Opens the run and commits step 0. Planning and pinning may wait for the device, and are then
  // out of the way.
  [[nodiscard]] Checkpointer warm(const State& state, const Options& options = {}) const;
  // A one-dimensional tensor of bytes, read to the host.
  [[nodiscard]] Bytes saved(Step step, const std::string& name) const;

  std::string root_;
};

// On the double, a test also fails if a call broke a rule, or a handle or pinned memory is left.
class Gpu : public Folder {
 protected:
  void SetUp() override;
  void TearDown() override;

  cuda_double::Counts before_;
  std::uint64_t expected_refusals_ = 0;
};

}  // namespace ckpt::rig
