// Uses every public name of the library: surface FIXTURES SCRATCH
#include <bitwright/bitwright.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <random>
#include <stdexcept>

namespace bw = bitwright;
namespace fs = std::filesystem;

namespace {

using bw::DType;
using Texts = std::vector<std::string>;
using Count = std::int64_t;
constexpr std::uint64_t kAmpleMemory = std::uint64_t{64} << 30;

void check(bool holds, int line = __builtin_LINE()) {
  if (!holds) throw std::logic_error("the check at line " + std::to_string(line) + " failed");
}

// It compiles if the fields have this type.
template <class T>
void are(const std::same_as<T> auto&... /*fields*/) {}

bw::Tensor normal(const bw::Shape& shape, unsigned seed = 1) {
  std::mt19937 random(seed);
  bw::Tensor tensor(DType::f32, shape);
  for (float& value : tensor.values<float>()) value = std::normal_distribution<float>()(random);
  return tensor;
}

bool is_near(const bw::Tensor& found, const bw::Tensor& expected, float tolerance) {
  return std::ranges::equal(found.values<float>(), expected.values<float>(),
                            [&](float a, float b) { return std::abs(a - b) <= tolerance; });
}

void use_tensors() {
  constexpr std::array kTypes = {
      DType::undefined,  DType::f32,    DType::u8,         DType::i8,      DType::u16,  DType::i16,
      DType::i32,        DType::i64,    DType::string,     DType::boolean, DType::f16,  DType::f64,
      DType::u32,        DType::u64,    DType::c64,        DType::c128,    DType::bf16, DType::f8e4m3fn,
      DType::f8e4m3fnuz, DType::f8e5m2, DType::f8e5m2fnuz, DType::u4,      DType::i4,   DType::f4e2m1,
      DType::f8e8m0,     DType::u2,     DType::i2};
  for (std::size_t i = 0; i < kTypes.size(); ++i) check(static_cast<std::size_t>(kTypes[i]) == i);
  check(bw::dtype_name(bw::dtype_of<float>()) == "float32" && bw::dtype_bits(DType::i4) == 4);

  const bw::Tensor tensor = bw::Tensor::from<float>({2, 2}, {1, 2, 3, 4});
  check(tensor.dtype() == DType::f32 && tensor.size() == 4 && bw::to_string(tensor.shape()) == "[2, 2]");
  const bw::Tensor view(DType::f32, {4}, tensor.bytes(), std::make_shared<bw::Tensor>(tensor));
  const bw::Tensor copy = bw::Tensor::copy_of(DType::f32, {4}, {view.bytes(), view.byte_size()});
  check(copy.clone().reshaped({1, 4}).values<float>()[3] == 4 && bw::Tensor().dtype() == DType::undefined);
  const bw::TensorView transposed(DType::f32, {2, 2}, tensor.bytes(), {1, 2});
  check(transposed.dtype == DType::f32 && transposed.shape == tensor.shape() &&
        transposed.data == tensor.bytes() && transposed.strides[1] == 2);
}

void quantize_and_compare(const fs::path& fixtures, const fs::path& scratch) {
  const fs::path model = fixtures / "classifier.onnx";
  const bw::Data images = bw::Data::from_path(
      fixtures / "images",
      bw::ImageOptions{.resize = 5, .crop = 4, .mean = {0.5F, 0.4F, 0.3F}, .deviation = {0.25F}});
  int calls = 0;
  const bw::Progress progress = [&](std::string_view /*stage*/, Count /*done*/, Count /*total*/) { ++calls; };
  const bw::Report report = bw::quantize(model, scratch / "small.onnx",
                                         bw::QuantizeOptions{.plan = "int8-static",
                                                             .calib = images,
                                                             .eval = bw::Data::made_up(3),
                                                             .budget = {},
                                                             .minimize = "",
                                                             .target = "",
                                                             .save_plan = scratch / "plan.toml",
                                                             .report = scratch / "report.html",
                                                             .checkpoint = {},
                                                             .threads = 1,
                                                             .memory_limit = kAmpleMemory,
                                                             .progress = progress});
  check(report.plan == "int8-static" && report.output_bytes < report.source_bytes && calls > 0);
  check(report.calibration_samples == 2 && report.evaluation_samples == 3 &&
        report.measured_on == "evaluation samples");
  check(!report.search && !report.tenstorrent);
  const bw::LayerPlan& layer = report.layers.at(0);
  are<std::string>(layer.name, layer.pattern, layer.rule, layer.weights, layer.activations, layer.outputs,
                   layer.reason);
  check(layer.weight_count > 0 && report.outputs.size() == 1);

  const bw::Comparison comparison = bw::compare(
      model, scratch / "small.onnx", images,
      bw::CompareOptions{
          .report = scratch / "both.html", .threads = 1, .memory_limit = kAmpleMemory, .progress = progress});
  const bw::Accuracy& output = comparison.outputs.at(0);
  are<double>(output.cosine, output.pcc, output.gain, output.max_error);
  are<Texts>(report.warnings, comparison.warnings);
  check(comparison.samples == 2 && !comparison.layers.empty() && output.name == "logits" &&
        output.sqnr > 25 && output.top1);
}

void search(const fs::path& fixtures, const fs::path& scratch) {
  const auto generator = [seed = 0U]() mutable -> std::optional<bw::TensorMap> {
    if (++seed > 32) return std::nullopt;
    return bw::TensorMap{{"image", normal({1, 3, 4, 4}, seed)}};
  };
  const auto nearness = [](const bw::TensorMap& reference, const bw::TensorMap& quantized) {
    return is_near(quantized.at("logits"), reference.at("logits"), 1) ? 1.0 : 0.0;
  };
  const fs::path model = fixtures / "classifier.onnx";
  const bw::Report report = bw::quantize(
      model, scratch / "found.onnx",
      {.calib = bw::Data::from_function(generator),
       .budget = {{"sqnr", 15}, bw::Budget{.metric = "near", .value = 0.5, .function = nearness}},
       .minimize = "latency",
       .target = fixtures / "target.toml",
       .checkpoint = scratch / "checkpoint"});
  const bw::SearchReport& found = report.search.value();
  are<std::string>(found.target, found.minimize, found.plan);
  are<Count>(found.selection_samples, found.attempts);
  are<std::map<std::string, bw::Shape>>(found.timed_shapes);
  check(found.cost_unit == "cycles" && found.cost < found.float_cost);
  const bw::Verdict& verdict = found.verdicts.at(0);
  check(verdict.metric == "sqnr" && verdict.output == "logits" && verdict.budget == 15 && verdict.met);
  check(verdict.low <= verdict.value && verdict.value <= verdict.high);
  const bw::PlanPoint& point = found.curve.at(0);
  check(point.values.size() == found.verdicts.size() && point.samples > 0);
  const bw::LayerSensitivity& layer = found.layers.at(0);
  const bw::FormatEffect& effect = layer.formats.at(layer.chosen.value());
  are<std::string>(point.name, layer.name, layer.pattern, effect.format);
  are<double>(point.cost, layer.bytes, effect.cost, effect.layer_sqnr, effect.sqnr, effect.share);
  are<bool>(verdict.certain, point.meets, point.chosen, effect.measured);
  are<std::optional<double>>(layer.seconds);

  try {
    bw::quantize(
        model, scratch / "none.onnx",
        {.calib = bw::Data::from_function(generator), .budget = {{"sqnr", 200}}, .minimize = "size"});
    check(false);
  } catch (const bw::BudgetNotMet& refusal) {
    check(!refusal.best().at(0).met && !refusal.layers().empty());
  }
}

void describe(const fs::path& fixtures) {
  const bw::ModelSummary model =
      bw::inspect(fixtures / "float.onnx",
                  bw::InspectOptions{.plan = "tenstorrent/default", .target = fixtures / "device.toml"});
  check(model.opset == 21 && model.file_bytes == fs::file_size(fixtures / "float.onnx") &&
        model.weight_count > 0);
  check(model.operators.at("Conv") == 3 && model.inputs.size() == 3 && !model.outputs.empty() &&
        !model.layers.empty());
  are<Texts>(model.unsupported, model.kept_whole, model.warnings);
  const bw::LayerRole& role = model.roles.at(0);
  const bw::NodePlan& node = model.nodes.at(0);
  are<std::string>(model.producer, model.saved_plan, role.name, role.role, role.reason, node.name, node.op,
                   node.pattern, node.rule, node.reason);
  are<std::optional<bool>>(role.fused);

  const bw::TenstorrentReport& card = model.tenstorrent.value();
  const bw::TenstorrentEstimate& estimate = card.layer_estimates.at(0);
  are<Count>(estimate.bytes_moved, estimate.weight_bytes, estimate.allocated_bytes, estimate.free_bytes);
  check(card.estimate.cycles > estimate.cycles && !card.notes.empty());
  const bw::TtnnSettings& settings = card.settings.at(estimate.name);
  are<std::string>(settings.role, settings.activation_dtype, settings.output_dtype, settings.math_fidelity,
                   settings.emulation);
  are<std::optional<std::string>>(settings.weight_dtype, settings.bias_dtype);
  are<std::optional<Count>>(settings.k_block_tiles, settings.k_chunk_size);
  are<bool>(settings.fp32_dest_acc_en, settings.packer_l1_acc);

  const bw::PlanInfo plan = bw::plans().at(0);
  const bw::FormatInfo format = bw::formats().at(0);
  are<std::string>(plan.name, plan.description, plan.toml, format.name, format.description);
  check(format.bits > 0 && !bw::version().empty() && !bw::instruction_set().empty());
}

void run(const fs::path& fixtures, const fs::path& scratch) {
  bw::Session opened(
      fixtures / "float.onnx",
      bw::SessionOptions{.threads = 2, .plan = "int8", .memory_limit = kAmpleMemory, .load = false});
  bw::Session session = std::move(opened);
  check(session.threads() == 2 && !session.is_loaded() && !session.plan_summary().empty());
  are<Texts>(session.warnings());
  const std::vector<bw::ValueInfo>& inputs = session.get_inputs();
  const bw::Dimension& axis = inputs.at(0).shape.value().at(0);
  check(inputs[0].name == "x" && inputs[0].dtype == DType::f32 && axis.name == "batch" && !axis.size);
  check(bw::to_string(inputs[0]) == "float32[batch, 64]");

  const bw::Data data = bw::Data::from_path(fixtures / "inputs.npz");
  const bw::Batch batch = data.first(inputs, bw::Stacks::whole);
  check(batch.rows == 2 && !batch.origin.empty() && data.count(inputs, bw::Stacks::split) == 2);
  int visits = 0;
  bw::Data::from_batches({batch.arrays})
      .for_each(inputs, [&](const bw::Batch& /*sample*/) { ++visits; }, bw::Stacks::split);
  check(visits == 2);

  const bw::TensorMap expected =
      bw::Data::from_path(fixtures / "float.npz").first(session.get_outputs(), bw::Stacks::whole).arrays;
  session.load();
  check(is_near(session.run({"conv"}, batch.arrays).at(0), expected.at("conv"), 0.1F));
  session.unload();
  session.set_plan("");
  bw::TensorMap outputs;
  session.run_into(batch.arrays, outputs);
  check(is_near(outputs.at("conv"), expected.at("conv"), 1e-4F));
  bw::save_npz(scratch / "outputs.npz", outputs);
  check(fs::exists(scratch / "outputs.npz"));

  const bw::MemoryStats stats = session.memory_stats();
  check(stats.resident_bytes <= stats.peak_bytes && stats.limit_bytes == kAmpleMemory &&
        stats.free_bytes > 0);
  are<Count>(stats.evictions, stats.reloads);
  try {
    session.run({"absent"}, batch.arrays);
    check(false);
  } catch (const bw::Error& error) {
    check(std::string_view(error.what()).find("absent") != std::string_view::npos);
  }
}

void attend() {
  const bw::Tensor q = normal({1, 2, 1, 8});
  const bw::Tensor v = normal({1, 2, 1, 8}, 2);
  const bw::Tensor mask = bw::Tensor::from<float>({1}, {0});
  const bw::AttentionOptions options{
      .mask = mask, .scale = 0.5F, .causal = true, .output = bw::AttentionLayout::merged};
  check(is_near(bw::attention(q, q, v, options), v, 1e-6F));  // the one key gets all the weight
  check(bw::attention(q, q, v, {.output = bw::AttentionLayout::heads}).shape() == v.shape());
  const bw::AttentionSupport support =
      bw::attention.supported(q, mask, v, {.output = bw::AttentionLayout::split});
  check(!support && !support.ok && !support.reason.empty());
}

class Signs : public bw::Quantizer {
 public:
  bw::QuantizedTensor quantize(const bw::TensorView& x) override {
    bw::Tensor signs = bw::Tensor(x.dtype, x.shape, x.data).clone();
    for (float& value : signs.values<float>()) value = std::copysign(1.0F, value);
    return {.data = signs,
            .shape = x.shape,
            .dtype = x.dtype,
            .element_type = "sign",
            .format = "",
            .quantizer = shared_from_this()};
  }
  void update_quantized(const bw::TensorView& x, bw::QuantizedTensor& target) override {
    target = quantize(x);
  }
  bw::QuantizedTensor make_empty(const bw::Shape& shape, DType dtype) override {
    return {.shape = shape, .dtype = dtype};
  }
  void calibrate(const bw::TensorView& /*x*/) override {}
  bw::Tensor dequantize(const bw::QuantizedTensor& tensor) const override { return tensor.data.value(); }
  bw::Tensor qgemm(const bw::QuantizedTensor& a, const bw::QuantizedTensor& b,
                   const bw::GemmOptions& options) const override {
    return Quantizer::qgemm(a, b, options).reshaped({4});
  }
};

void multiply() {
  bw::set_threads(1);
  check(bw::get_threads() == 1);
  const bw::Tensor x = bw::Tensor::from<float>({2, 2}, {1, 2, -3, 4});
  const auto gives = [](const bw::Tensor& found, const std::vector<float>& expected) {
    return std::ranges::equal(found.values<float>(), expected);
  };
  const bw::FormatOption rule = std::string("ceil");
  bw::Quantizer quantizer(
      "mxfp8_e4m3",
      bw::QuantizerOptions{
          .rowwise = true, .columnwise = true, .format = {{"scale_rule", rule}}, .delayed = {}});
  check(quantizer.rowwise && quantizer.columnwise && !quantizer.frozen);
  bw::QuantizedTensor qx = quantizer.make_empty(x.shape(), DType::f32);
  quantizer.update_quantized(x, qx);
  check(qx.format == quantizer.format() && qx.element_type == "e4m3" && qx.data && qx.scale && qx.data_t &&
        qx.scale_t);
  check(is_near(qx.dequantize(DType::f32, true), x, 0) && is_near(quantizer.dequantize(qx), x, 0));

  const bw::Tensor out = x.clone();
  bw::qgemm(qx, qx,
            bw::GemmOptions{.gemm_type = bw::GemmType::fprop,
                            .bias = bw::Tensor::from<float>({2}, {10, 20}),
                            .out = out,
                            .accumulate = true,
                            .out_dtype = DType::f32,
                            .use_split_accumulator = true});
  check(gives(out, {16, 27, 12, 49}));
  check(gives(bw::qgemm(qx, qx, {.gemm_type = bw::GemmType::dgrad}), {-5, 10, -15, 10}));
  check(gives(bw::qgemm(qx, qx, {.gemm_type = bw::GemmType::wgrad}), {10, -10, -10, 20}));
  check(qx.restore_from_saved(qx.prepare_for_saving()).empty());
  qx.update_usage(true, false);
  check(qx.data && !qx.data_t);

  const bw::QuantizedTensor affine = bw::Quantizer("uint8").quantize(x);
  const bw::QuantizedTensor by_tensor = bw::Quantizer("nvfp4").quantize(x);
  check(affine.zero_point && affine.zero_point_t && gives(by_tensor.amax_row.value(), {4}) &&
        gives(by_tensor.amax_col.value(), {4}));
  bw::Quantizer blocks("bfloat8_b");
  const bw::Tensor tiles = blocks.quantize(x).to_tiles();
  check(is_near(blocks.from_tiles({tiles.bytes(), tiles.byte_size()}, x.shape()).dequantize(), x, 0));

  for (const bw::AmaxRule amax_rule : {bw::AmaxRule::max, bw::AmaxRule::most_recent}) {
    bw::Quantizer delayed("fp8_e4m3",
                          {.delayed = bw::DelayedScaling{.history = 4, .amax_rule = amax_rule, .margin = 1}});
    delayed.calibrate(x);
    delayed.update_scale();
    delayed.load_state_dict(delayed.state_dict());
    check(gives(delayed.state_dict().at("encode_scale"), {56}));
  }

  const bw::QuantizedTensor signs = std::make_shared<Signs>()->quantize(x);
  check(gives(bw::qgemm(signs, signs), {2, 0, 0, 2}) && bw::qgemm(signs, signs).shape() == bw::Shape{4});
}

}  // namespace

int main(int argc, char** argv) try {
  check(argc == 3);
  use_tensors();
  quantize_and_compare(argv[1], argv[2]);
  search(argv[1], argv[2]);
  describe(argv[1]);
  run(argv[1], argv[2]);
  attend();
  multiply();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
