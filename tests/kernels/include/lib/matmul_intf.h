// Declarations of the Matmul API, as far as our kernels use it.
#pragma once
#include "kernel_operator.h"

enum class CubeFormat { ND, NZ };
enum class LayoutMode { NONE };
enum class BatchMode { BATCH_LESS_THAN_L1 };
enum class BatchOutMode { SINGLE_BATCH };
enum class IterateOrder { UNDEF };
enum class ScheduleType { INNER_PRODUCT };

struct TCubeTiling { int32_t M, N, Ka, singleCoreM, singleCoreN; };
struct MatmulConfig {
  template <class... Values> constexpr MatmulConfig(Values...) { static_assert(sizeof...(Values) == 50); }
};

namespace AscendC {
template <class A, class B, class C, class Bias> constexpr MatmulConfig GetMatmulApiTiling(const MatmulConfig& config) {
  return config;
}
}  // namespace AscendC

namespace matmul {
template <AscendC::TPosition, CubeFormat, class T, bool transposed = false, LayoutMode = LayoutMode::NONE>
struct MatmulType { using Tensor = AscendC::GlobalTensor<T>; };

template <class A, class B, class C, class Bias, const MatmulConfig&> struct Matmul {
  void Init(const TCubeTiling*, AscendC::TPipe*);
  void SetOrgShape(int, int, int);
  void SetTail(int, int, int);
  void SetTensorA(const typename A::Tensor&, bool transposed);
  void SetTensorB(const typename B::Tensor&, bool transposed);
  void SetBias(const typename Bias::Tensor&);
  void SetQuantVector(const AscendC::GlobalTensor<uint64_t>&);
  template <bool sync> void IterateAll(const typename C::Tensor&, uint8_t atomic, bool, bool, bool);
  void End();
};
}  // namespace matmul

#define REGIST_MATMUL_OBJ(pipe, workspace, object, tiling) object.Init(tiling, pipe)
