// The whole public interface, which docs/api.md describes. What lies in detail/ serves our own executable and
// Python module, and may change in any release.
//
// A record only ever gains fields, at its end, with defaults that keep its meaning.
#pragma once

#include "bitwright/attention.h"
#include "bitwright/data.h"
#include "bitwright/error.h"
#include "bitwright/inspect.h"
#include "bitwright/quantize.h"
#include "bitwright/quantizer.h"
#include "bitwright/search.h"
#include "bitwright/session.h"
#include "bitwright/tensor.h"
#include "bitwright/tensor_view.h"
#include "bitwright/tenstorrent.h"
#include "bitwright/threads.h"
