#!/usr/bin/env bash
# Uses every subcommand, flag, exit status and JSON field: surface.sh FIXTURES SCRATCH
set -euo pipefail
fixtures=$(realpath "$1")
cd "$2"
model=$fixtures/classifier.onnx
images=$fixtures/images

# Reads lines of a file's name, the path to an object in it, and that object's fields. 0 is a first entry.
check_fields() {
  python3 -c '
import json, sys
for line in sys.stdin:
    place, fields = line.split(":")
    name, *path = place.split()
    value = json.load(open(name))
    for key in path:
        value = value[key] if key != "0" else next(iter(value.values() if isinstance(value, dict) else value))
    assert set(fields.split()) <= set(value), line'
}

ends_with() {
  local status=0
  "${@:2}" || status=$?
  [[ $status == "$1" ]]
}

bitwright --version | grep '^bitwright [0-9]'
bitwright --help >help.txt
bitwright -h >help.txt
bitwright plans --json >plans.json
bitwright plans int8-static >static.toml
bitwright formats --json >formats.json

bitwright quantize "$model" --output small.onnx --plan static.toml --calib "$images" --eval "$images" --report report.html \
  --resize 5 --crop 4 --mean 0.5,0.4,0.3 --deviation 0.25 --threads 1 --memory-limit 64G --json >quantize.json
BITWRIGHT_MPI=off bitwright quantize "$fixtures/float.onnx" -o found.onnx --calib "$fixtures/calib.npz" --budget sqnr=20 --budget text:cosine=0.9 \
  --minimize latency --target "$fixtures/target.toml" --save-plan found.toml --checkpoint checkpoint --json >search.json
ends_with 3 bitwright quantize "$fixtures/float.onnx" -o none.onnx --calib "$fixtures/calib.npz" --budget pcc=0.9 --budget sqnr=200 --minimize size \
  --target cadence --json >refusal.json
ends_with 2 bitwright quantize "$model"
ends_with 1 bitwright inspect absent.onnx --json >failure.json

BITWRIGHT_ISA=portable bitwright run small.onnx --input "$images" -o portable.npz
bitwright run "$model" --input "$images" --output results.npz --plan int8 \
  --resize 5 --crop 4 --mean 0.5 --deviation 0.25 --threads 1 --memory-limit 64G --json >run.json
bitwright compare "$model" small.onnx --input "$images" --report both.html \
  --resize 5 --crop 4 --mean 0.5 --deviation 0.25 --threads 1 --memory-limit 64G --json >compare.json
bitwright bench "$model" --input "$images/0.png" --plan int8 --profile --baseline "$fixtures/benchmark.json" --save later.benchmark \
  --resize 5 --crop 4 --mean 0.5 --deviation 0.25 --threads 1 --memory-limit 64G --json >bench.json
bitwright inspect "$fixtures/float.onnx" --plan tenstorrent/default --target "$fixtures/device.toml" --json >inspect.json

for file in small.onnx report.html found.onnx found.toml portable.npz results.npz both.html later.benchmark; do
  test -s $file
done
test ! -e none.onnx

check_fields <<'END'
plans.json 0: name description toml
formats.json 0: name bits description
quantize.json: output plan source_bytes output_bytes calibration_samples evaluation_samples measured_on outputs layers search tenstorrent warnings
quantize.json outputs 0: name sqnr cosine pcc gain max_error top1
quantize.json layers 0: name pattern rule weights activations outputs weight_count reason
search.json search: target minimize cost_unit cost float_cost timed_shapes verdicts selection_samples attempts curve layers plan
search.json search verdicts 0: metric output budget value low high met certain
search.json search curve 0: name cost values samples meets chosen
search.json search layers 0: name pattern formats chosen bytes seconds
search.json search layers 0 formats 0: format cost layer_sqnr sqnr share measured
refusal.json: error best layers
failure.json: error
run.json: output batches arrays warnings
run.json arrays 0: name dtype shape
compare.json: samples outputs layers warnings
bench.json: threads instruction_set measured_on inputs load_ms runs best_ms median_ms memory warnings steps operators share_of_limit peaks baseline
bench.json memory: resident_bytes peak_bytes limit_bytes free_bytes evictions reloads
bench.json steps 0: name op shape ms operations operands bytes limit limit_ms share_of_limit
bench.json operators 0: op steps ms operations operands bytes limit limit_ms share_of_limit
bench.json peaks: f32_gops bf16_gops int16_gops int8_gops weights_gb_s
bench.json baseline: verdict saved_ms ms noise_ms operators steps
bench.json baseline operators 0: op verdict saved_ms ms noise_ms
bench.json baseline steps 0: name op verdict saved_ms ms noise_ms
inspect.json: producer opset file_bytes weight_count inputs outputs operators unsupported saved_plan roles layers nodes kept_whole tenstorrent warnings
inspect.json inputs 0: name dtype shape
inspect.json roles 0: name role fused reason
inspect.json nodes 0: name op pattern rule reason
inspect.json tenstorrent: notes settings estimate layer_estimates
inspect.json tenstorrent estimate: name cycles bytes_moved weight_bytes allocated_bytes free_bytes
inspect.json tenstorrent settings 0: role weight_dtype bias_dtype activation_dtype output_dtype math_fidelity fp32_dest_acc_en packer_l1_acc
inspect.json tenstorrent settings 0: k_block_tiles k_chunk_size emulation
END
