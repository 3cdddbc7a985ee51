#include "metrics.h"

#include "daemon/exposition.h"

namespace ckpt::agent {
namespace {

using daemon::Exposition;
using daemon::Labels;

void expose_training(Exposition& out, const Run& run, const Labels& labels, Time now) {
  const Figures& figures = run.figures;
  out.gauge("ranks", "Ranks that are connected.", run.tenants.size(), labels);
  out.counter("saves", "Calls of save, by all ranks of the node.", figures.saves, labels);
  for (const auto& [call, seconds] :
       {std::pair("save", figures.save_s), {"fence", figures.fence_s}}) {
    out.counter("stall_seconds", "Time that training was held up, as a mean over the node's ranks.",
                seconds, labels.with("call", call));
  }
  double worst = 0;
  for (const Tenant* tenant : run.tenants) worst = std::max(worst, tenant->last_stall_s);
  out.gauge("last_stall_seconds", "Stall for each of the last saves, on the worst rank.", worst,
            labels);
  out.counter("effective_training_seconds",
              "Time that led to a commit, less stalls, as a mean over the node's ranks.",
              figures.effective_s, labels);
  const double known_s = std::chrono::duration<double>(now - figures.since).count();
  out.gauge("effective_training_ratio",
            "That time, over all since the agent first heard of the run.",
            figures.effective_s / std::max({known_s, figures.effective_s, 1e-9}), labels);
}

void expose_level(Exposition& out, const Run& run, Level level, const Labels& labels, Time now) {
  const proto::RungT& rung = run.rung(level);
  const bool own = level == Level::kMemory && run.last_commit.generation > rung.reached;
  if (own || rung.reached != cluster::Generation())
    out.gauge("last_step", "The last step that a level committed.",
              own ? run.last_commit.step : rung.step, labels);
  out.gauge("last_step_age_seconds",
            "Time since that commit, or else since the run was first heard of.",
            run.figures.ages.seconds(level, now), labels);
}

void expose_work(Exposition& out, const Figures::OfLevel& counts, Level level,
                 const Labels& labels) {
  out.counter("written_bytes", "Bytes that this node has written to a level.", counts.written_bytes,
              labels);
  if (level != Level::kMemory)
    out.counter("failures", "Writes to a level that failed on this node.", counts.failures, labels);
  if (level == Level::kPeers || level == Level::kDisk)
    out.counter("repairs", "Repairs that this node has finished.", counts.repairs, labels);
}

std::size_t damaged_in(const Run& run) {
  std::size_t count = 0;
  for (const Holdings* some : {&run.in_memory, &run.on_disk}) {
    for (const auto& [generation, holding] : *some) {
      for (const auto& [object, blob] : holding.blobs) count += blob->damaged ? 1 : 0;
    }
  }
  return count;
}

}  // namespace

std::string metrics_of(Agent& agent, Time now) {
  const Settings& settings = agent.commons().settings;
  const Uplink& uplink = agent.uplink();
  Exposition out("ckpt_agent_",
                 Labels().with("node", settings.node).with("domain", settings.domain));
  out.gauge("has_leader", "Whether a coordinator leads.", uplink.has_leader());
  out.gauge("epoch", "The epoch of the last leader.", uplink.term().epoch);
  out.gauge("draining", "Whether the agent has been told to stop.", agent.is_draining());
  out.gauge("memory_used_bytes", "Memory in slots, parity and the cache.",
            agent.commons().memory.used());
  out.gauge("memory_limit_bytes", "The agent's --memory.", settings.memory_bytes);
  if (!settings.disk.empty())
    out.gauge("disk_used_bytes", "Bytes under --disk.", agent.steward().disk_used());
  if (settings.disk_bytes > 0)
    out.gauge("disk_limit_bytes", "The agent's --disk-limit.", settings.disk_bytes);

  for (const auto& [id, run] : agent.runs()) {
    const Labels labels = Labels().with("root", run.info->root).with("run", id);
    out.gauge("attempt", "How often the run has been opened.", run.info->attempt, labels);
    expose_training(out, run, labels, now);
    out.counter("fetched_bytes", "Bytes from other nodes, for parity, repairs and writes.",
                run.figures.fetched_bytes, labels);
    out.gauge("damaged_objects", "Parts and parity with damage that is not yet mended.",
              damaged_in(run), labels);
    for (const Level level : cluster::kLevels) {
      const Labels of_level = labels.with("level", cluster::name_of(level));
      const bool lacking = !run.rung(level).lacking.empty() ||
                           (level == Level::kPeers && !uplink.peers_lacking().empty()) ||
                           (level == Level::kDisk && settings.disk.empty());
      if (!lacking) expose_level(out, run, level, of_level, now);
      expose_work(out, run.figures.levels[cluster::number_of(level)], level, of_level);
    }
  }
  return out.text();
}

}  // namespace ckpt::agent
