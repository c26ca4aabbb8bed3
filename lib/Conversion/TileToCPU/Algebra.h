// Products and reductions of buffers.
#pragma once

#include "Conversion/TileToCPU/Buffers.h"
#include "Conversion/TileToCPU/Upcoming.h"

namespace raddle::cpu {

void transpose(Emitter &b, const Buffer &from, const Buffer &to);

/// `result = left * right + init`, keeping at most `accumulators` vectors in registers. It
/// prefetches `upcoming`, the tile after `right`, if that is not null.
void multiply(Emitter &b, const Buffer &left, const Buffer &right,
              const std::optional<Buffer> &init, const Buffer &result, int64_t accumulators,
              const Upcoming *upcoming);

/// A product of up to this many rows does not pay for transposing its second operand.
inline constexpr int64_t kFewRows = 8;

/// As `multiply`, with `right` transposed: the inner products of rows.
void multiplyRows(Emitter &b, const Buffer &left, const Buffer &right,
                  const std::optional<Buffer> &init, const Buffer &result,
                  const Upcoming *upcoming);

void reduce(Emitter &b, tile::Combiner combiner, const Buffer &input,
            const std::optional<Buffer> &init, const Buffer &result);

} // namespace raddle::cpu
