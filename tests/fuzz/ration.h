// The memory that one input may take. A valid model may ask for any amount, and for time to match, so the
// fuzzer's machine is a small one: past its ration, allocations fail as they do when memory runs out.
#pragma once

namespace bitwright::fuzz {

/// In force while it lives.
class Ration {
 public:
  Ration();
  Ration(const Ration&) = delete;
  Ration& operator=(const Ration&) = delete;
  ~Ration();
};

}  // namespace bitwright::fuzz
