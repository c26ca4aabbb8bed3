#include "Conversion/TileToGPU/Fragment.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::sm90 {

static int64_t elementsPerRegister(TileType type) {
  return type.getColumns() > 1 && type.getElementType().getIntOrFloatBitWidth() == 16 ? 2 : 1;
}

static int64_t indexOf(TileType type, int64_t row, int64_t column) {
  row %= Fragment::rowCount(type);
  if (type.getColumns() == 1)
    return row;
  return (column / 2 * Fragment::rowCount(type) + row) * 2 + column % 2;
}

int64_t Fragment::registerCount(TileType type) {
  return rowCount(type) * columnCount(type) / elementsPerRegister(type);
}

int64_t Fragment::registerOf(TileType type, int64_t row, int64_t column) {
  return indexOf(type, row, column) / elementsPerRegister(type);
}

Value Fragment::at(int64_t row, int64_t column) const {
  return elements[indexOf(type, row, column)];
}

Fragment::Fragment(Emitter &b, TileType type, ValueRange registers) : type(type) {
  if (elementsPerRegister(type) == 1) {
    elements = registers;
    return;
  }
  for (Value packed : registers) {
    Value pair = b.bitcast(packed, VectorType::get(2, type.getElementType()));
    for (int64_t i : {0, 1})
      elements.push_back(b.make<LLVM::ExtractElementOp>(pair, b.i32(i)));
  }
}

Values Fragment::build(Emitter &b, TileType type, Generator generator) {
  Values elements(rowCount(type) * columnCount(type));
  for (int64_t column = 0; column < columnCount(type); ++column)
    for (int64_t row = 0; row < rowCount(type); ++row)
      elements[indexOf(type, row, column)] = generator(row, column);
  if (elementsPerRegister(type) == 1)
    return elements;
  Values registers;
  for (size_t first = 0; first < elements.size(); first += 2) {
    Value pair = b.make<LLVM::PoisonOp>(VectorType::get(2, type.getElementType()));
    for (int64_t i : {0, 1})
      pair = b.make<LLVM::InsertElementOp>(pair, elements[first + i], b.i32(i));
    registers.push_back(b.bitcast(pair, b.getI32Type()));
  }
  return registers;
}

} // namespace raddle::sm90
