include "raddle/Dialect/Raddle/IR/AttentionOps.td"
include "raddle/Dialect/Raddle/IR/CacheOps.td"
include "raddle/Dialect/Raddle/IR/ExpertOps.td"
include "raddle/Dialect/Raddle/IR/MaskOps.td"
