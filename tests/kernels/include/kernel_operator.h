// Declarations of the Ascend C that our kernels use, written from its documented signatures.
// They let g++ check the emitted code's syntax and types. Nothing here is implemented.
#pragma once
#include <cstddef>
#include <cstdint>
#include <type_traits>

#define __global__
#define __aicore__
#define __gm__

struct half { constexpr half(double) {} };
struct bfloat16_t {};
enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };
enum QuantMode_t { NoQuant = 0, F322F16 = 1, VDEQF16 = 10, F322BF16 = 16 };
extern const int32_t g_coreType;
void set_ffts_base_addr(uint64_t);

namespace AscendC {
enum class TPosition { GM, A1, A2, B1, B2, C1, C2, CO1, VECCALC };
enum class HardEvent {
  MTE2_MTE1, MTE1_MTE2, MTE1_M, M_MTE1, M_FIX, FIX_M, MTE2_FIX, FIX_MTE2, MTE2_V, V_MTE2, V_MTE3, MTE3_V
};
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_ODD };
enum class ReduceOrder { ORDER_ONLY_VALUE };
constexpr int32_t AIC = 1;
struct int4b_t {};
enum class CO2Layout { NZ, ROW_MAJOR };
struct TPipe {};

template <class T> struct GlobalTensor {
  void SetGlobalBuffer(T*);
  const T* GetPhyAddr() const;
  T GetValue(uint64_t) const;
  GlobalTensor operator[](uint64_t) const;
};
template <class T> struct LocalTensor {
  LocalTensor(TPosition, uint32_t address, uint32_t size);
  LocalTensor operator[](uint32_t) const;
  template <class U> LocalTensor<U> ReinterpretCast() const;
};

struct DataCopyParams { DataCopyParams(uint16_t, uint16_t, uint16_t, uint16_t); };
struct Nd2NzParams { Nd2NzParams(uint16_t, uint16_t, uint16_t, uint16_t, uint16_t, uint16_t, uint16_t, uint16_t); };
struct LoadData2DParams { LoadData2DParams(uint16_t, uint8_t, uint16_t, uint8_t, uint16_t, bool, uint8_t); };
struct LoadData2dTransposeParams { LoadData2dTransposeParams(uint16_t, uint8_t, uint16_t, uint16_t, uint16_t, uint8_t); };
struct MmadParams { MmadParams(uint16_t, uint16_t, uint16_t, uint8_t, bool, bool); uint8_t unitFlag; };
template <class T> struct InitConstValueParams { InitConstValueParams(uint16_t, uint16_t, uint16_t, T); };
struct FixpipeParamsV220 {
  FixpipeParamsV220(uint16_t, uint16_t, uint16_t, uint32_t, bool, QuantMode_t, int64_t, uint16_t, uint16_t, uint16_t,
                    uint8_t, bool);
  QuantMode_t quantPre;
};
struct FixpipeConfig { CO2Layout format; };
constexpr FixpipeConfig CFG_ROW_MAJOR{CO2Layout::ROW_MAJOR};

int64_t GetBlockIdx();
int64_t GetBlockNum();
void InitSocState();
template <class T> void SetAtomicAdd();
void SetAtomicNone();
void SetMMLayoutTransform(bool);
template <HardEvent> void SetFlag(int32_t);
template <HardEvent> void WaitFlag(int32_t);
template <pipe_t> void PipeBarrier();

template <class T> void DataCopy(const LocalTensor<T>&, const GlobalTensor<T>&, const DataCopyParams&);
template <class T> void DataCopy(const LocalTensor<T>&, const GlobalTensor<T>&, const Nd2NzParams&);
template <class T> void DataCopy(const LocalTensor<T>&, const LocalTensor<T>&, const DataCopyParams&);
void DataCopy(const LocalTensor<float>&, const LocalTensor<half>&, const DataCopyParams&);
template <class T> void LoadData(const LocalTensor<T>&, const LocalTensor<T>&, const LoadData2DParams&);
template <class T>
void LoadDataWithTranspose(const LocalTensor<T>&, const LocalTensor<T>&, const LoadData2dTransposeParams&);
template <class T> void InitConstValue(const LocalTensor<T>&, const InitConstValueParams<T>&);

template <class T> using Sums = LocalTensor<std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>>;
template <class T> void Mmad(const Sums<T>&, const LocalTensor<T>&, const LocalTensor<T>&, const MmadParams&);
template <class T>
void Mmad(const Sums<T>&, const LocalTensor<T>&, const LocalTensor<T>&, const Sums<T>& bias, const MmadParams&);

template <class T, class U, const FixpipeConfig& = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<T>&, const LocalTensor<U>&, const FixpipeParamsV220&);
template <class T, class U, const FixpipeConfig& = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<T>&, const LocalTensor<U>&, const LocalTensor<uint64_t>&, const FixpipeParamsV220&);

template <uint8_t mode, pipe_t> void CrossCoreSetFlag(uint16_t);
template <uint8_t mode, pipe_t> void CrossCoreWaitFlag(uint16_t);

struct DataCopyExtParams { DataCopyExtParams(uint16_t, uint32_t, uint32_t, uint32_t, uint32_t); };
template <class T> struct DataCopyPadExtParams { DataCopyPadExtParams(bool, uint8_t, uint8_t, T); };
struct BinaryRepeatParams { BinaryRepeatParams(uint8_t, uint8_t, uint8_t, uint8_t, uint8_t, uint8_t); };
struct BrcbRepeatParams { BrcbRepeatParams(uint16_t, uint16_t); };

template <class T> void DataCopy(const GlobalTensor<T>&, const LocalTensor<T>&, uint32_t count);
template <class T> void DataCopy(const GlobalTensor<T>&, const LocalTensor<T>&, const DataCopyParams&);
template <class T>
void DataCopyPad(const LocalTensor<T>&, const GlobalTensor<T>&, const DataCopyExtParams&, const DataCopyPadExtParams<T>&);
template <class T> void DataCopyPad(const GlobalTensor<T>&, const LocalTensor<T>&, const DataCopyExtParams&);
template <class T, class U> void Cast(const LocalTensor<T>&, const LocalTensor<U>&, const RoundMode&, uint32_t count);
template <class T> void Brcb(const LocalTensor<T>&, const LocalTensor<T>&, uint8_t repeats, const BrcbRepeatParams&);
template <class T, bool isSetMask = true>
void Mul(const LocalTensor<T>&, const LocalTensor<T>&, const LocalTensor<T>&, uint64_t mask, uint8_t repeats,
         const BinaryRepeatParams&);
template <class T, bool isSetMask = true>
void Duplicate(const LocalTensor<T>&, const T&, uint64_t mask[], uint8_t repeats, uint16_t blockStride, uint8_t repeatStride);
template <class T, bool isSetMask = true>
void PairReduceSum(const LocalTensor<T>&, const LocalTensor<T>&, int32_t repeats, int32_t mask, int32_t, int32_t, int32_t);
template <class T, bool isSetMask = true>
void ShiftLeft(const LocalTensor<T>&, const LocalTensor<T>&, const T&, const int32_t& count);
template <class T, bool isSetMask = true>
void ShiftRight(const LocalTensor<T>&, const LocalTensor<T>&, const T&, const int32_t& count);

#define WITH_SCALAR(Name) \
  template <class T, bool isSetMask = true> void Name(const LocalTensor<T>&, const LocalTensor<T>&, const T&, const int32_t& count);
#define UNARY(Name) template <class T> void Name(const LocalTensor<T>&, const LocalTensor<T>&, const int32_t& count);
#define BINARY(Name) \
  template <class T> void Name(const LocalTensor<T>&, const LocalTensor<T>&, const LocalTensor<T>&, const int32_t& count);
WITH_SCALAR(Adds) WITH_SCALAR(Muls) WITH_SCALAR(Mins) WITH_SCALAR(Maxs)
UNARY(Abs) UNARY(Exp)
BINARY(Add) BINARY(Mul) BINARY(Div) BINARY(Max)
template <class T> void Duplicate(const LocalTensor<T>&, const T&, const int32_t& count);
template <class T, bool isSetMask = true>
void Max(const LocalTensor<T>&, const LocalTensor<T>&, const LocalTensor<T>&, uint64_t mask, uint8_t repeats,
         const BinaryRepeatParams&);
template <class T, bool isSetMask = true>
void WholeReduceMax(const LocalTensor<T>&, const LocalTensor<T>&, int32_t mask, int32_t repeats, int32_t, int32_t, int32_t,
                    ReduceOrder);
}  // namespace AscendC
