// One coordinator, with its epoch in a file.
#include <sstream>

#include "base/random.h"
#include "daemon/process.h"
#include "election.h"
#include "store/store.h"

namespace ckpt::coordinator {
namespace {

class Alone final : public Election {
 public:
  Alone(Descriptor lock, Term term) : lock_(std::move(lock)), term_(term) {}
  std::optional<Term> term(Time /*now*/) override { return term_; }

 private:
  Descriptor lock_;
  Term term_;
};

}  // namespace

Result<std::unique_ptr<Election>> elect_alone(const std::string& folder) {
  CKPT_LET(const auto store, store::open_store(folder));
  CKPT_TRY(store->make_folder(""));
  CKPT_LET(Descriptor lock, daemon::lock_file(store->path("lock"), "coordinator"));
  Term term{.realm = random_number()};
  if (const Result<std::string> text = store->read("epoch", 0, 100)) {
    if (!(std::istringstream(*text) >> term.realm >> term.epoch)) {
      return fail(Code::kDamaged, "{} is damaged; it holds no checkpoint data, so remove it",
                  printable(store->path("epoch")));
    }
  } else if (text.code() != Code::kNotFound) {
    return text.error();
  }
  ++term.epoch;
  CKPT_TRY(store->remove("epoch.new"));
  CKPT_TRY(store->create("epoch.new", fmt::format("{} {}\n", term.realm, term.epoch)));
  CKPT_TRY(store->rename("epoch.new", "epoch"));
  CKPT_TRY(store->sync(""));
  return std::unique_ptr<Election>(std::make_unique<Alone>(std::move(lock), term));
}

}  // namespace ckpt::coordinator
