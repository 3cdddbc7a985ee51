// What the agent's threads share. All of it is thread-safe, and it lives until the process ends.
#pragma once

#include <sys/eventfd.h>

#include "flow.h"
#include "settings.h"
#include "store_cache.h"

namespace ckpt::agent {

struct Commons {
  Commons(Settings given, const net::BulkTrust& trust) : settings(std::move(given)), peers(trust) {}

  // Has the main thread look at everything again.
  void wake() const { eventfd_write(waker.get(), 1); }

  const Settings settings;
  Peers peers;
  Shelf shelf;
  Budget memory{settings.memory_bytes};
  StoreCache cache{memory};
  Throttle net_pace{settings.net_rate};
  Throttle disk_pace{settings.disk_rate};
  Throttle store_pace{settings.store_rate};
  const Descriptor waker{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
};

}  // namespace ckpt::agent
