// RUN: raddle-opt %s -split-input-file -verify-diagnostics

// expected-error @below {{kv_layout = 2 is not supported; expected 0 (bnsh) or 1 (bsnh)}}
func.func private @f(!raddle.cache<?x8x?x128xbf16, kv_layout = 2>)

// -----
// expected-error @below {{kv_layout = -1 is not supported}}
func.func private @f(!raddle.cache<?x8x?x128xbf16, kv_layout = -1>)

// -----
// expected-error @below {{there is no layout 'bhds'}}
func.func private @f(!raddle.cache<?x8x?x128xbf16, bhds>)

// -----
// expected-error @below {{a stride has no symbol 'batch'}}
func.func private @f(!raddle.cache<?x8x?x128xbf16, strides = [?, ?, batch, 1]>)

// -----
// expected-error @below {{a stride's constants must not be negative}}
func.func private @f(!raddle.cache<?x8x?x128xbf16, strides = [?, ?, -128, 1]>)

// -----
// expected-error @below {{a cache must have 4 axes and 4 strides, got 4 and 3}}
func.func private @f(!raddle.cache<?x8x?x128xbf16, strides = [?, ?, 1]>)

// -----
// expected-error @below {{a cache must have a static head count}}
func.func private @f(!raddle.cache<?x?x?x128xbf16, bnsh>)

// -----
// expected-error @below {{a cache must hold f16, bf16, f32, f64 or bytes}}
func.func private @f(!raddle.cache<?x8x?x128xi16, bnsh>)

// -----
// expected-error @below {{a layout that names page_size needs a static page size}}
func.func private @f(!raddle.cache<?x8x?x128xbf16, nhd>)

// -----
// expected-error @below {{a stride may name capacity once}}
func.func private @f(!raddle.cache<?x8x?x128xbf16, strides = [capacity * capacity, ?, ?, 1]>)

// -----
// expected-error @below {{be at most 2^48 times it}}
func.func private @f(!raddle.cache<?x8x?x128xbf16, strides = [4611686018427387904 * head_dim, ?, ?, 1]>)
