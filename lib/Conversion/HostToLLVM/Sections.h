// A long host function, cut into sections that are compiled apart.
//
// LLVM's time and memory grow faster than a function's length, and each launch in it takes more of
// the stack. So a function of many launches is cut after each of them, and runs as a loop over its
// sections. Sections that differ only in their operands, as those of equal layers do, are of one
// kind, and share their code. A section finds its operands through a row of numbers.
//
// Two arrays of words last from one section to the next. The *frame* holds the values that later
// sections use. The *ledger* has an entry for each scratch array that outlives its section: where
// in the workspace it begins and ends.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace raddle {

/// The words that stand for a value: one for a scalar, and a view's address, sizes and strides.
int64_t wordsOf(mlir::Type type);

struct Section {
  llvm::iterator_range<mlir::Block::iterator> ops;
  /// The earlier constants that it uses, which it makes again.
  llvm::SmallVector<mlir::Value> constants = {};
  /// The other earlier values that it uses, and its own that later sections use.
  llvm::SmallVector<mlir::Value> inputs = {}, outputs = {};
  /// The earlier scratch arrays that it frees, and its own that it does not.
  llvm::SmallVector<mlir::Value> freed = {}, kept = {};
};

struct Sections {
  /// Gives nothing for a function that is short enough to compile whole.
  static std::optional<Sections> cut(mlir::func::FuncOp host);

  /// The first section of each kind.
  llvm::SmallVector<Section, 0> kinds;
  /// For each section in turn, its kind and where its row starts.
  llvm::SmallVector<std::pair<int64_t, int64_t>> order;
  /// A row has the number of the ledger's entries to heed, the first word of each input and each
  /// output, and the entry of each array that is freed and each that is kept. An input that is an
  /// argument lies in the call's words, and the others in the frame.
  llvm::SmallVector<int64_t> rows;
  int64_t frameWords = 0, ledgerEntries = 0;
};

} // namespace raddle
