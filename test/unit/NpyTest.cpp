#include "Npy.h"

#include <gtest/gtest.h>
#include <random>

using namespace raddle;

TEST(Npy, RefusesADamagedFileOrReadsAllThatItsShapeNeeds) {
  const std::string whole = formatNpy(llvm::cantFail(HostArray::create({kDLFloat, 32, 1}, {2, 3})));
  const std::vector<std::string> words = {"",
                                          "0",
                                          "-1",
                                          ",",
                                          "(",
                                          ")",
                                          "'",
                                          ">",
                                          "True",
                                          "f8",
                                          "L",
                                          "1,1,1,1,1,1,",
                                          "4611686018427387904,",
                                          {0}};
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  int read = 0;
  for (int i = 0; i < 100000; ++i) {
    std::string file = whole;
    for (size_t changes = 1 + random() % 3; changes > 0; --changes) {
      size_t at = random() % 72, removed = random() % 3;
      file.replace(at, removed, words[random() % words.size()]);
    }
    // The header's padding mostly makes up for the change in its length.
    size_t end = file.size() - 26;
    file.replace(end - 48, 48, std::max<int64_t>(48 + std::ssize(whole) - std::ssize(file), 0),
                 ' ');
    file.resize(random() % 8 == 0 ? random() % file.size() : file.size());
    llvm::Expected<HostArray> array = parseNpy(file);
    if (!array) {
      EXPECT_FALSE(llvm::toString(array.takeError()).empty());
      continue;
    }
    ++read;
    EXPECT_EQ(array->size() * array->elementBytes(), std::ssize(array->bytes));
    EXPECT_LT(array->bytes.size(), file.size());
  }
  EXPECT_GT(read, 1000);
}
