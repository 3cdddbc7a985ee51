// A store in memory that can fail any call, and that can lose whatever was not synced.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "base/status.h"
#include "store/store.h"

namespace ckpt::test {

// For one thread, and for metadata: it has no bulk reads or writes.
class VolatileStore final : public store::Store {
 public:
  // Runs before each call, which fails if it gives false. It may itself use the store.
  void set_hook(std::function<bool()> hook) { hook_ = std::move(hook); }

  // The names that were created or removed since their folder was synced.
  [[nodiscard]] std::vector<std::string> unsynced() const {
    std::vector<std::string> names;
    for (const auto& [name, bytes] : files_) {
      if (!durable_.contains(name)) names.push_back(name);
    }
    for (const auto& [name, bytes] : durable_) {
      if (!files_.contains(name)) names.push_back(name);
    }
    return names;
  }

  // Bit i of `kept` says whether the change to unsynced()[i] had reached the disk.
  [[nodiscard]] std::shared_ptr<VolatileStore> after_power_loss(std::uint64_t kept) const {
    auto rebooted = std::make_shared<VolatileStore>(*this);
    for (const std::string& name : unsynced()) {
      if (kept % 2 == 1) rebooted->persist(name);
      kept /= 2;
    }
    rebooted->files_ = rebooted->durable_;
    rebooted->hook_ = nullptr;
    return rebooted;
  }

  [[nodiscard]] std::string path(std::string_view name) const override {
    return "memory/" + std::string(name);
  }
  Status make_folder(const std::string& /*folder*/) override { return enter(); }
  Result<std::vector<std::string>> list(const std::string& folder) override {
    CKPT_TRY(enter());
    std::vector<std::string> names;
    for (const auto& [name, bytes] : files_) {
      if (folder_of(name) == folder) names.push_back(name.substr(name.find('/') + 1));
    }
    return names;
  }
  Status sync(const std::string& folder) override {
    CKPT_TRY(enter());
    for (const std::string& name : unsynced()) {
      if (folder_of(name) == folder) persist(name);
    }
    return {};
  }
  Result<std::string> read(const std::string& name, std::uint64_t offset,
                           std::uint64_t max_bytes) override {
    CKPT_LET(const std::uint64_t bytes, size(name));
    if (bytes < offset || bytes - offset > max_bytes) return Error{Code::kDamaged, name};
    return files_.at(name).substr(offset);
  }
  Result<std::uint64_t> size(const std::string& name) override {
    CKPT_TRY(enter());
    if (!files_.contains(name)) return Error{Code::kNotFound, name};
    return files_.at(name).size();
  }
  // Takes two turns, so that a fault can leave half a file.
  Status create(const std::string& name, std::string_view bytes) override {
    CKPT_TRY(enter());
    if (!files_.emplace(name, bytes.substr(0, bytes.size() / 2)).second)
      return Error{Code::kExists, name};
    CKPT_TRY(enter());
    if (files_.contains(name)) files_[name] = bytes;
    return {};
  }
  Status rename(const std::string& from, const std::string& to) override {
    CKPT_TRY(size(from));
    files_[to] = files_.at(from);
    files_.erase(from);
    return {};
  }
  Status remove(const std::string& name) override {
    CKPT_TRY(enter());
    files_.erase(name);
    return {};
  }
  // Leases never conflict.
  Result<std::unique_ptr<store::Lease>> lease(const std::string& name,
                                              store::Access /*access*/) override {
    CKPT_TRY(size(name));
    return std::make_unique<store::Lease>();
  }
  Result<std::unique_ptr<store::Writer>> writer(const std::string& name,
                                                std::uint64_t /*bytes*/) override {
    return Error{Code::kUnsupported, name};
  }
  std::unique_ptr<store::Reader> reader() override { return nullptr; }

 private:
  static std::string folder_of(const std::string& name) {
    const std::size_t slash = name.find('/');
    return slash == std::string::npos ? "" : name.substr(0, slash);
  }
  void persist(const std::string& name) {
    durable_.erase(name);
    if (files_.contains(name)) durable_[name] = files_.at(name);
  }
  Status enter() {
    if (!hook_) return {};
    std::function<bool()> hook = std::exchange(hook_, nullptr);
    const bool allowed = hook();
    hook_ = std::move(hook);
    return allowed ? Status() : Error{Code::kIo, "an injected fault"};
  }

  std::map<std::string, std::string> files_;
  std::map<std::string, std::string> durable_;
  std::function<bool()> hook_;
};

}  // namespace ckpt::test
