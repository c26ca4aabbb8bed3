#include "Conversion/TileToCPU/Codes.h"

#include "Conversion/Support/Codes.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "raddle/Routing/Work.h"

#include <numeric>

using namespace mlir;

namespace raddle::cpu {

static Value loadCodes(Emitter &b, tile::CodeFormat format, const Buffer &codes, Value row,
                       Value column, int64_t lanes) {
  if (codesPerByte(format) == 1)
    return b.bitAnd(codes.load(b, row, column, lanes), 0xFF);
  Value bytes = codes.load(b, row, b.div(column, 2), lanes / 2);
  return b.bitAnd(b.make<vector::InterleaveOp>(bytes, b.shiftRight(bytes, 4)), 0xF);
}

void unpack(Emitter &b, tile::CodeFormat format, const Buffer &codes, const Buffer &to,
            const std::optional<Buffer> &scales, const std::optional<Buffer> &zeros, int64_t run,
            int64_t first, bool dealt) {
  // A vector lies within one run.
  int64_t lanes = dealt ? tile::kDealtTerms
                        : lanesFor(run % 8 == 0 ? std::gcd(to.columns(), run) : to.columns());
  b.loop(0, to.rows(), 1, [&](Value row) {
    b.loop(first, first + to.columns(), lanes, [&](Value column) {
      auto numberOf = [&](const Buffer &numbers) {
        Value own = numbers.loadSplat(
            b, row, numbers.columns() == 1 ? b.i32(0) : b.div(column, run), lanes);
        return b.cast(own, b.getF32Type());
      };
      Value values = decode(b, format, loadCodes(b, format, codes, row, column, lanes));
      if (zeros)
        values = b.sub(values, numberOf(*zeros));
      // Without a scale, every type holds the values exactly.
      if (scales)
        values = b.cast(b.mul(values, numberOf(*scales)), to.type.getElementType());
      if (Numbers m; dealt)
        values = b.make<vector::ShuffleOp>(values, values,
                                           llvm::map_to_vector(llvm::seq(lanes), [&](int64_t i) {
                                             return tile::dealtTerm(m, i);
                                           }));
      to.store(b, values, row, b.sub(column, first));
    });
  });
}

void pack(Emitter &b, tile::CodeFormat format, const Buffer &from, const Buffer &codes) {
  fill(b, codes, [&](Value row, Value column, int64_t lanes) {
    return encode(b, format, from.load(b, row, column, lanes));
  });
}

} // namespace raddle::cpu
