#include "rig.h"

#include <dlfcn.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <random>
#include <thread>

namespace ckpt::rig {
namespace {

void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return dlsym(library, name);
}

void* find_function(const char* name, int version) {
  const auto get = reinterpret_cast<PFN_cuGetProcAddress_v11030>(driver_symbol("cuGetProcAddress"));
  void* function = nullptr;
  get(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM);
  return function;
}

Cuda load() {
  Cuda loaded{*must(device::load_driver())};
  loaded.find = find_function;
#define CKPT_RIG_RESOLVE(name, version)                                                 \
  loaded.name = reinterpret_cast<decltype(loaded.name)>(find_function(#name, version)); \
  if (loaded.name == nullptr) throw std::runtime_error("the driver lacks " #name);
  CKPT_RIG_FUNCTIONS(CKPT_RIG_RESOLVE)
#undef CKPT_RIG_RESOLVE
  loaded.hooks = static_cast<const cuda_double::Hooks*>(driver_symbol(cuda_double::kHooksSymbol));
  return loaded;
}

void run_on(int device, const std::function<CUresult()>& call) {
  EXPECT_EQ(call_on(device, call), CUDA_SUCCESS);
}

}  // namespace

const Cuda& cuda() {
  static const Cuda loaded = load();
  return loaded;
}

int last_device() {
  int count = 0;
  must(cuda().check(cuda().cuDeviceGetCount(&count), "count the devices"));
  return count - 1;
}

CUresult call_on(int device, const std::function<CUresult()>& call) {
  const Result<device::Context> context = device::primary_context(device);
  if (!context) return CUDA_ERROR_INVALID_DEVICE;
  const device::InContext current(*context);
  return call();
}

bool eventually(const std::function<bool()>& condition, Millis limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(Millis(1));
  }
  return true;
}

Bytes noise(std::size_t bytes, unsigned seed) {
  std::mt19937 random(seed);
  Bytes out(bytes);
  for (std::uint8_t& byte : out) byte = static_cast<std::uint8_t>(random());
  return out;
}

testing::AssertionResult all_are(const Bytes& bytes, std::uint8_t value) {
  if (bytes.empty()) return testing::AssertionFailure() << "there are no bytes";
  if (bytes == Bytes(bytes.size(), value)) return testing::AssertionSuccess();
  const auto other = std::ranges::find_if(bytes, [&](std::uint8_t byte) { return byte != value; });
  return testing::AssertionFailure()
         << "byte " << other - bytes.begin() << " is " << int{*other} << ", not " << int{value};
}

testing::AssertionResult fails(const Error* error, Code code, const std::string& words) {
  if (error == nullptr) return testing::AssertionFailure() << "it succeeded";
  return testing::AssertionResult(error->code == code &&
                                  error->message.find(words) != std::string::npos)
         << "code " << static_cast<int>(error->code) << ": " << error->message;
}

TensorView host_view(const std::string& name, Bytes& bytes) {
  return {.name = name,
          .dtype = Dtype::kUint8,
          .data = bytes.data(),
          .shape = {static_cast<std::int64_t>(bytes.size())}};
}

// ---- Queue ----

Queue::Queue(Kind kind, int device) : stream_{device, nullptr} {
  if (kind == Kind::kLegacy) return;
  CUstream created = nullptr;
  run_on(device, [&] {
    return cuda().cuStreamCreate(
        &created, kind == Kind::kBlocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING);
  });
  stream_.handle = created;
}

Queue::~Queue() {
  if (handle() != nullptr) run_on(device(), [&] { return cuda().cuStreamDestroy(handle()); });
}

bool Queue::drains(Millis limit) const {
  const auto query = [&] { return cuda().cuStreamQuery(handle()); };
  return eventually([&] { return call_on(device(), query) == CUDA_SUCCESS; }, limit);
}

// ---- Gate ----

struct Gate::Shared {
  std::mutex mutex;
  std::condition_variable changed;
  bool opened = false;
  bool gave_way = false;
};

Gate::Gate(const Queue& queue) : shared_(std::make_shared<Shared>()) {
  const CUhostFn hold = [](void* data) {
    const std::unique_ptr<std::shared_ptr<Shared>> owner(
        static_cast<std::shared_ptr<Shared>*>(data));
    Shared& gate = **owner;
    std::unique_lock lock(gate.mutex);
    gate.gave_way = !gate.changed.wait_for(lock, kPatience, [&] { return gate.opened; });
  };
  run_on(queue.device(), [&] {
    return cuda().cuLaunchHostFunc(queue.handle(), hold, new std::shared_ptr<Shared>(shared_));
  });
}

bool Gate::open() {
  const std::lock_guard lock(shared_->mutex);
  shared_->opened = true;
  shared_->changed.notify_all();
  return !shared_->gave_way;
}

// ---- Buffer ----

Buffer::Buffer(std::size_t bytes, int device)
    : own_(Queue::Kind::kNonBlocking, device), bytes_(bytes) {
  must(cuda().check(call_on(device, [&] { return cuda().cuMemAlloc(&address_, bytes); }),
                    "allocate"));
  fill(own_, 0);
  EXPECT_TRUE(own_.drains());
}

Buffer::Buffer(const Bytes& content, int device) : Buffer(content.size(), device) {
  run_on(device,
         [&] { return cuda().cuMemcpyHtoDAsync(address_, content.data(), bytes_, own_.handle()); });
  EXPECT_TRUE(own_.drains());
}

Buffer::~Buffer() {
  run_on(own_.device(), [&] { return cuda().cuMemFree(address_); });
}

TensorView Buffer::eager(const std::string& name) const {
  return {.name = name,
          .dtype = Dtype::kUint8,
          .data = reinterpret_cast<void*>(address_),  // NOLINT(performance-no-int-to-ptr)
          .shape = {static_cast<std::int64_t>(bytes_)},
          .device = own_.device()};
}

TensorView Buffer::lazy(const std::string& name) const {
  TensorView view = eager(name);
  view.lazy = true;
  return view;
}

void Buffer::fill(const Queue& queue, std::uint8_t value, std::size_t offset,
                  std::size_t bytes) const {
  run_on(own_.device(),
         [&] { return cuda().cuMemsetD8Async(address_ + offset, value, bytes, queue.handle()); });
}

Bytes Buffer::read(std::size_t offset, std::size_t bytes) const {
  Bytes out(bytes);
  run_on(own_.device(), [&] {
    return cuda().cuMemcpyDtoHAsync(out.data(), address_ + offset, bytes, own_.handle());
  });
  EXPECT_TRUE(own_.drains());
  return out;
}

// ---- Fixtures ----

void Folder::SetUp() {
  std::string folder = (std::filesystem::temp_directory_path() / "ckpt-device-XXXXXX").string();
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  root_ = folder;
}

void Folder::TearDown() {
  if (!root_.empty()) std::filesystem::remove_all(root_);
}

Checkpointer Folder::open(Options options) const {
  options.timeout = 2 * kPatience;
  options.drain_timeout = Millis(0);
  return must(Checkpointer::open(root_, options));
}

Checkpointer Folder::warm(const State& state, const Options& options) const {
  Checkpointer run = open(options);
  must(must(run.save(0, state)).wait());
  return run;
}

Bytes Folder::saved(Step step, const std::string& name) const {
  const Source source = must(Source::open(root_, {.step = step}));
  const std::optional<std::size_t> index = source.find(name);
  if (!index) throw std::runtime_error("the step lacks " + name);
  Bytes bytes(source.entry(*index).shape.at(0));
  const TensorView view = host_view(name, bytes);
  must(source.read({&view, 1}));
  return bytes;
}

void Gpu::SetUp() {
  Folder::SetUp();
  if (cuda().hooks != nullptr) before_ = cuda().hooks->counts();
}

void Gpu::TearDown() {
  Folder::TearDown();
  const cuda_double::Hooks* hooks = cuda().hooks;
  if (hooks == nullptr) return;
  // A background thread may be the last to let go.
  EXPECT_TRUE(eventually([&] {
    const cuda_double::Counts now = hooks->counts();
    return now.live_handles <= before_.live_handles &&
           now.registrations - before_.registrations <=
               now.unregistrations - before_.unregistrations;
  })) << "a stream, an event or pinned memory was never freed";
  EXPECT_EQ(hooks->counts().refusals - before_.refusals, expected_refusals_);
}

}  // namespace ckpt::rig
