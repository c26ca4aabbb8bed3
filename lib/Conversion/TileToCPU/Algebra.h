// Products and reductions of buffers.
#pragma once

#include "Conversion/TileToCPU/Buffers.h"

namespace raddle::cpu {

void transpose(Emitter &b, const Buffer &from, const Buffer &to);

/// `result = left * right + init`, keeping at most `accumulators` vectors in registers.
void multiply(Emitter &b, const Buffer &left, const Buffer &right,
              const std::optional<Buffer> &init, const Buffer &result, int64_t accumulators);

void reduce(Emitter &b, tile::Combiner combiner, const Buffer &input,
            const std::optional<Buffer> &init, const Buffer &result);

} // namespace raddle::cpu
