#include "base/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "base/sizes.h"
#include "base/status.h"
#include "base/text.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kHugePageBytes = 2 * kMiB;

// The number after the word `key` in a file, or the file's first word if `key` is empty.
std::optional<std::uint64_t> number_in(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  std::uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};
constexpr GroupFiles kVersion2 = {"/sys/fs/cgroup", "/memory.max", "/memory.current", "active_file",
                                  "inactive_file"};
constexpr GroupFiles kVersion1 = {"/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                                  "/memory.usage_in_bytes", "total_active_file",
                                  "total_inactive_file"};

std::optional<std::uint64_t> free_in_group(const std::string& folder, const GroupFiles& files) {
  const auto limit = number_in(folder + files.limit);
  const auto usage = number_in(folder + files.usage);
  if (!limit || !usage) return std::nullopt;
  const std::uint64_t cache = number_in(folder + "/memory.stat", files.active_cache).value_or(0) +
                              number_in(folder + "/memory.stat", files.inactive_cache).value_or(0);
  return *limit - std::min(*limit, *usage - std::min(*usage, cache));
}

Error no_memory(std::uint64_t bytes) {
  return fail(Code::kNoMemory, "cannot get {} of host memory: {}", bytes_text(bytes),
              std::generic_category().message(errno));
}

}  // namespace

Result<Pages> Pages::map(std::uint64_t bytes) {
  Pages pages;
  if (bytes == 0) return pages;
  const std::uint64_t size = round_up(bytes, bytes < kHugePageBytes ? kBlockBytes : kHugePageBytes);
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return no_memory(size);
  pages.data_ = static_cast<std::byte*>(data);
  pages.size_ = size;
  for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK, MADV_DONTDUMP}) {
    madvise(data, size, advice);  // each is an optimisation
  }
  return pages;
}

Pages::Pages(Pages&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Pages::~Pages() {
  if (data_ != nullptr) munmap(data_, size_);
}

Status Pages::populate(std::uint64_t begin, std::uint64_t end) const {
  if (madvise(data_ + begin, end - begin, MADV_POPULATE_WRITE) == 0) return {};
  if (errno == ENOMEM || errno == EFAULT) return no_memory(size_);
  for (std::uint64_t at = begin; at < end; at += kPageBytes)
    data_[at] = std::byte{0};  // Linux < 5.14
  return {};
}

std::optional<std::uint64_t> free_memory_bytes(const std::string& system_root) {
  std::optional<std::uint64_t> least = number_in(system_root + "/proc/meminfo", "MemAvailable:");
  if (least) *least *= kKiB;
  std::ifstream groups(system_root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version2 = line.starts_with("0::");
    if (!version2 && line.find(":memory:") == std::string::npos) continue;
    const GroupFiles& files = version2 ? kVersion2 : kVersion1;
    const std::string mount = system_root + files.mount;
    // A limit on any ancestor counts too.
    std::string group = line.substr(line.find(':', line.find(':') + 1) + 1) + "/";
    for (std::size_t end = group.rfind('/'); end != std::string::npos; end = group.rfind('/')) {
      group.resize(end);
      if (const auto free = free_in_group(mount + group, files)) {
        least = std::min(*free, least.value_or(*free));
      }
    }
  }
  return least;
}

}  // namespace ckpt
