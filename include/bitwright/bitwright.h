// The whole public interface.
#pragma once

#include "bitwright/attention.h"
#include "bitwright/data.h"
#include "bitwright/error.h"
#include "bitwright/inspect.h"
#include "bitwright/limits.h"
#include "bitwright/memory.h"
#include "bitwright/quantize.h"
#include "bitwright/quantizer.h"
#include "bitwright/session.h"
#include "bitwright/tensor.h"
#include "bitwright/tensor_view.h"
#include "bitwright/threads.h"
