#include "Conversion/TileToGPU/Registers/Fragment.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

static int64_t elementsPerRegister(TileType type) {
  return type.getColumns() > 1 && type.getElementBytes() <= 2 ? 2 : 1;
}

static int64_t indexOf(FragmentShape shape, int64_t row, int64_t column) {
  row %= shape.rows;
  return shape.columns == 1 ? row : (column / 2 * shape.rows + row) * 2 + column % 2;
}

int64_t FragmentShape::registerCount() const { return rows * columns / elementsPerRegister(type); }

int64_t FragmentShape::registerOf(int64_t row, int64_t column) const {
  return indexOf(*this, row, column) / elementsPerRegister(type);
}

Value Fragment::at(int64_t row, int64_t column) const {
  return elements[indexOf(shape, row, column)];
}

Fragment::Fragment(Emitter &b, FragmentShape shape, ValueRange registers) : shape(shape) {
  TileType type = shape.type;
  if (elementsPerRegister(type) == 1) {
    elements = registers;
    return;
  }
  for (Value packed : registers) {
    if (type.getElementType().isInteger(1)) {
      elements.append({b.ne(b.bitAnd(packed, 0xFF), 0), b.ne(b.bitAnd(packed, 0xFF00), 0)});
      continue;
    }
    Value pair = b.bitcast(packed, VectorType::get(2, type.getElementType()));
    for (int64_t i : {0, 1})
      elements.push_back(b.make<LLVM::ExtractElementOp>(pair, b.i32(i)));
  }
}

Values Fragment::build(Emitter &b, FragmentShape shape, Generator generator) {
  TileType type = shape.type;
  Values elements(shape.rows * shape.columns);
  for (int64_t column = 0; column < shape.columns; ++column)
    for (int64_t row = 0; row < shape.rows; ++row)
      elements[indexOf(shape, row, column)] = generator(row, column);
  if (elementsPerRegister(type) == 1)
    return elements;
  Values registers;
  for (size_t first = 0; first < elements.size(); first += 2) {
    if (type.getElementType().isInteger(1)) {
      registers.push_back(
          b.bitOr(b.narrow(elements[first]), b.shiftLeft(b.narrow(elements[first + 1]), 8)));
      continue;
    }
    Value pair = b.make<LLVM::PoisonOp>(VectorType::get(2, type.getElementType()));
    for (int64_t i : {0, 1})
      pair = b.make<LLVM::InsertElementOp>(pair, elements[first + i], b.i32(i));
    registers.push_back(b.bitcast(pair, b.getI32Type()));
  }
  return registers;
}

} // namespace raddle::nvidia
