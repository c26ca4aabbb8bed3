include "raddle/Dialect/Tile/IR/KernelOps.td"
include "raddle/Dialect/Tile/IR/ArithmeticOps.td"
include "raddle/Dialect/Tile/IR/ScheduleOps.td"
include "raddle/Dialect/Tile/IR/HostOps.td"
