// Maps: a scalar body for each of a thread's elements.
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Roles/Consumer.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {
namespace {

/// What a value of a map's body changes with.
struct Follows {
  bool onlyColumns() const { return columns && !rows; }

  bool rows = false, columns = false;
};
using Dependences = DenseMap<Value, Follows>;

Follows operandsFollow(Operation &element, const Dependences &follows) {
  Follows own;
  for (Value operand : element.getOperands()) {
    own.rows |= follows.lookup(operand).rows;
    own.columns |= follows.lookup(operand).columns;
  }
  return own;
}

Dependences findDependences(MapOp op) {
  Dependences follows;
  for (auto [argument, input] : llvm::zip(op.getBody()->getArguments(), op.getInputs())) {
    TileType type = heldTile(input.getType());
    follows[argument] = {type.getRows() > 1, type.getColumns() > 1};
  }
  for (Operation &element : op.getBody()->without_terminator()) {
    Follows own = operandsFollow(element, follows);
    for (Value result : element.getResults())
      follows[result] = own;
  }
  return follows;
}

/// Whether a map's body can be repeated for each of a thread's elements. A longer one would then
/// take minutes to compile, so it runs as a loop over local memory.
bool isShort(MapOp op, const Dependences &follows, FragmentShape shape, const ScalarCosts &costs) {
  constexpr int64_t kUsualElements = 64;
  Block &body = *op.getBody();
  if (body.getOperations().size() > kMostUnrolledCost || costs.isLong(body))
    return false;
  // The copies of an op that follows only the rows, or only the columns, are merged.
  int64_t total = 0;
  for (Operation &element : body.without_terminator()) {
    Follows own = operandsFollow(element, follows);
    total += costs.of(element) * (own.rows ? shape.rows : 1) * (own.columns ? shape.columns : 1);
  }
  return total <= kMostUnrolledCost * std::max(shape.rows * shape.columns, kUsualElements);
}

/// The ops of a map that follow only the column's number, such as a mask's `document[j]`.
struct ColumnWork {
  ColumnWork(MapOp op, const Dependences &follows, const ScalarCosts &costs) {
    for (Operation &element : op.getBody()->without_terminator()) {
      if (!operandsFollow(element, follows).onlyColumns())
        continue;
      ops.insert(&element);
      cost += costs.of(element);
      for (Value result : element.getResults())
        if (llvm::any_of(result.getUsers(), [&](Operation *user) {
              return isa<YieldOp>(user) || !operandsFollow(*user, follows).onlyColumns();
            }))
          shared.push_back(result);
    }
  }

  /// Whether it saves more than the shuffles cost, each of which takes as long as four other ops.
  bool isWorthSharing() const {
    int64_t words = 0;
    for (Value value : shared)
      words += value.getType().getIntOrFloatBitWidth() == 64 ? 2 : 1;
    return cost > 4 * words;
  }

  DenseSet<Operation *> ops;
  Values shared;
  int64_t cost = 0;
};

/// How much an integer grows from one row to the next, and from one column to the next.
struct Slopes {
  int64_t rows = 0, columns = 0;
};

/// The sums and differences of both a row's number and a column's, such as `p - j`.
DenseMap<Value, Slopes> findDiagonals(MapOp op, const Dependences &follows) {
  DenseMap<Value, Slopes> linear, diagonals;
  for (auto [argument, input] : llvm::zip(op.getBody()->getArguments(), op.getInputs()))
    if (Follows own = follows.lookup(argument); input.getDefiningOp<IotaOp>())
      linear[argument] = {own.rows ? 1 : 0, own.columns ? 1 : 0};
  auto isLinear = [&](Value x) {
    return linear.contains(x) || (!follows.lookup(x).rows && !follows.lookup(x).columns);
  };
  for (Operation &element : op.getBody()->without_terminator()) {
    if (!isa<arith::AddIOp, arith::SubIOp>(element) ||
        !llvm::all_of(element.getOperands(), isLinear))
      continue;
    Slopes x = linear.lookup(element.getOperand(0)), y = linear.lookup(element.getOperand(1));
    int64_t sign = isa<arith::AddIOp>(element) ? 1 : -1;
    Slopes own = {x.rows + sign * y.rows, x.columns + sign * y.columns};
    // Larger ones are rare, and their offsets could overflow.
    if (std::abs(own.rows) > 1 || std::abs(own.columns) > 1)
      continue;
    linear[element.getResult(0)] = own;
    if (own.rows != 0 && own.columns != 0)
      diagonals[element.getResult(0)] = own;
  }
  return diagonals;
}

/// Whether it changes a tile as a function of each element's row and column, as a mask does.
bool followsPositions(MapOp op, const Dependences &follows) {
  bool onlyNumbers = llvm::all_of(op.getBody()->getArguments(), [&](BlockArgument argument) {
    return !follows.lookup(argument).onlyColumns() ||
           op.getInputs()[argument.getArgNumber()].getDefiningOp<IotaOp>();
  });
  return onlyNumbers && op.getType().getRows() > 1 && op.getBody()->getOps<WriteOp>().empty() &&
         llvm::count_if(op.getInputs(), [](Value x) { return x.getDefiningOp<IotaOp>(); }) == 2;
}

} // namespace

/// The eight lanes that hold a column would each compute the same for it, for all their 32 columns
/// of 128. Instead lane `l` computes columns `l`, `l + 32` and so on, and the others fetch that.
void Consumer::lowerSharingColumns(MapOp op, const DenseSet<Operation *> &columnOps,
                                   ValueRange shared) {
  Block &body = *op.getBody();
  auto inputs = llvm::map_to_vector(op.getInputs(), [&](Value tile) { return fragmentOf(tile); });
  Dependences follows = findDependences(op);
  for (Operation &element : body.without_terminator())
    if (Follows own = operandsFollow(element, follows); !own.rows && !own.columns)
      lowerOp(element);

  // A shuffle moves 32 bits or 64.
  auto widened = [&](Value x) {
    if (x.getType().getIntOrFloatBitWidth() >= 32)
      return x;
    return b.cast(x, x.getType().isFloat() ? Type(b.getF32Type()) : b.getI32Type());
  };
  SmallVector<Values> rounds;
  for (int64_t first = 0; first < op.getType().getColumns(); first += kWarpThreads) {
    Value column = b.add(b.rem(threadIndex(b), kWarpThreads), first);
    for (auto [argument, input] : llvm::zip(body.getArguments(), op.getInputs()))
      if (follows.lookup(argument).onlyColumns())
        scalars.map(Value(argument),
                    b.add(scalar(input.getDefiningOp<IotaOp>().getStart()), column));
    for (Operation &element : body.without_terminator())
      if (columnOps.contains(&element))
        lowerOp(element);
    rounds.push_back(llvm::map_to_vector(shared, [&](Value x) { return widened(scalar(x)); }));
  }

  define(op, [&](int64_t row, int64_t column) {
    int64_t offset = kSums.columnOffset(column);
    if (row == 0) {
      Value lane = b.add(firstColumn(op.getType()), offset % kWarpThreads);
      for (auto [value, held] : llvm::zip(shared, rounds[offset / kWarpThreads]))
        scalars.map(value, b.cast(fromLane(b, held, lane), value.getType()));
    }
    for (auto [argument, input] : llvm::zip(body.getArguments(), inputs))
      scalars.map(Value(argument), input.at(row, column));
    for (Operation &element : body.without_terminator())
      if (!columnOps.contains(&element))
        lowerOp(element);
    return scalar(body.getTerminator()->getOperand(0));
  });
}

/// Whether a map is marked as a product with a column of mostly ones, and is such a product.
static bool hasMostlyOnes(MapOp op) {
  Block &body = *op.getBody();
  auto product = dyn_cast<arith::MulFOp>(body.front());
  return op->hasAttr(kMostlyOnesAttr) && product &&
         llvm::equal(product->getOperands(), body.getArguments()) &&
         body.getTerminator()->getOperand(0) == product &&
         product->getNextNode() == body.getTerminator() &&
         op.getInputs()[0].getType() == op.getType();
}

void Consumer::lower(MapOp op) {
  if (!hasMostlyOnes(op))
    return lowerEveryElement(op);
  Fragment factors = fragmentOf(op.getInputs()[1]);
  FragmentShape shape = shapeOf(op.getInputs()[1].getType());
  Value ones = b.constant(b.getI1Type(), 1);
  for (int64_t i = 0; i < shape.rows * shape.columns; ++i)
    ones = b.bitAnd(ones, b.eq(factors.at(i % shape.rows, i / shape.rows), 1.0));
  Values result = b.choose(
      inEveryLane(b, ones), [&] { return registers[op.getInputs()[0]]; },
      [&] {
        lowerEveryElement(op);
        return registers[op];
      });
  registers[op] = result;
}

void Consumer::lowerEveryElement(MapOp op) {
  Dependences follows = findDependences(op);
  bool repeats = isShort(op, follows, shapeOf(op.getType()), costs);
  // A table is read in a branch that few blocks take. If that branch used the columns' numbers
  // themselves, the path that all blocks take would compute them and keep them in registers. A
  // kernel that fetches an array is an exception: there the shuffles' results make ptxas spill.
  bool readsRarely = isa<scf::IfOp>(op->getParentOp()) && !op.getBody()->getOps<ReadOp>().empty() &&
                     !holds<FetchOp>(frame.kernel);
  if (ColumnWork work(op, follows, costs);
      repeats && followsPositions(op, follows) &&
      (work.isWorthSharing() || (readsRarely && !work.shared.empty())))
    return lowerSharingColumns(op, work.ops, work.shared);

  auto inputs = llvm::map_to_vector(op.getInputs(), [&](Value tile) { return fragmentOf(tile); });
  Block &body = *op.getBody();
  if (repeats) {
    // A thread's 64 elements lie on 34 diagonals. If each `p - j` is the first one plus a constant,
    // the work that follows from it is merged along them.
    DenseMap<Value, Slopes> diagonals = findDiagonals(op, follows);
    DenseMap<Value, Value> first;
    return define(op, [&](int64_t row, int64_t column) {
      for (auto [argument, input] : llvm::zip(body.getArguments(), inputs))
        scalars.map(Value(argument), input.at(row, column));
      for (Operation &element : body.without_terminator()) {
        lowerOp(element);
        Value result = element.getNumResults() == 1 ? element.getResult(0) : nullptr;
        if (auto slopes = diagonals.find(result); slopes != diagonals.end())
          scalars.map(result, b.add(first.try_emplace(result, scalar(result)).first->second,
                                    slopes->second.rows * kSums.rowOffset(row) +
                                        slopes->second.columns * kSums.columnOffset(column)));
      }
      return scalar(body.getTerminator()->getOperand(0));
    });
  }

  int64_t columns = shapeOf(op.getType()).columns, count = shapeOf(op.getType()).rows * columns;
  Type element = op.getType().getElementType();
  Value results = b.stackSlot(element, count);
  Values slots;
  for (auto [type, input] : llvm::zip(body.getArgumentTypes(), inputs)) {
    slots.push_back(b.stackSlot(type, count));
    for (int64_t i = 0; i < count; ++i)
      b.store(input.at(i / columns, i % columns), b.offset(slots.back(), type, i));
  }
  b.loop(0, count, 1, [&](Value i) {
    Values elements;
    for (auto [type, slot] : llvm::zip(body.getArgumentTypes(), slots))
      elements.push_back(b.load(type, b.offset(slot, type, i)));
    scalars.map(body.getArguments(), elements);
    lowerBlock(body);
    b.store(scalar(body.getTerminator()->getOperand(0)), b.offset(results, element, i));
  });
  define(op, [&](int64_t row, int64_t column) {
    return b.load(element, b.offset(results, element, row * columns + column));
  });
}

} // namespace raddle::nvidia
