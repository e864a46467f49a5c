#pragma once

namespace bitwright {

/// Chooses how many threads serve the functions that work on arrays, such as `Quantizer` and `qgemm`, in the
/// whole process. 0, the default, uses every core that the process may run on. Results do not depend on it.
/// A `Session` has threads of its own.
void set_threads(int threads);
int get_threads();

}  // namespace bitwright
