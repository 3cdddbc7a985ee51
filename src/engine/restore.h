// The collective restore. Every stage ends in a vote, so all ranks refuse, fall back or finish
// together.
#pragma once

#include "ckpt/checkpointer.h"
#include "engine/keeper.h"

namespace ckpt::engine {

// `own` is the Checkpointer's run, which is read unless the options name another source. Embedded,
// there is no tenant.
Result<std::optional<Restored>> restore(const std::shared_ptr<Keeper>& keeper,
                                        const Options& options, std::shared_ptr<store::Store> own,
                                        sidecar::Tenant* tenant, const Binder& binder,
                                        const RestoreOptions& request);

}  // namespace ckpt::engine
