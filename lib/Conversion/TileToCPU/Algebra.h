// Products and reductions of buffers.
#pragma once

#include "Conversion/TileToCPU/Buffers.h"

namespace raddle::cpu {

void transpose(Emitter &b, const Buffer &from, const Buffer &to);

/// `result = left * right + init`, keeping at most `accumulators` vectors in registers.
void multiply(Emitter &b, const Buffer &left, const Buffer &right,
              const std::optional<Buffer> &init, const Buffer &result, int64_t accumulators);

/// A product of up to this many rows does not pay for transposing its second operand.
inline constexpr int64_t kFewRows = 8;

/// As `multiply`, with `right` transposed: the inner products of rows.
void multiplyRows(Emitter &b, const Buffer &left, const Buffer &right,
                  const std::optional<Buffer> &init, const Buffer &result);

void reduce(Emitter &b, tile::Combiner combiner, const Buffer &input,
            const std::optional<Buffer> &init, const Buffer &result);

} // namespace raddle::cpu
