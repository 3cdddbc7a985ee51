// What a well-formed FlatBuffer must also satisfy before anything relies on it. Pure.
#pragma once

#include "cluster/messages.h"

namespace ckpt::cluster {

bool is_sound(const Message& message);
bool is_sound(const proto::DiskRecordT& record);

// For nodes and failure domains.
bool is_name(std::string_view text);
// It is also a folder's name.
bool is_run_id(std::string_view text);

}  // namespace ckpt::cluster
