# A project of someone else's, which knows Raddle only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(Embedder LANGUAGES C CXX)
find_package(Raddle 0.1 REQUIRED COMPONENTS compiler)

add_executable(lower Lower.cpp)
target_link_libraries(lower Raddle::mlir)

add_executable(compile compile.c)
target_link_libraries(compile Raddle::compiler)

file(WRITE ${PROJECT_BINARY_DIR}/plugin.txt ${Raddle_PLUGIN})
