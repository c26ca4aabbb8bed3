// Scores: the softcap, the score function, the bias and the mask, in that order.
#pragma once

#include "Conversion/RaddleToTile/Attention/Walks.h"

namespace raddle {

/// Turns the products `q.k` of one block into scores, which are -inf for keys that are not seen.
mlir::Value score(const Kernel &kernel, const Item &item, const Sequence &sequence,
                  mlir::Value products, const KeyBlock &block);

} // namespace raddle
