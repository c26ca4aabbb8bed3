#include "Conversion/HostToLLVM/Sections.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/IR/Matchers.h"
#include "raddle/Dialect/Tile/IR/Ops.h"
#include "llvm/ADT/BitVector.h"

#include <map>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

int64_t wordsOf(Type type) {
  auto view = dyn_cast<ViewType>(type);
  return view ? 1 + 2 * view.getRank() : 1;
}

namespace {

/// A function of up to this many sections stays whole. One layer of experts has seven.
constexpr size_t kMostWhole = 8;
/// A section without a launch ends after this many ops.
constexpr int64_t kMostOps = 1024;

bool launches(Operation &op) {
  return op
      .walk([](Operation *nested) {
        return isa<gpu::LaunchFuncOp, ParallelOp>(nested) ? WalkResult::interrupt()
                                                          : WalkResult::advance();
      })
      .wasInterrupted();
}

SmallVector<Section, 0> findSections(Block &body) {
  SmallVector<Section, 0> sections;
  Block::iterator begin = body.begin();
  Operation *earliestEnd = &body.front();
  int64_t length = 0;
  for (Operation &op : body.without_terminator()) {
    // A tensor map lies on its section's stack, so its users must be in that section.
    if (auto map = dyn_cast<TensorMapOp>(op))
      for (Operation *user : map.getMap().getUsers())
        if (Operation *outer = body.findAncestorOpInBlock(*user);
            earliestEnd->isBeforeInBlock(outer))
          earliestEnd = outer;
    bool ends = (++length >= kMostOps || launches(op)) && !op.isBeforeInBlock(earliestEnd);
    if (ends || op.getNextNode() == body.getTerminator()) {
      sections.push_back({{begin, std::next(op.getIterator())}});
      begin = sections.back().ops.end();
      length = 0;
    }
  }
  return sections;
}

/// Equal for two sections exactly if the code of one serves for the other.
using Key = std::vector<uintptr_t>;

/// Lists what a section takes from earlier ones, and writes its ops down as a key.
class SectionReader {
public:
  explicit SectionReader(Section &section) : section(section) {
    for (Operation &op : section.ops) {
      if (isa<ScratchOp>(op))
        section.kept.push_back(op.getResult(0));
      if (auto free = dyn_cast<FreeOp>(op)) {
        if (!llvm::is_contained(section.kept, free.getView()))
          section.freed.push_back(free.getView());
        llvm::erase(section.kept, free.getView());
      }
      read(op);
    }
  }

  Key key;

private:
  void note(auto uniqued) {
    key.push_back(reinterpret_cast<uintptr_t>(uniqued.getAsOpaquePointer()));
  }

  void define(ValueRange values) {
    key.push_back(values.size());
    for (Value value : values) {
      numbers.try_emplace(value, numbers.size());
      note(value.getType());
    }
  }

  void use(Value value) {
    auto [entry, isNew] = numbers.try_emplace(value, numbers.size());
    key.push_back(entry->second);
    if (!isNew)
      return;
    Attribute constant;
    (matchPattern(value, m_Constant(&constant)) ? section.constants : section.inputs)
        .push_back(value);
    note(constant);
    note(value.getType());
    key.push_back(isa<BlockArgument>(value));
  }

  void read(Operation &op) {
    note(op.getName());
    note(op.getAttrDictionary());
    key.push_back(op.getNumOperands());
    for (Value operand : op.getOperands())
      use(operand);
    for (Region &region : op.getRegions()) {
      key.push_back(region.getBlocks().size());
      for (Block &block : region) {
        define(block.getArguments());
        key.push_back(block.getOperations().size());
        for (Operation &nested : block)
          read(nested);
      }
    }
    define(op.getResults());
  }

  Section &section;
  DenseMap<Value, uintptr_t> numbers;
};

/// Gives values their words and scratch arrays their entries, one section after another.
class RowWriter {
public:
  RowWriter(func::FuncOp host, Sections &all) : all(all) {
    int64_t count = 0;
    for (Value argument : host.getArguments())
      words[argument] = std::exchange(count, count + wordsOf(argument.getType()));
  }

  void write(const Section &section) {
    all.rows.push_back(taken.find_last() + 1);
    for (Value output : section.outputs)
      words[output] = std::exchange(all.frameWords, all.frameWords + wordsOf(output.getType()));
    for (Value value : llvm::concat<const Value>(section.inputs, section.outputs))
      all.rows.push_back(words.at(value));
    for (Value array : section.freed) {
      all.rows.push_back(entries.at(array));
      taken.reset(entries.at(array));
    }
    for (Value array : section.kept) {
      if (taken.all())
        taken.resize(++all.ledgerEntries);
      all.rows.push_back(entries[array] = taken.find_first_unset());
      taken.set(entries[array]);
    }
  }

private:
  Sections &all;
  DenseMap<Value, int64_t> words, entries;
  llvm::BitVector taken;
};

} // namespace

std::optional<Sections> Sections::cut(func::FuncOp host) {
  SmallVector<Section, 0> sections = findSections(host.front());
  if (sections.size() <= kMostWhole)
    return std::nullopt;
  SmallVector<Key> keys;
  DenseSet<Value> passedOn;
  for (Section &section : sections) {
    keys.push_back(SectionReader(section).key);
    passedOn.insert_range(section.inputs);
  }
  Sections all;
  RowWriter writer(host, all);
  std::map<Key, int64_t> kindOf;
  for (auto [section, key] : llvm::zip(sections, keys)) {
    for (Operation &op : section.ops) {
      for (Value result : op.getResults()) {
        key.push_back(passedOn.contains(result));
        if (key.back())
          section.outputs.push_back(result);
      }
    }
    auto [kind, isNew] = kindOf.try_emplace(std::move(key), all.kinds.size());
    if (isNew)
      all.kinds.push_back(section);
    all.order.emplace_back(kind->second, all.rows.size());
    writer.write(section);
  }
  return all;
}

} // namespace raddle
