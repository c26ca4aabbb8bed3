#include "Conversion/TileToGPU/Registers/Fragment.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

static int64_t elementsPerRegister(FragmentShape shape) {
  if (shape.type.getElementType().isInteger(8))
    return shape.packsFour() ? 4 : 1;
  return shape.columns > 1 && shape.type.getElementBytes() <= 2 ? 2 : 1;
}

static int64_t indexOf(FragmentShape shape, int64_t row, int64_t column) {
  row %= shape.rows;
  int64_t run = shape.packsFour() ? 4 : 2;
  return shape.columns == 1 ? row : (column / run * shape.rows + row) * run + column % run;
}

int64_t FragmentShape::registerCount() const { return rows * columns / elementsPerRegister(*this); }

int64_t FragmentShape::registerOf(int64_t row, int64_t column) const {
  return indexOf(*this, row, column) / elementsPerRegister(*this);
}

Value Fragment::at(int64_t row, int64_t column) const {
  return elements[indexOf(shape, row, column)];
}

Fragment::Fragment(Emitter &b, FragmentShape shape, ValueRange registers) : shape(shape) {
  TileType type = shape.type;
  int64_t count = elementsPerRegister(shape);
  if (count == 1) {
    elements = registers;
    return;
  }
  for (Value packed : registers) {
    if (type.getElementType().isInteger(1)) {
      elements.append({b.ne(b.bitAnd(packed, 0xFF), 0), b.ne(b.bitAnd(packed, 0xFF00), 0)});
      continue;
    }
    Value together = b.bitcast(packed, VectorType::get(count, type.getElementType()));
    for (int64_t i = 0; i < count; ++i)
      elements.push_back(b.make<LLVM::ExtractElementOp>(together, b.i32(i)));
  }
}

Values Fragment::build(Emitter &b, FragmentShape shape, Generator generator) {
  TileType type = shape.type;
  Values elements(shape.rows * shape.columns);
  for (int64_t column = 0; column < shape.columns; ++column)
    for (int64_t row = 0; row < shape.rows; ++row)
      elements[indexOf(shape, row, column)] = generator(row, column);
  int64_t count = elementsPerRegister(shape);
  if (count == 1)
    return elements;
  Values registers;
  for (size_t first = 0; first < elements.size(); first += count) {
    if (type.getElementType().isInteger(1)) {
      registers.push_back(
          b.bitOr(b.narrow(elements[first]), b.shiftLeft(b.narrow(elements[first + 1]), 8)));
      continue;
    }
    Value together = b.make<LLVM::PoisonOp>(VectorType::get(count, type.getElementType()));
    for (int64_t i = 0; i < count; ++i)
      together = b.make<LLVM::InsertElementOp>(together, elements[first + i], b.i32(i));
    registers.push_back(b.bitcast(together, b.getI32Type()));
  }
  return registers;
}

} // namespace raddle::nvidia
