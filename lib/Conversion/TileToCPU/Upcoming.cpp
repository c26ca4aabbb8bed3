#include "Conversion/TileToCPU/Upcoming.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace raddle::cpu {

constexpr int64_t kLineBits = 512;
/// Prefetching into the L1 gains nothing.
constexpr int kIntoL2 = 2;

std::optional<Window> Upcoming::windowAfter(Emitter &b, tile::LoadOp op, Window from,
                                            const IRMapping &scalars) {
  auto stream = op->getParentOfType<tile::StreamOp>();
  if (!stream || from.step || op.getTransposed() || op.getIndices().size() < 2)
    return std::nullopt;
  auto moves = [&](Value index) {
    return stream->isAncestor(index.getParentBlock()->getParentOp()) &&
           !matchPattern(index, m_Constant());
  };
  if (moves(op.getIndices().drop_back().back()))
    from.row = b.add(from.row, op.getType().getRows());
  else if (moves(op.getIndices().back()))
    from.column = b.add(from.column, op.getType().getColumns());
  else
    return std::nullopt;
  Value step = scalars.lookup(Value(stream.getStep())),
        steps = scalars.lookup(Value(stream.getSteps()));
  from.rows = b.select(b.lt(b.add(step, 1), steps), from.rows, from.firstRow);
  // The guess may name a page that is never read, which is then no fault.
  if (from.pages)
    from.pages->status = nullptr;
  return from;
}

Upcoming::Upcoming(Emitter &b, const Window &from, tile::TileType type, Value room)
    : type(type), element(from.element), starts(room) {
  b.loop(0, type.getRows(), 1, [&](Value row) {
    // In place of a row that does not exist, memory that is in the cache anyway.
    Line line = from.line(b, row, 0);
    b.store(b.select(line.has(b, 0), line.start, room), b.offset(starts, b.pointerType(), row));
  });
}

void Upcoming::prefetch(Emitter &b, Term row, Term column, int64_t count) const {
  Value start =
      b.offset(b.load(b.pointerType(), b.offset(starts, b.pointerType(), row)), element, column);
  int64_t perLine = kLineBits / element.getIntOrFloatBitWidth();
  for (int64_t i = 0; i < count; i += perLine)
    b.make<LLVM::Prefetch>(b.offset(start, element, i), /*rw=*/0, /*hint=*/kIntoL2, /*cache=*/1);
}

void Upcoming::prefetchShare(Emitter &b, Value share, int64_t shares) const {
  int64_t each = llvm::divideCeilSigned(type.getRows(), shares);
  Value first = b.mul(share, each);
  b.loop(first, b.min(b.add(first, each), type.getRows()), 1,
         [&](Value row) { prefetch(b, row, 0, type.getColumns()); });
}

} // namespace raddle::cpu
