// libFuzzer's entry points, for five targets in one executable. scripts/fuzz.sh runs it.
//
//   BITWRIGHT_FUZZ_TARGET   onnx, npy, npz, safetensors or plan
//   BITWRIGHT_FUZZ_FOLDER   holds the models that seeds.py wrote, and takes the files of each input
//
// An input must run, or end in a bitwright::Error or a lack of memory. Anything else is a finding.

#include <minizip/zip.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>

#include "base/function_ref.h"
#include "bitwright/bitwright.h"
#include "mutate.h"
#include "proto_tree.h"
#include "ration.h"

namespace bitwright::fuzz {
namespace {

void write_file(const char* name, std::string_view bytes) {
  std::ofstream(name, std::ios::binary).write(bytes.data(), std::ssize(bytes));
}

/// Returns whether `work` ran to its end.
bool attempt(FunctionRef<void()> work) {
  try {
    const Ration ration;
    work();
    return true;
  } catch (const Error&) {
    return false;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

void run_batches(const Session& session, const Data& data) {
  constexpr int kMostBatches = 4;
  int batches = 0;
  data.for_each(session.get_inputs(), [&](const Batch& batch) {
    if (++batches > kMostBatches) throw Error("enough batches");
    session.run({}, batch.arrays);
  });
}

// The second run reuses what the first has prepared.
void run_made_up(const std::string& model, const SessionOptions& options) {
  run_batches(Session(model, options), Data::made_up(2));
}

void quantize_made_up(const std::string& model, const std::string& plan) {
  quantize(model, "quantized.onnx", {.plan = plan, .calib = Data::made_up(), .threads = 1});
}

// A Loop may be endless and still be a valid program. So each one's trip count becomes the lesser of its own
// and a small constant.
void bound_loops(Proto& graph, int& loops) {
  const onnx::Field number = graph.holds == Holds::function ? onnx::function::node : onnx::graph::node;
  std::vector<Proto> added;
  for (Proto& node : graph.fields) {
    const Proto* const op = node.holds == Holds::node ? node.find(onnx::node::op_type) : nullptr;
    if (op == nullptr || op->bytes != "Loop") continue;
    if (node.find(onnx::node::input) == nullptr) node.fields.push_back(bytes_field(onnx::node::input, ""));
    std::string& count = std::ranges::find(node.fields, onnx::node::input, &Proto::number)->bytes;
    const std::string bound = "bound " + std::to_string(++loops);
    const Proto turns = message_field(onnx::node::attribute, Holds::attribute,
                                      {bytes_field(onnx::attribute::name, "value_int"),
                                       integer_field(onnx::attribute::type, onnx::attribute_type::i),
                                       integer_field(onnx::attribute::i, 4)});
    added.push_back(message_field(
        number, Holds::node,
        {bytes_field(onnx::node::op_type, "Constant"), bytes_field(onnx::node::output, bound), turns}));
    added.push_back(
        message_field(number, Holds::node,
                      {bytes_field(onnx::node::op_type, "Min"), bytes_field(onnx::node::input, bound),
                       bytes_field(onnx::node::input, count.empty() ? bound : count),
                       bytes_field(onnx::node::output, bound + " count")}));
    count = bound + " count";
  }
  graph.fields.insert(graph.fields.end(), added.begin(), added.end());
}

std::string with_bounded_loops(const std::string& file) {
  std::optional<Proto> model = file.find("Loop") != std::string::npos ? parse_model(file) : std::nullopt;
  if (!model) return file;
  int loops = 0;
  const std::vector<Proto*> messages = model->all();
  std::vector<Proto*> graphs;  // the deepest first, as an edit moves those below it
  std::copy_if(messages.rbegin(), messages.rend(), std::back_inserter(graphs), [](const Proto* each) {
    return each->holds == Holds::graph || each->holds == Holds::function;
  });
  for (Proto* graph : graphs) bound_loops(*graph, loops);
  return serialize(*model);
}

void fuzz_onnx(const std::string& input) {
  write_file("model.onnx", with_bounded_loops(input));
  const std::size_t choice = std::hash<std::string>()(input);
  if (choice % 4 == 0) attempt([] { inspect("model.onnx"); });
  if (!attempt([] { run_made_up("model.onnx", {.threads = 1}); })) return;
  static const std::vector<PlanInfo> built_in = plans();
  const std::string& plan = built_in[choice / 16 % built_in.size()].name;
  if (choice % 16 < 2) attempt([&] { quantize_made_up("model.onnx", plan); });
  if (choice % 16 == 2) attempt([&] { inspect("model.onnx", {plan}); });
  if (choice % 16 == 3)
    attempt([] { run_made_up("model.onnx", {.threads = 1, .memory_limit = 1ULL << 40}); });
}

void run_data(const char* file) {
  static const std::array sessions = {Session("../rows.onnx", {.threads = 1}),
                                      Session("../tokens.onnx", {.threads = 1}),
                                      Session("../flags.onnx", {.threads = 1})};
  for (const Session& session : sessions) attempt([&] { run_batches(session, Data::from_path(file)); });
}

void fuzz_npy(const std::string& input) {
  write_file("data.npy", input);
  run_data("data.npy");
}

void write_archive(const char* file, std::string_view members) {
  zipFile archive = zipOpen64(file, APPEND_STATUS_CREATE);
  const int method = members.size() % 4 == 0 ? Z_DEFLATED : 0;
  for (const char* name : {"x.npy", "ids.npy", "mask.npy", "arr_0.npy"}) {
    const std::string_view member = members.substr(0, members.find("\x93NUMPY", 1));
    zipOpenNewFileInZip(archive, name, nullptr, nullptr, 0, nullptr, 0, nullptr, method, 1);
    zipWriteInFileInZip(archive, member.data(), member.size());
    zipCloseFileInZip(archive);
    members.remove_prefix(member.size());
  }
  zipClose(archive, nullptr);
}

// An input is an archive, or .npy files end to end. Those are packed here, so that their checksums hold.
void fuzz_npz(const std::string& input) {
  input.starts_with("PK") ? write_file("data.npz", input) : write_archive("data.npz", input);
  run_data("data.npz");
}

// An input is a file, or one that lacks its header's length and has a NUL after the header.
void fuzz_safetensors(const std::string& input) {
  const std::uint64_t length = std::min(input.find('\0'), input.size());
  const std::string prefix(reinterpret_cast<const char*>(&length),
                           input.starts_with("{\"") ? sizeof length : 0);
  write_file("data.safetensors", prefix + input);
  run_data("data.safetensors");
}

void fuzz_plan(const std::string& input) {
  for (const char* elsewhere : {"..", "\"/", "'/"}) {
    if (input.find(elsewhere) != std::string::npos) return;  // an include could name any file
  }
  write_file("plan.toml", input);
  const std::size_t choice = std::hash<std::string>()(input);
  const std::string model = choice % 2 == 0 ? "../attention.onnx" : "../convolutions.onnx";
  if (choice / 2 % 4 == 0) attempt([&] { inspect(model, {"plan.toml"}); });
  if (choice / 2 % 4 == 1) attempt([&] { run_made_up(model, {.threads = 1, .plan = "plan.toml"}); });
  if (choice / 2 % 4 >= 2) attempt([&] { quantize_made_up(model, "plan.toml"); });
}

using Target = void (*)(const std::string&);

std::string setting(const char* name) {
  const char* const value = std::getenv(name);
  if (value == nullptr) fail("{} is not set; see scripts/fuzz.sh", name);
  return value;
}

Target chosen_target() {
  static const Target target = std::map<std::string, Target>{
      {"onnx", fuzz_onnx},
      {"npy", fuzz_npy},
      {"npz", fuzz_npz},
      {"safetensors", fuzz_safetensors},
      {"plan", fuzz_plan}}.at(setting("BITWRIGHT_FUZZ_TARGET"));
  return target;
}

// Each process works in a folder of its own, so libFuzzer must be given absolute paths.
bool enter_own_folder() {
  std::string folder = setting("BITWRIGHT_FUZZ_FOLDER") + "/work-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) fail("cannot make {}", folder);
  std::filesystem::current_path(folder);
  write_file("weights.bin", std::string(4096, '\1'));  // for external data
  return true;
}

std::string string_of(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

std::size_t hand_back(const std::string& mutant, std::uint8_t* data, std::size_t most) {
  return mutant.copy(reinterpret_cast<char*>(data), most);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  [[maybe_unused]] static const bool has_folder = enter_own_folder();
  chosen_target()(string_of(data, size));
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most,
                                               unsigned seed) {
  Random random(seed);
  const std::string input = string_of(data, size);
  return hand_back(chosen_target() == fuzz_onnx ? mutate_model(input, random) : mutate_bytes(input), data,
                   most);
}

extern "C" std::size_t LLVMFuzzerCustomCrossOver(const std::uint8_t* data, std::size_t size,
                                                 const std::uint8_t* donor_data, std::size_t donor_size,
                                                 std::uint8_t* result, std::size_t most, unsigned seed) {
  Random random(seed);
  const std::string input = string_of(data, size);
  const std::string donor = string_of(donor_data, donor_size);
  const bool is_model = chosen_target() == fuzz_onnx;
  return hand_back(is_model ? cross_models(input, donor, random) : cross_texts(input, donor, random), result,
                   most);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace bitwright::fuzz
