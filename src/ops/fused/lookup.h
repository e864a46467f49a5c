#pragma once

#include "ops/op.h"

namespace bitwright {

/// A step that gathers rows of the PackedMatrix in its attribute "table", and decodes only those.
std::unique_ptr<Op> make_lookup(Attributes& attributes);

}  // namespace bitwright
