// The bulk reads of a View.
#include <deque>

#include "sidecar/view.h"

namespace ckpt::sidecar {

class View::Reader final : public store::Reader {
 public:
  explicit Reader(View& view) : view_(view) {}

  // The agent writes straight into these.
  Result<Pages> make_buffers(std::uint64_t bytes) override {
    CKPT_LET(Line line, view_.connect(bytes));
    channel_ = std::move(line.channel);
    window_ = line.window.data();
    return std::move(line.window);
  }

  void start(const std::string& name, std::uint64_t offset, std::span<std::byte> into,
             std::size_t tag) override {
    const std::string object = name.substr(name.find('/') + 1);
    Request request{.name = name, .object = object, .offset = offset, .into = into, .tag = tag};
    const auto parsed = codec::parse_object_name(object);
    // Only a part that is one object lies in the store as it does in the agents.
    if (parsed && parsed->generation == view_.terms_.id.generation && offset % kBlockBytes == 0)
      request.rank = parsed->rank;
    advance(std::move(request));  // one source at least is always open
  }

  Done wait() override {
    while (true) {
      Done done;
      Request request = finish_next(done);
      last_[request.tag] = request;
      if (done.status || !retry(request.tag)) return done;
    }
  }

  bool retry(std::size_t tag) override { return advance(last_.at(tag)); }

 private:
  enum class Source : std::uint8_t { kNone, kSlot, kAgent, kShared, kStore };
  struct Request {
    std::string name;
    std::string object;
    std::optional<std::uint32_t> rank;
    std::uint64_t offset = 0;
    std::span<std::byte> into;
    std::size_t tag = 0;
    Source source = Source::kNone;
    Status sent;
  };

  [[nodiscard]] bool is_open(const Request& request) {
    const Terms& terms = view_.terms_;
    if (request.source == Source::kStore) return terms.store != nullptr;
    if (!request.rank) return !terms.store && request.source == Source::kAgent;
    const std::uint64_t end = request.offset + request.into.size();
    if (request.source == Source::kSlot)
      return terms.atlas && view_.borrow(*request.rank).slot.size() >= end;
    if (request.source == Source::kAgent) {
      return !terms.store || (terms.atlas && !failed_ranks_.contains(*request.rank) &&
                              terms.atlas->can_get(*request.rank, cluster::Media::kBoth));
    }
    return terms.store && (view_.shared_.contains(chunk_at(*request.rank, request.offset)) ||
                           view_.shared_.contains(chunk_at(*request.rank, end - 1)));
  }

  // Hands the request to the next source that is open. False if none is left.
  bool advance(Request request) {
    do {
      if (request.source == Source::kStore) return false;
      request.source = static_cast<Source>(static_cast<int>(request.source) + 1);
    } while (!is_open(request));
    if (request.source == Source::kStore) {
      if (!direct_) direct_ = view_.terms_.store->reader();
      direct_->start(request.name, request.offset, request.into, ++started_);
      at_store_[started_] = std::move(request);
      return true;
    }
    if (request.source != Source::kSlot) {
      request.sent = channel_->send(cluster::encode(proto::FetchT{
          .object = cluster::Object::part(request.rank.value_or(kMaxRanks)),
          .stored = request.source == Source::kShared ? request.object : "",
          .offset = request.offset,
          .bytes = round_up(request.into.size(), kBlockBytes),
          .window_offset = static_cast<std::uint64_t>(request.into.data() - window_)}));
    }
    queue_.push_back(std::move(request));
    return true;
  }

  Request finish_next(Done& done) {
    if (queue_.empty()) {
      done = direct_->wait();
      Request request = std::move(at_store_.extract(done.tag).mapped());
      done.tag = request.tag;
      return request;
    }
    Request request = std::move(queue_.front());
    queue_.pop_front();
    done.tag = request.tag;
    Level level = Level::kMemory;
    if (request.source == Source::kSlot) {
      const Loan& loan = view_.borrow(*request.rank);
      loan.slot.map_for_reading(request.offset, request.offset + request.into.size());
      done.lent = loan.slot.data() + request.offset;
      level = loan.level;
    } else {
      done.status = request.sent ? view_.await(*channel_, nullptr, &level) : request.sent;
      if (!done.status && request.source == Source::kAgent && request.rank)
        failed_ranks_.insert(*request.rank);
    }
    view_.note(level);
    return request;
  }

  View& view_;
  std::unique_ptr<net::Channel> channel_;
  std::byte* window_ = nullptr;
  std::deque<Request> queue_;  // for a slot or the agent, which answers in order
  std::map<std::size_t, Request> at_store_;
  std::size_t started_ = 0;
  std::map<std::size_t, Request> last_;  // by tag
  std::set<std::uint32_t> failed_ranks_;
  std::unique_ptr<store::Reader> direct_;
};

std::unique_ptr<store::Reader> View::reader() { return std::make_unique<Reader>(*this); }

}  // namespace ckpt::sidecar
