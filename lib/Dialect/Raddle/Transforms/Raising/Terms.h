// The arithmetic that gives a softmax its input, for one query and one key.
#pragma once

#include "Dialect/Raddle/Transforms/Raising/Elements.h"

#include <deque>

namespace raddle::raising {

/// The dimensions in which indices are given. The first counts the heads of all sequences.
enum Place : uint8_t { kFlatHead, kQuery, kKey, kDepth, kWidth, kPlaces };

bool follows(const Element &element, Place place);

struct Term {
  enum Kind : uint8_t {
    /// The product of a query and a key.
    Product,
    Constant,
    /// An integer that is affine in the places.
    Index,
    /// `value`, a scalar of the graph's.
    Scalar,
    /// An element of `value`, at the operands.
    Gather,
    /// It is known only as its `array`.
    Opaque,
    /// Its operand times `factor`. A cast has a factor of 1.
    Scale,
    Add,
    /// And, or and not are selects too.
    Select,
    /// `op` on the operands.
    Apply,
  };

  /// The value of a constant float.
  std::optional<double> real() const;
  /// The value of a constant boolean.
  std::optional<bool> truth() const;
  /// Null unless it is an index or a small integer.
  mlir::AffineExpr affine() const;
  bool isPairwise() const { return byQuery && byKey; }
  /// Whether a kernel should read it from its array, and not compute it.
  bool isRead() const;
  /// Whether a kernel can get it either way.
  bool isKnown() const { return isRead() || isComputable; }
  /// It, or what it is widened from, as all of a tensor.
  std::optional<Element> wholeArray() const;

  Kind kind;
  mlir::Type type;
  llvm::SmallVector<Term *, 3> operands = {};
  mlir::TypedAttr constant = {};
  mlir::AffineExpr index = {};
  mlir::Value value = {};
  mlir::Operation *op = nullptr;
  double factor = 1;

  /// A tensor's element that it equals. If `isPart`, the tensor may be larger than the scores.
  std::optional<Element> array = {};
  bool isPart = false;

  bool hasProduct = false, byQuery = false, byKey = false, readsArrays = false;
  /// Whether computing it reads an array with an element for each query and key.
  bool readsPairs = false;
  bool isComputable = false;
};

/// Owns terms, and simplifies them as they are made.
class Terms {
public:
  /// A kernel computes in f64 only if its `values` have that type.
  explicit Terms(mlir::Value values)
      : context(values.getContext()), hasDoubles(mlir::getElementTypeOrSelf(values).isF64()) {}

  /// The first product of queries and keys that it meets becomes `product`.
  Term *of(const Element &element) { return build(element, /*isPart=*/false, /*depth=*/0); }

  Term *scale(Term *x, double factor, mlir::Type type);
  Term *add(Term *a, Term *b);
  Term *select(Term *condition, Term *a, Term *b);
  Term *truth(bool value);

  Term *product = nullptr;
  /// The product's two factors.
  Element q, k;
  /// The tensors from the product on.
  llvm::SmallVector<mlir::Value> scores;

private:
  Term *build(const Element &element, bool isPart, int depth);
  Term *buildSource(const Element &source, bool isPart, int depth);
  Term *buildProduct(const Element &sum, int depth);
  Term *buildGather(const Element &source, int depth);
  Term *apply(mlir::Operation *op, mlir::Type type, llvm::ArrayRef<Term *> operands);
  Term *foldChoices(mlir::Operation *op, mlir::Type type, llvm::ArrayRef<Term *> operands);
  Term *constant(mlir::TypedAttr value);
  Term *make(Term term);

  mlir::MLIRContext *context;
  bool hasDoubles;
  std::deque<Term> all;
  llvm::DenseMap<mlir::Attribute, Term *> constants;
  struct Seen {
    llvm::SmallVector<mlir::AffineExpr> at;
    bool isPart;
    Term *term;
  };
  llvm::DenseMap<mlir::Value, llvm::SmallVector<Seen, 1>> seen;
};

/// The two factors of each term, if `sum` is a contraction along `place`.
struct Contraction {
  std::array<Element, 2> factors;
  Element start;
};
std::optional<Contraction> contractionOf(const Element &sum, Place place);

/// `root` and all that a kernel computes for it, each after its operands. It stops at `given`.
llvm::SmallVector<Term *> inOrder(Term *root, const Term *given = nullptr);

} // namespace raddle::raising
