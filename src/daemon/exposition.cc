#include "daemon/exposition.h"

#include <prometheus/text_serializer.h>

#include "base/text.h"

namespace ckpt::daemon {

Labels Labels::with(std::string_view name, std::string_view value) const {
  Labels more = *this;
  more.list.push_back({std::string(name), printable_lines(value)});
  return more;
}

Exposition::Exposition(std::string prefix, const Labels& identity) : prefix_(std::move(prefix)) {
  gauge("info", "Always 1; the labels describe the daemon.", 1,
        identity.with("version", CKPT_VERSION));
}

void Exposition::add(const std::string& name, prometheus::MetricType type, const char* help,
                     double value, const Labels& labels) {
  prometheus::MetricFamily& family = families_[name];
  if (family.metric.empty()) family = {prefix_ + name, help, type, {}};
  prometheus::ClientMetric& sample = family.metric.emplace_back();
  sample.label = labels.list;
  (type == prometheus::MetricType::Counter ? sample.counter.value : sample.gauge.value) = value;
}

std::string Exposition::text() const {
  std::vector<prometheus::MetricFamily> all;
  all.reserve(families_.size());
  for (const auto& [name, family] : families_) all.push_back(family);
  return prometheus::TextSerializer().Serialize(all);
}

}  // namespace ckpt::daemon
