// What `ckpt status` is told of a run. Pure.
#pragma once

#include "engine/ladder.h"

namespace ckpt::coordinator {

// It goes by what the nodes hold now, and not by what was once committed.
std::shared_ptr<proto::RunStatusT> status_of(const engine::Ladder& ladder,
                                             const engine::Scene& scene);

}  // namespace ckpt::coordinator
