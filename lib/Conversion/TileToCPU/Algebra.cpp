#include "Conversion/TileToCPU/Algebra.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numeric>

using namespace mlir;

namespace raddle::cpu {

/// The rows of a dot's block of accumulators. It divides every tile's rows.
constexpr int64_t kBlockRows = 4;

/// Transposes the square matrix of `size` units in each group of `size` units of the vectors. A
/// unit is `unit` adjacent lanes, of vectors that are `unit` apart.
static void transposeUnits(Emitter &b, Values &vectors, int64_t size, int64_t unit) {
  int64_t lanes = std::ssize(vectors), group = size * unit;
  // Each round rotates the bits of a unit's index by one; log2(size) swap row and column.
  for (int64_t round = 1; round < size; round *= 2) {
    Values next;
    for (int64_t v = 0; v < lanes; ++v) {
      int64_t i = v % group / unit, first = v - i * unit;
      auto order = llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
        int64_t j = lane % group / unit;
        return lane + (i % 2 * size / 2 + j / 2 - j) * unit + j % 2 * lanes;
      });
      next.push_back(b.make<vector::ShuffleOp>(vectors[first + i / 2 * unit],
                                               vectors[first + (i + size) / 2 * unit], order));
    }
    vectors = next;
  }
}

void transpose(Emitter &b, const Buffer &from, const Buffer &to) {
  int64_t n = std::gcd(std::gcd(from.rows(), from.columns()), 8);
  b.loop(0, from.rows(), n, [&](Value row) {
    b.loop(0, from.columns(), n, [&](Value column) {
      Values block;
      for (int64_t i = 0; i < n; ++i)
        block.push_back(from.load(b, b.add(row, i), column, n));
      // AVX2 interleaves in one instruction only within each 16 bytes, or else whole halves.
      int64_t within = std::min<int64_t>(n, from.element().isF64() ? 2 : 4);
      transposeUnits(b, block, within, 1);
      transposeUnits(b, block, n / within, within);
      for (int64_t i = 0; i < n; ++i)
        to.store(b, block[i], b.add(column, i), row);
    });
  });
}

void multiply(Emitter &b, const Buffer &left, const Buffer &right,
              const std::optional<Buffer> &init, const Buffer &result, int64_t accumulators,
              const Upcoming *upcoming) {
  // The columns of a block of accumulators, whose vectors are as wide as divides it.
  int64_t blockColumns =
      std::max<int64_t>(accumulators * 16 / kBlockRows / (result.element().isF64() ? 2 : 1), 4);
  int64_t lanes = lanesFor(blockColumns);
  if (lanes > result.columns())
    lanes = lanesFor(result.columns());
  // A dot of few rows takes about as long as memory does, so it prefetches at every term.
  bool few = result.rows() <= kFewRows;
  auto multiplyColumns = [&](Value column, int64_t across) {
    b.loop(0, result.rows(), kBlockRows, [&](Value row) {
      auto rowOf = [&](int64_t i) { return b.add(row, i / across); };
      // A last vector that would reach past the row overlaps the one before it instead.
      auto columnOf = [&](int64_t i) {
        Value own = b.add(column, i % across * lanes);
        bool mayOverlap = result.columns() % lanes != 0 && i % across == across - 1;
        return mayOverlap ? b.min(own, result.columns() - lanes) : own;
      };
      if (upcoming && !few)
        b.when(b.eq(column, 0), [&] {
          upcoming->prefetchShare(b, b.div(row, kBlockRows), result.rows() / kBlockRows);
        });
      Values sums;
      for (int64_t i = 0; i < kBlockRows * across; ++i)
        sums.push_back(init ? init->load(b, rowOf(i), columnOf(i), lanes)
                            : b.constant(VectorType::get(lanes, result.element()), 0));
      sums = b.loop(0, left.columns(), 1, sums, [&](Value k, ValueRange carried) {
        if (upcoming && few)
          upcoming->prefetch(b, k, column, across * lanes);
        Values next;
        for (int64_t i = 0; i < kBlockRows * across; ++i) {
          Value x = left.loadSplat(b, rowOf(i), k, lanes);
          next.push_back(b.fma(x, right.load(b, k, columnOf(i), lanes), carried[i]));
        }
        return next;
      });
      for (int64_t i = 0; i < kBlockRows * across; ++i)
        result.store(b, sums[i], rowOf(i), columnOf(i));
    });
  };
  // The vectors of a row are cut into blocks of about equal width, as 5 is into 3 and 2: a block of
  // one vector has too few sums to keep the multipliers busy.
  int64_t vectors = llvm::divideCeilSigned(result.columns(), lanes),
          blocks = llvm::divideCeilSigned(result.columns(), blockColumns),
          narrow = vectors / blocks, wideEnd = vectors % blocks * (narrow + 1) * lanes;
  if (wideEnd != 0)
    b.loop(0, wideEnd, (narrow + 1) * lanes,
           [&](Value column) { multiplyColumns(column, narrow + 1); });
  b.loop(wideEnd, vectors * lanes, narrow * lanes,
         [&](Value column) { multiplyColumns(column, narrow); });
}

/// Lane `i` of the result is the sum of the lanes of vector `i`.
static Value sumEach(Emitter &b, Values vectors) {
  int64_t lanes = std::ssize(vectors);
  for (int64_t run = 1; run < lanes; run *= 2) {
    Values next;
    for (size_t i = 0; i < vectors.size(); i += 2) {
      // Runs of lanes come from the two vectors in turn.
      auto half = [&](int64_t odd) -> Value {
        return b.make<vector::ShuffleOp>(
            vectors[i], vectors[i + 1], llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
              return ((lane & ~run) | odd * run) + ((lane & run) != 0 ? lanes : 0);
            }));
      };
      Value even = half(0);
      next.push_back(b.add(even, half(1)));
    }
    vectors = next;
  }
  return vectors[0];
}

void multiplyRows(Emitter &b, const Buffer &left, const Buffer &right,
                  const std::optional<Buffer> &init, const Buffer &result,
                  const Upcoming *upcoming) {
  // As many sums as lanes, of the width that every processor has, fit its registers.
  int64_t lanes = result.element().isF64() ? 4 : 8, across = lanes / kBlockRows;
  b.loop(0, result.columns(), across, [&](Value column) {
    for (int64_t i = 0; upcoming && i < across; ++i)
      upcoming->prefetch(b, b.add(column, i), 0, right.columns());
    b.loop(0, result.rows(), kBlockRows, [&](Value row) {
      Values sums(lanes, b.constant(VectorType::get(lanes, result.element()), 0));
      sums = b.loop(0, left.columns(), lanes, sums, [&](Value k, ValueRange carried) {
        Values next;
        for (int64_t i = 0; i < lanes; ++i)
          next.push_back(b.fma(left.load(b, b.add(row, i / across), k, lanes),
                               right.load(b, b.add(column, i % across), k, lanes), carried[i]));
        return next;
      });
      Value all = sumEach(b, sums);
      for (int64_t i = 0; i < kBlockRows; ++i) {
        Value own = b.make<vector::ShuffleOp>(
            all, all, llvm::to_vector(llvm::seq(i * across, (i + 1) * across)));
        result.store(b, init ? b.add(init->load(b, b.add(row, i), column, across), own) : own,
                     b.add(row, i), column);
      }
    });
  });
}

void reduce(Emitter &b, tile::Combiner combiner, const Buffer &input,
            const std::optional<Buffer> &init, const Buffer &result) {
  auto join = [&](Value x, Value y) {
    return combiner == tile::Combiner::Sum ? b.add(x, y) : b.max(x, y);
  };
  int64_t lanes = lanesFor(input.columns());
  b.loop(0, input.rows(), 1, [&](Value row) {
    Value joined = b.loop(lanes, input.columns(), lanes, input.load(b, row, 0, lanes),
                          [&](Value column, ValueRange carried) {
                            return Values{join(carried[0], input.load(b, row, column, lanes))};
                          })[0];
    for (int64_t half = lanes / 2; half >= result.columns(); half /= 2) {
      auto part = [&](int64_t first) -> Value {
        return b.make<vector::ShuffleOp>(joined, joined,
                                         llvm::to_vector(llvm::seq(first, first + half)));
      };
      Value low = part(0);
      joined = join(low, part(half));
    }
    result.store(b, init ? join(init->load(b, row, 0, result.columns()), joined) : joined, row, 0);
  });
}

} // namespace raddle::cpu
