#include "ranks/record.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "base/text.h"
#include "layout/holdings.h"

namespace ckpt::ranks {
namespace {

using RecordJson = nlohmann::json;

constexpr int kRecordVersion = 1;

// Throws where a key is absent or of another type.
Result<Record> record_from(const RecordJson& json) {
  if (const int version = json.at("version"); version != kRecordVersion) {
    return fail(Code::kUnsupported, "it has version {}, which this ckpt lacks; upgrade ckpt",
                version);
  }
  Record record;
  json.at("files").get_to(record.files);
  json.at("per_rank").get_to(record.per_rank);
  if (const RecordJson& step = json.at("step"); !step.is_null()) {
    if (!step.is_number_unsigned() || step.get<Step>() < 0)
      return fail(Code::kDamaged, "its step is not a whole number from 0 to 2^63 - 1");
    record.step = step.get<Step>();
  }
  CKPT_LET(record.scheme.mesh, rules::Mesh::parse(json.at("layout").get<std::string>()));
  json.at("set").get_to(record.scheme.given);
  json.at("config").get_to(record.scheme.config);
  std::vector<rules::RuleText> texts;
  for (const RecordJson& text : json.at("rules"))
    texts.push_back({text.at("name"), text.at("text")});
  CKPT_LET(rules::Rules parsed, rules::parse_rules(std::move(texts)));
  record.scheme.rules = std::make_shared<const rules::Rules>(std::move(parsed));
  for (const RecordJson& stored : json.at("entries")) {
    rules::Tensor& tensor = record.tensors.emplace_back(rules::Tensor{stored.at("name")});
    CKPT_TRY(layout::check_name(tensor.name));
    tensor.is_value = !stored.contains("dtype");
    if (tensor.is_value) continue;
    const std::optional<Dtype> dtype = parse_dtype(stored.at("dtype").get<std::string>());
    if (!dtype) return fail(Code::kDamaged, "{} has an unknown dtype", in_quotes(tensor.name));
    tensor.dtype = *dtype;
    const RecordJson& shape = stored.at("shape");
    if (!std::ranges::all_of(shape, &RecordJson::is_number_integer))
      return fail(Code::kDamaged, "the shape of {} is not of whole numbers",
                  in_quotes(tensor.name));
    shape.get_to(tensor.shape);
    CKPT_TRY(layout::check_shape(tensor.shape, tensor.dtype));
  }
  return record;
}

}  // namespace

std::string encode(const Record& record) {
  RecordJson json = {{"version", kRecordVersion},
                     {"layout", record.scheme.mesh.text()},
                     {"files", record.files},
                     {"step", record.step ? RecordJson(*record.step) : RecordJson()},
                     {"set", record.scheme.given},
                     {"config", record.scheme.config},
                     {"rules", RecordJson::array()},
                     {"entries", RecordJson::array()},
                     {"per_rank", record.per_rank}};
  for (const auto& [name, text] : record.scheme.rules->texts) {
    json["rules"].push_back({{"name", name.substr(name.rfind('/') + 1)}, {"text", text}});
  }
  for (const rules::Tensor& tensor : record.tensors) {
    RecordJson& stored = json["entries"].emplace_back(RecordJson{{"name", tensor.name}});
    if (tensor.is_value) continue;
    stored["dtype"] = dtype_name(tensor.dtype);
    stored["shape"] = tensor.shape;
  }
  return json.dump(1, ' ', false, RecordJson::error_handler_t::replace) + "\n";
}

Result<Record> decode_record(std::string_view text) {
  try {
    Result<Record> record = record_from(RecordJson::parse(text));
    if (record || record.code() == Code::kUnsupported) return record;
    return Error{Code::kDamaged, record.error().message};
  } catch (const RecordJson::exception& error) {
    return fail(Code::kDamaged, "it is malformed: {}",
                printable(std::string_view(error.what()).substr(0, 300)));
  }
}

}  // namespace ckpt::ranks
