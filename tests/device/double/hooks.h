// What the test double of libcuda offers beyond the driver API.
#pragma once

#include <cstdint>

namespace cuda_double {

inline constexpr int kDevices = 2;

// Totals since the process started.
struct Counts {
  std::uint64_t queued_to_host_bytes = 0;
  std::uint64_t blocking_copies = 0;  // to memory that is not registered
  std::uint64_t registrations = 0;
  std::uint64_t unregistrations = 0;
  std::uint64_t live_handles = 0;  // streams and events that are not yet destroyed
  std::uint64_t refusals = 0;      // calls that broke a rule
  std::uint64_t injected_failures = 0;
  std::uint64_t staged_copies = 0;    // from memory that is not registered
  std::uint64_t blocking_events = 0;  // of which a real driver queues only a few
};

struct Hooks {
  Counts (*counts)();
  // The next call of this function, spelled without a version suffix, fails and does nothing.
  void (*fail_next)(const char* function);
  // While held, no copy starts. Other work does, unless it is ordered after a copy.
  void (*hold_copies)(bool held);
};

// The name under which the double exports its Hooks.
inline constexpr const char* kHooksSymbol = "cuda_double_hooks";

}  // namespace cuda_double
