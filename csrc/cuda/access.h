// How a warp reaches a block of 1,024 elements.
//
// A block is 8 rows of 128, and a lane holds the same 4 neighbouring columns of every row. So a
// row is one access per lane (16 bytes of float32), and a lane sums its columns in the fixed order.
// Loading is apart from converting, so that a kernel can start all its loads before it waits.
#pragma once

#include "device.h"

namespace compressed_optim {

constexpr int kRows = kBlock / kColumns;
constexpr int kAcross = kColumns / kWarp;
constexpr int kPerLane = kRows * kAcross;

#define FOR_VALUES(i) _Pragma("unroll") for (int i = 0; i < kPerLane; ++i)
#define FOR_ROWS(row) _Pragma("unroll") for (int row = 0; row < kRows; ++row)

// Where a lane's value lies, counted from the lane's first.
DEVICE constexpr int place(int i) { return i / kAcross * kColumns + i % kAcross; }

// A lane's share of a block, in registers: index it only in unrolled loops.
struct Values {
  float at[kPerLane];

  DEVICE float& operator[](int i) { return at[i]; }
  DEVICE float operator[](int i) const { return at[i]; }
};

struct Float32 {
  unsigned bits;
  static DEVICE float widen(unsigned bits) { return __uint_as_float(bits); }
  static DEVICE unsigned narrow(float x) { return __float_as_uint(x); }
};

struct BFloat16 {
  static constexpr float kLargest = kBFloat16Limit;
  static constexpr unsigned kNaN = kBFloat16NaN;
  unsigned short bits;
  static DEVICE float widen(unsigned bits) { return __uint_as_float(bits << 16); }
  // A GPU's NaN has every bit of its mantissa set, so rounding would carry it into a zero.
  static DEVICE unsigned narrow(float x) {
    return x == x ? bfloat16_bits(__float_as_uint(x)) : kNaN;
  }
};

struct Half {
  static constexpr float kLargest = kHalfLimit;
  static constexpr unsigned kNaN = kHalfNaN;
  unsigned short bits;
  static DEVICE float widen(unsigned bits) { return from_half(static_cast<unsigned short>(bits)); }
  static DEVICE unsigned narrow(float x) { return to_half(x); }
};

// A lane's part of one row, which is a single access.
template <int kBytes>
struct alignas(kAcross * kBytes) Row {
  unsigned words[kBytes];
};

// A lane's share of a block as it lay in memory. 16-bit types fill half of each row.
struct Raw {
  unsigned words[kRows][kAcross];

  template <class T>
  DEVICE float get(int i) const {
    constexpr int kPerWord = 4 / sizeof(T);
    const int column = i % kAcross;
    return T::widen(words[i / kAcross][column / kPerWord] >> column % kPerWord * 16);
  }
  template <class T>
  DEVICE void add(int i, unsigned bits) {
    constexpr int kPerWord = 4 / sizeof(T);
    const int column = i % kAcross;
    words[i / kAcross][column / kPerWord] |= bits << column % kPerWord * 16;
  }
};

template <class T>
struct Loaded {
  Raw raw;

  DEVICE float operator[](int i) const { return raw.get<T>(i); }
  DEVICE Values values() const {
    Values x;
    FOR_VALUES(i) x[i] = raw.get<T>(i);
    return x;
  }
};

// Up to a block of elements. Those past `count` read as zeros, and are not written.
template <class T>
struct Elements {
  Byte* address;
  int count;

  using Wide = Row<sizeof(T)>;
  using Bits = decltype(T::bits);

  DEVICE Loaded<T> load() const {
    Raw raw = {};
    if (wide()) {
      FOR_ROWS(row) {
        const Wide part = *global(rows() + row * kWarp);
#pragma unroll
        for (int n = 0; n < int{sizeof(T)}; ++n) raw.words[row][n] = part.words[n];
      }
    } else {
      FOR_VALUES(i) raw.add<T>(i, place(i) < left() ? *global(singles() + place(i)) : 0u);
    }
    return {raw};
  }

  template <class Source>
  DEVICE void store(const Source& values) const {
    Raw raw = {};
    FOR_VALUES(i) raw.add<T>(i, T::narrow(values[i]));
    store_raw(raw);
  }

  DEVICE void store_raw(const Raw& raw) const {
    if (wide()) {
      FOR_ROWS(row) {
        Wide part;
#pragma unroll
        for (int n = 0; n < int{sizeof(T)}; ++n) part.words[n] = raw.words[row][n];
        *global(rows() + row * kWarp) = part;
      }
    } else {
      constexpr int kPerWord = 4 / sizeof(T);
      FOR_VALUES(i) {
        const unsigned word = raw.words[i / kAcross][i % kAcross / kPerWord];
        if (place(i) < left()) {
          *global(singles() + place(i)) = static_cast<Bits>(word >> i % kPerWord * 16);
        }
      }
    }
  }

  DEVICE bool wide() const {
    return count == kBlock && reinterpret_cast<unsigned long long>(address) % sizeof(Wide) == 0;
  }
  DEVICE Wide* rows() const { return reinterpret_cast<Wide*>(address) + lane(); }
  DEVICE Bits* singles() const { return reinterpret_cast<Bits*>(address) + lane() * kAcross; }
  DEVICE int left() const { return count - lane() * kAcross; }
};

// One tensor of a list.
struct alignas(16) Entry {
  Byte* address;
  Type type;
};

// Up to a block of a tensor whose type only its entry tells. A missing tensor reads as zeros.
struct Gradients {
  Byte* address;
  int count;
  Type type;

  DEVICE Gradients(Entry tensor, long long start, int elements)
      : address(tensor.address ? tensor.address + start * (tensor.type == kFloat32 ? 4 : 2)
                               : nullptr),
        count(tensor.address ? elements : 0),
        type(tensor.type) {}

  DEVICE Raw load() const {
    if (type == kFloat32) return Elements<Float32>{address, count}.load().raw;
    return Elements<Half>{address, count}.load().raw;
  }

  DEVICE Values widen(const Raw& raw) const {
    Values x;
    if (type == kFloat32) {
      FOR_VALUES(i) x[i] = raw.get<Float32>(i);
    } else if (type == kBFloat16) {
      FOR_VALUES(i) x[i] = raw.get<BFloat16>(i);
    } else {
      FOR_VALUES(i) x[i] = raw.get<Half>(i);
    }
    return x;
  }
};

// A 16-bit type as a mirror holds it: what is finite stays so.
template <class T>
struct Mirrored : T {
  static DEVICE unsigned narrow(float x) {
    constexpr float kLimit = T::kLargest;
    const float size = __uint_as_float(__float_as_uint(x) & ~kSignBit);
    const bool beyond = size > kLimit && size <= 0x1.fffffep127f;
    return x == x ? T::narrow(beyond ? (x < 0.0f ? -kLimit : kLimit) : x) : T::kNaN;
  }
};

// Up to a block of the 16-bit parameter that a master stands for. It does nothing if there is none.
struct Mirror {
  Byte* address;
  int count;
  Type type;

  // Where a master does not round to the parameter, it takes the parameter's value.
  DEVICE void follow(Values& master) const {
    if (!address) return;
    const Raw raw = Elements<Half>{address, count}.load().raw;
    type == kHalf ? follow_as<Half>(raw, master) : follow_as<BFloat16>(raw, master);
  }

  DEVICE void reflect(const Values& master) const {
    if (!address) return;
    if (type == kHalf) return Elements<Mirrored<Half>>{address, count}.store(master);
    Elements<Mirrored<BFloat16>>{address, count}.store(master);
  }

  template <class T>
  static DEVICE void follow_as(const Raw& raw, Values& master) {
    FOR_VALUES(i) {
      const float seen = raw.get<T>(i);
      master[i] = T::widen(Mirrored<T>::narrow(master[i])) == seen ? master[i] : seen;
    }
  }
};

}  // namespace compressed_optim
