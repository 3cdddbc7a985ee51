// What the files of the C API share.
#pragma once

#include <exception>
#include <new>
#include <unordered_map>

#include "base/status.h"
#include "ckpt/checkpointer.h"
#include "ckpt/ckpt.h"

struct ckpt_state {
  ckpt::State state;
  std::unordered_map<std::string, std::size_t> value_index;
};

struct ckpt_source {
  ckpt::Source source;
};

namespace ckpt::client {

ckpt_code report(const Error& error);

// Runs a call's body, which gives a Status, once all of `needed` are known to be there. No
// exception crosses into C.
template <typename Body>
ckpt_code guarded(std::initializer_list<const void*> needed, Body body) noexcept {
  try {
    for (const void* pointer : needed) {
      if (pointer == nullptr) return report({Code::kInvalid, "a required argument is NULL"});
    }
    const Status status = body();
    return status ? CKPT_OK : report(status.error());
  } catch (const std::bad_alloc&) {
    return report({Code::kNoMemory, "out of memory"});
  } catch (const std::exception& error) {
    return report({Code::kIo, error.what()});
  }
}

// Appends all of the tensors or none.
Status append_views(const ckpt_tensor* tensors, std::size_t count, std::vector<TensorView>& views);

template <typename T>
std::optional<T> unless_none(std::int64_t number) {
  return number == CKPT_NONE ? std::nullopt : std::optional(static_cast<T>(number));
}

}  // namespace ckpt::client
