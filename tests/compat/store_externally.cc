// For generate.py: writes a model again as it would be written if it were over 2 GB, with its weights apart.
#include <cstdio>

#include "io/onnx.h"

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  bitwright::write_onnx(bitwright::read_onnx(argv[1]), argv[2], /*most_embedded_bytes=*/0);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
