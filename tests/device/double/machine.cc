#include "machine.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

namespace cuda_double {
namespace {

// How long an idle stream takes to start, and how much longer a copy takes after any wait.
constexpr std::chrono::milliseconds kLateness{2};

std::byte* pointer(std::uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void copy_rows(std::byte* to, std::size_t to_pitch, const std::byte* from, std::size_t from_pitch,
               const Copy& copy) {
  for (std::size_t row = 0; row < copy.height; ++row) {
    std::memcpy(to + row * to_pitch, from + row * from_pitch, copy.width);
  }
}

}  // namespace

bool Point::passed() const { return !stream || stream->done >= count; }

Machine& Machine::get() {
  static auto* const machine = new Machine();  // streams may still run while the process exits
  return *machine;
}

Machine::Machine() {
  for (int device = 0; device < kDevices; ++device) {
    legacy.at(device) = std::make_shared<Stream>(Stream{.device = device});
  }
}

// ---- Streams ----

Point Machine::enqueue(const std::shared_ptr<Stream>& stream, Work work) {
  const std::shared_ptr<Stream>& first = legacy.at(stream->device);
  if (stream->blocking) work.after.push_back({first, first->queued});
  if (stream == first) {
    for (const std::shared_ptr<Stream>& other : busy_) {
      if (other->blocking && other->device == stream->device) {
        work.after.push_back({other, other->queued});
      }
    }
  }
  stream->queue.push_back(std::move(work));
  if (busy_.insert(stream).second) std::thread([this, stream] { serve(stream); }).detach();
  return {stream, ++stream->queued};
}

void Machine::serve(const std::shared_ptr<Stream>& stream) {
  std::this_thread::sleep_for(kLateness);
  Lock lock(mutex);
  for (bool waited = false; !stream->queue.empty();) {
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    for (const Point& point : work.after) {
      waited = waited || !point.passed();
      wait(lock, point);
    }
    if (work.kind == Work::Kind::kCopy) {
      // A kernel that races with the copy should win.
      if (std::exchange(waited, false)) {
        lock.unlock();
        std::this_thread::sleep_for(kLateness);
        lock.lock();
      }
      changed.wait(lock, [this] { return !copies_held; });
    }
    if (work.kind == Work::Kind::kHostFunction) lock.unlock();
    if (work.run) work.run();
    if (!lock.owns_lock()) lock.lock();
    ++stream->done;
    changed.notify_all();
  }
  busy_.erase(stream);
}

void Machine::wait(Lock& lock, const Point& point) {
  changed.wait(lock, [point] { return point.passed(); });
}

void Machine::synchronize(Lock& lock, int device) {
  std::vector<Point> ends;
  for (const std::shared_ptr<Stream>& stream : busy_) {
    if (stream->device == device) ends.push_back({stream, stream->queued});
  }
  for (const Point& end : ends) wait(lock, end);
}

// ---- Memory ----

CUresult Machine::allocate(int device, std::size_t bytes, CUdeviceptr& address) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS;
  void* reserved = mmap(nullptr, bytes, PROT_NONE, kFlags, -1, 0);
  if (reserved == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  void* store = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (store == MAP_FAILED) {
    munmap(reserved, bytes);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  madvise(store, bytes, MADV_HUGEPAGE);
  address = reinterpret_cast<std::uintptr_t>(reserved);
  allocations_[address] = {device, bytes, static_cast<std::byte*>(store)};
  return CUDA_SUCCESS;
}

CUresult Machine::release(Lock& lock, CUdeviceptr address) {
  const auto node = allocations_.extract(address);
  if (!node) return CUDA_ERROR_INVALID_VALUE;
  synchronize(lock, node.mapped().device);
  munmap(node.mapped().backing, node.mapped().bytes);
  munmap(pointer(address), node.mapped().bytes);
  return CUDA_SUCCESS;
}

std::byte* Machine::backing(int device, std::uintptr_t address, std::size_t bytes) const {
  const auto next = allocations_.upper_bound(address);
  if (next == allocations_.begin()) return nullptr;
  const auto& [start, allocation] = *std::prev(next);
  if (allocation.device != device || address + bytes > start + allocation.bytes) return nullptr;
  return allocation.backing + (address - start);
}

Machine::Pinned Machine::pinned(int device, std::uintptr_t address, std::size_t bytes) const {
  const auto next = registrations_.lower_bound(address + bytes);
  if (next == registrations_.begin()) return Pinned::kNo;
  const auto& [start, registration] = *std::prev(next);
  const std::uintptr_t end = start + registration.bytes;
  if (end <= address) return Pinned::kNo;
  if (address < start || address + bytes > end) return Pinned::kPartly;
  return registration.portable || registration.device == device ? Pinned::kYes : Pinned::kNo;
}

CUresult Machine::pin(std::uintptr_t address, const Registration& registration) {
  if (address == 0 || registration.bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  for (int device = 0; device < kDevices; ++device) {
    if (pinned(device, address, registration.bytes) != Pinned::kNo) {
      return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    }
  }
  registrations_[address] = registration;
  ++counts.registrations;
  return CUDA_SUCCESS;
}

CUresult Machine::unpin(Lock& lock, std::uintptr_t address) {
  const auto node = registrations_.extract(address);
  if (!node) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  ++counts.unregistrations;
  synchronize(lock, node.mapped().device);
  return CUDA_SUCCESS;
}

CUresult Machine::copy(Lock& lock, const std::shared_ptr<Stream>& stream, const Copy& copy) {
  if (copy.width == 0 || copy.height == 0) return CUDA_SUCCESS;
  const auto extent = [&](std::size_t pitch) { return (copy.height - 1) * pitch + copy.width; };
  std::byte* device = backing(stream->device, copy.device, extent(copy.device_pitch));
  std::byte* host = pointer(copy.host);
  const Pinned kind = pinned(stream->device, copy.host, extent(copy.host_pitch));
  if (device == nullptr || host == nullptr || kind == Pinned::kPartly) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Work work{.kind = Work::Kind::kCopy};
  if (copy.to_host) {
    counts.queued_to_host_bytes += copy.width * copy.height;
    work.run = [=] { copy_rows(host, copy.host_pitch, device, copy.device_pitch, copy); };
  } else if (kind == Pinned::kYes) {
    work.run = [=] { copy_rows(device, copy.device_pitch, host, copy.host_pitch, copy); };
  } else {
    // The call returns once the bytes are staged, which is before they reach the device.
    ++counts.staged_copies;
    std::vector<std::byte> staged(copy.width * copy.height);
    copy_rows(staged.data(), copy.width, host, copy.host_pitch, copy);
    work.run = [device, copy, staged = std::move(staged)] {
      copy_rows(device, copy.device_pitch, staged.data(), copy.width, copy);
    };
  }
  const Point end = enqueue(stream, std::move(work));
  if (copy.to_host && kind == Pinned::kNo) {
    ++counts.blocking_copies;
    wait(lock, end);
  }
  return CUDA_SUCCESS;
}

}  // namespace cuda_double
