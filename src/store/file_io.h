// Bulk reads and writes of files, direct where the file system allows.
#pragma once

#include "store/store.h"

namespace ckpt::store {

Result<std::unique_ptr<Writer>> file_writer(const std::string& path, std::uint64_t bytes,
                                            bool try_uring);
// Names are appended to `prefix`.
std::unique_ptr<Reader> file_reader(const std::string& prefix, bool try_uring);

// The error of a failed read, from transfer() or errno. It is kDamaged where trying again cannot
// help.
Error read_error(int error, const std::string& path);

}  // namespace ckpt::store
