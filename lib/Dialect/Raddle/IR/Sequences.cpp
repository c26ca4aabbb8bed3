#include "raddle/Dialect/Raddle/IR/Sequences.h"

#include "Dialect/Raddle/IR/Constraints.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"

using namespace mlir;

namespace raddle {

/// The first select among the mask's conjuncts, or null.
static SelectMaskOp firstListIn(Value mask) {
  DenseSet<Value> conjuncts = {mask};
  SelectMaskOp first;
  SmallVector<Operation *> ops = opsOf(mask);
  for (Operation *op : llvm::reverse(ops)) {
    if (!conjuncts.contains(op->getResult(0)))
      continue;
    if (isa<AndMaskOp>(op))
      conjuncts.insert_range(op->getOperands());
    else if (auto select = dyn_cast<SelectMaskOp>(op))
      first = select;
  }
  return first;
}

Sequences::Sequences(AttentionOp op)
    : op(op), q(op.getQ()), k(op.getK()), mask(op.getMask()), start(op.getQStart()),
      lengths(op.getKvLengths()), starts(op.getKvStarts()), pageTable(op.getPageTable()),
      qOffsets(op.getQOffsets()), kvOffsets(op.getKvOffsets()), bias(op.getBias()),
      walked(firstListIn(mask)), score(op.getScore()) {}

Sequences::Sequences(AttentionGradOp op)
    : op(op), q(op.getQ()), k(op.getK()), mask(op.getMask()), start(op.getQStart()),
      lengths(op.getKvLengths()), starts(op.getKvStarts()), qOffsets(op.getQOffsets()),
      kvOffsets(op.getKvOffsets()), bias(op.getBias()), score(op.getScore()) {}

Sequences::Sequences(TopKeysOp op)
    : op(op), q(op.getQ()), k(op.getK()), mask(op.getMask()), start(op.getQStart()),
      lengths(op.getKvLengths()), starts(op.getKvStarts()), pageTable(op.getPageTable()),
      qOffsets(op.getQOffsets()), kvOffsets(op.getKvOffsets()) {}

std::string Sequences::constraint(int number) const {
  return "(C" + std::to_string(isa<AttentionOp>(op) ? number : 5) + ") ";
}

SmallVector<std::pair<StringRef, Value>> Sequences::broadcastArrays() const {
  SmallVector<std::pair<StringRef, Value>> arrays;
  if (bias)
    arrays.emplace_back("bias", bias);
  for (Operation *part : opsOf(mask))
    if (auto array = dyn_cast<ArrayMaskOp>(part))
      arrays.emplace_back("the mask's array", array.getData());
  return arrays;
}

SmallVector<SelectMaskOp> Sequences::selects() const {
  SmallVector<SelectMaskOp> all;
  for (Operation *part : opsOf(mask))
    if (auto select = dyn_cast<SelectMaskOp>(part))
      all.push_back(select);
  return all;
}

static LogicalResult verifyOffsets(const Sequences &in, int64_t batch) {
  for (auto [name, offsets] :
       {std::pair("q_offsets", in.qOffsets), std::pair("kv_offsets", in.kvOffsets)})
    if (offsets && (!isOffsets(offsets) || differ(sequencesOf(offsets), batch)))
      return in.error(19) << name << " must hold an i32 or i64 for each sequence and one more, got "
                          << offsets.getType();
  if (in.kvOffsets && (in.lengths || in.starts || in.pageTable))
    return in.error(19) << "kv_offsets excludes kv_lengths, kv_starts and page_table";
  return success();
}

static LogicalResult verifyCache(const Sequences &in, int64_t batch) {
  for (auto [name, value] :
       {std::pair("kv_lengths", in.lengths), std::pair("kv_starts", in.starts)})
    if (value && !holdsIndices(value, batch))
      return in.error(15) << name << " must hold an i32 or i64 for each sequence, got "
                          << value.getType();
  if (!in.pageTable)
    return success();
  if (!holdsIndices(in.pageTable, {batch, kAnySize}))
    return in.error(16) << "page_table must hold a row of i32 or i64 for each sequence, got "
                        << in.pageTable.getType();
  if (!in.lengths)
    return in.error(16) << "page_table needs kv_lengths";
  if (sizesOf(in.k)[kRow] < 1)
    return in.error(17) << "the page size must be static and at least 1, got " << in.k.getType();
  return success();
}

static LogicalResult verifyLists(const Sequences &in, Value indices) {
  auto q = sizesOf(in.q), own = sizesOf(indices);
  if (isRagged(indices) != isRagged(in.q) || differ(own[kBatch], q[kBatch]) ||
      differ(own[kRow], q[kRow]))
    return in.error(26) << "select needs a list for each row of q, as "
                        << (in.qOffsets ? "[total,Hs,n]" : "[B,Hs,Lq,n]") << ", got "
                        << indices.getType() << " for " << in.q.getType();
  if (!llvm::is_contained({int64_t{1}, sizesOf(in.k)[kHead], q[kHead]}, own[kHead]))
    return in.error(26) << "select has lists for " << own[kHead]
                        << " heads, expected 1, or as many as k or q has";
  return success();
}

LogicalResult Sequences::verify() const {
  int64_t batch = batchOf(q, qOffsets);
  if (failed(verifyOffsets(*this, batch)) || failed(verifyCache(*this, batch)))
    return failure();
  if (start && !start.getType().isSignlessInteger(64) && !holdsIndices(start, batch))
    return error(13) << "q_start must be an i64, or hold an i32 or i64 for each sequence, got "
                     << start.getType();
  for (Operation *part : opsOf(mask))
    if (auto tree = dyn_cast<TreeMaskOp>(part);
        tree && tree.getDepths() && tree.getDepths() != depthsOf(mask))
      return tree.emitOpError("(C2) the trees of one mask must have the same depths");
  return success(llvm::all_of(selects(), [&](SelectMaskOp select) {
    return succeeded(verifyLists(*this, select.getIndices()));
  }));
}

} // namespace raddle
