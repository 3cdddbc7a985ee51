// The samples of one scrape, for Prometheus. Pure.
#pragma once

#include <prometheus/metric_family.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ckpt::daemon {

struct Labels {
  // The value may be any bytes.
  [[nodiscard]] Labels with(std::string_view name, std::string_view value) const;

  std::vector<prometheus::ClientMetric::Label> list;
};

// Samples may come in any order. Names and help texts are the program's own, and are not escaped.
class Exposition {
 public:
  // Begins with the gauge `info`, which has the version and `identity` as its labels.
  Exposition(std::string prefix, const Labels& identity);

  void gauge(const char* name, const char* help, auto value, const Labels& labels = {}) {
    add(name, prometheus::MetricType::Gauge, help, static_cast<double>(value), labels);
  }
  // The name gets the ending _total.
  void counter(const char* name, const char* help, auto value, const Labels& labels = {}) {
    add(std::string(name) + "_total", prometheus::MetricType::Counter, help,
        static_cast<double>(value), labels);
  }
  [[nodiscard]] std::string text() const;

 private:
  void add(const std::string& name, prometheus::MetricType type, const char* help, double value,
           const Labels& labels);

  std::string prefix_;
  std::map<std::string, prometheus::MetricFamily> families_;
};

}  // namespace ckpt::daemon
