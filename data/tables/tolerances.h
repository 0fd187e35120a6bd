// Written by studykit. Call it after AddOutput, with k the number of terms in the op's sums.
// Without k it sets the limit of the longest sum measured. It returns false where it has no limit.
#pragma once
#include <algorithm>
#include <cmath>
#include <string_view>

template <typename Tester>
bool SetStudiedTolerance(Tester& test, std::string_view op, std::string_view dtype, [[maybe_unused]] double k = 0) {
  // "Abs float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Abs" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Abs float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Abs" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Acos float16 on any, float32 inside: uniform(-1, 1)"
  if (op == "Acos" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Acos float32 on any, float32 inside: uniform(-1, 1)"
  if (op == "Acos" && dtype == "float32") {
    test.SetOutputTolerance(1.2e-05f, 0.0001f);
    return true;
  }
  // "Acosh float16 on any, float32 inside: uniform(1, 4)"
  if (op == "Acosh" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Acosh float32 on any, float32 inside: uniform(1, 4)"
  if (op == "Acosh" && dtype == "float32") {
    test.SetOutputTolerance(5e-07f, 6e-07f);
    return true;
  }
  // "Add float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Add" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Add float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Add" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 1.5e-07f);
    return true;
  }
  // "Asin float16 on any, float32 inside: uniform(-1, 1)"
  if (op == "Asin" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.001f);
    return true;
  }
  // "Asin float32 on any, float32 inside: uniform(-1, 1)"
  if (op == "Asin" && dtype == "float32") {
    test.SetOutputTolerance(3e-05f, 0.00025f);
    return true;
  }
  // "Asinh float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Asinh" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Asinh float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Asinh" && dtype == "float32") {
    test.SetOutputTolerance(3e-07f, 3e-06f);
    return true;
  }
  // "Atan float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Atan" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Atan float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Atan" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 5e-05f);
    return true;
  }
  // "Atanh float16 on any, float32 inside: uniform(-1, 1)"
  if (op == "Atanh" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.001f);
    return true;
  }
  // "Atanh float32 on any, float32 inside: uniform(-1, 1)"
  if (op == "Atanh" && dtype == "float32") {
    test.SetOutputTolerance(2e-07f, 8e-07f);
    return true;
  }
  // "Attention float16 on any, float32 inside: normal(0, 1), K <= 1024"
  if (op == "Attention" && dtype == "float16") {
    if (k > 1024) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 1024.0;
    test.SetOutputTolerance(0.006f, static_cast<float>(0.002 * std::pow(n, 0.46)));
    return true;
  }
  // "Attention float32 on any, float32 inside: normal(0, 1), K <= 1024"
  if (op == "Attention" && dtype == "float32") {
    if (k > 1024) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 1024.0;
    test.SetOutputTolerance(4e-06f, static_cast<float>(1e-06 * std::pow(n, 0.29)));
    return true;
  }
  // "AveragePool float16 on any, float32 inside: uniform(-1, 1), K <= 49"
  if (op == "AveragePool" && dtype == "float16") {
    if (k > 49) return false;
    test.SetOutputTolerance(2.5e-07f, 0.001f);
    return true;
  }
  // "AveragePool float32 on any, float32 inside: uniform(-1, 1), K <= 49"
  if (op == "AveragePool" && dtype == "float32") {
    if (k > 49) return false;
    const double n = k > 0 ? std::max(k, 12.0) : 49.0;
    test.SetOutputTolerance(2e-07f, static_cast<float>(1.5e-07 * std::pow(n, 0.36)));
    return true;
  }
  // "BatchNormalization float16 on any, float32 inside: normal(0, 1); normal(0, 1); normal(0, 1); normal(0, 1); uniform(0.5, 2)"
  if (op == "BatchNormalization" && dtype == "float16") {
    test.SetOutputTolerance(1.2e-06f, 0.001f);
    return true;
  }
  // "BatchNormalization float32 on any, float32 inside: normal(0, 1); normal(0, 1); normal(0, 1); normal(0, 1); uniform(0.5, 2)"
  if (op == "BatchNormalization" && dtype == "float32") {
    test.SetOutputTolerance(1.2e-06f, 5e-07f);
    return true;
  }
  // "Cast bfloat16 on any, float32 inside: uniform(-100, 100) or uniform(0, 127)"
  if (op == "Cast" && dtype == "bfloat16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Cast float16 on any, float32 inside: uniform(0, 127)"
  if (op == "Cast" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Cast float32 on any, float32 inside: uniform(0, 127)"
  if (op == "Cast" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Cast float64 on any, float32 inside: uniform(-100, 100) or uniform(0, 127)"
  if (op == "Cast" && dtype == "float64") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Cast float8_e4m3fn on any, float32 inside: uniform(-100, 100) or uniform(0, 127)"
  if (op == "Cast" && dtype == "float8\137e4m3fn") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Cast float8_e5m2 on any, float32 inside: uniform(-100, 100) or uniform(0, 127)"
  if (op == "Cast" && dtype == "float8\137e5m2") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Ceil float16 on any, float32 inside: uniform(-8, 8)"
  if (op == "Ceil" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Ceil float32 on any, float32 inside: uniform(-8, 8)"
  if (op == "Ceil" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Celu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Celu" && dtype == "float32") {
    test.SetOutputTolerance(4e-07f, 4e-07f);
    return true;
  }
  // "Clip float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Clip" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Clip float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Clip" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Conv float16 on any, float32 inside: uniform(-1, 1), K <= 576"
  if (op == "Conv" && dtype == "float16") {
    if (k > 576) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 576.0;
    test.SetOutputTolerance(static_cast<float>(8e-06 * std::pow(n, 0.69)), 0.001f);
    return true;
  }
  // "Conv float32 on any, float32 inside: uniform(-1, 1), K <= 576"
  if (op == "Conv" && dtype == "float32") {
    if (k > 576) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 576.0;
    test.SetOutputTolerance(static_cast<float>(1.5e-05 * std::pow(n, 0.64)), 8e-07f);
    return true;
  }
  // "ConvTranspose float16 on any, float32 inside: uniform(-1, 1), K <= 153"
  if (op == "ConvTranspose" && dtype == "float16") {
    if (k > 153) return false;
    const double n = k > 0 ? std::max(k, 15.0) : 153.0;
    test.SetOutputTolerance(static_cast<float>(1.5e-07 * std::pow(n, 0.99)), 0.001f);
    return true;
  }
  // "ConvTranspose float32 on any, float32 inside: uniform(-1, 1), K <= 153"
  if (op == "ConvTranspose" && dtype == "float32") {
    if (k > 153) return false;
    const double n = k > 0 ? std::max(k, 15.0) : 153.0;
    test.SetOutputTolerance(static_cast<float>(1.5e-07 * std::pow(n, 0.77)), static_cast<float>(8e-08 * std::pow(n, 0.5)));
    return true;
  }
  // "Cos float16 on any, float32 inside: uniform(-3.14, 3.14)"
  if (op == "Cos" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Cos float32 on any, float32 inside: uniform(-3.14, 3.14)"
  if (op == "Cos" && dtype == "float32") {
    test.SetOutputTolerance(1.2e-07f, 6e-07f);
    return true;
  }
  // "Cosh float16 on any, float32 inside: uniform(-10, 10)"
  if (op == "Cosh" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Cosh float32 on any, float32 inside: uniform(-10, 10)"
  if (op == "Cosh" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 1.2e-06f);
    return true;
  }
  // "CumSum float16 on any, float32 inside: uniform(-1, 1), K <= 256"
  if (op == "CumSum" && dtype == "float16") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(static_cast<float>(8e-08 * std::pow(n, 1.01)), 0.001f);
    return true;
  }
  // "CumSum float32 on any, float32 inside: uniform(-1, 1), K <= 256"
  if (op == "CumSum" && dtype == "float32") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(static_cast<float>(6e-08 * std::pow(n, 1.1)), static_cast<float>(5e-08 * std::pow(n, 0.65)));
    return true;
  }
  // "DFT float16 on any, float32 inside: normal(0, 1), K <= 400"
  if (op == "DFT" && dtype == "float16") {
    if (k > 400) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 400.0;
    test.SetOutputTolerance(static_cast<float>(2.5e-06 * std::pow(n, 0.72)), 0.001f);
    return true;
  }
  // "DFT float32 on any, float32 inside: normal(0, 1), K <= 400"
  if (op == "DFT" && dtype == "float32") {
    if (k > 400) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 400.0;
    test.SetOutputTolerance(static_cast<float>(2e-06 * std::pow(n, 0.8)), static_cast<float>(2.5e-06 * std::pow(n, 0.07)));
    return true;
  }
  // "DequantizeLinear float16 on any, float32 inside: full; loguniform(0.004, 0.06); full"
  if (op == "DequantizeLinear" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "DequantizeLinear float32 on any, float32 inside: full; loguniform(0.004, 0.06); full"
  if (op == "DequantizeLinear" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 2e-07f);
    return true;
  }
  // "Div float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Div" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Div float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Div" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 2.5e-07f);
    return true;
  }
  // "Einsum float16 on any, float32 inside: uniform(-1, 1), K <= 256"
  if (op == "Einsum" && dtype == "float16") {
    if (k > 256) return false;
    test.SetOutputTolerance(4e-05f, 0.005f);
    return true;
  }
  // "Einsum float32 on any, float32 inside: uniform(-1, 1), K <= 256"
  if (op == "Einsum" && dtype == "float32") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(static_cast<float>(8e-08 * std::pow(n, 1.01)), static_cast<float>(2e-08 * std::pow(n, 0.91)));
    return true;
  }
  // "Elu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Elu" && dtype == "float16") {
    test.SetOutputTolerance(4e-07f, 0.001f);
    return true;
  }
  // "Elu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Elu" && dtype == "float32") {
    test.SetOutputTolerance(4e-07f, 1.2e-07f);
    return true;
  }
  // "Erf float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Erf" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Erf float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Erf" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 2.5e-06f);
    return true;
  }
  // "Exp float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Exp" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Exp float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Exp" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 1e-06f);
    return true;
  }
  // "Expm1 float16 on any, float16 inside: uniform(-4, 4)"
  if (op == "Expm1" && dtype == "float16") {
    test.SetOutputTolerance(1.2e-07f, 0.003f);
    return true;
  }
  // "Expm1 float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Expm1" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 5e-07f);
    return true;
  }
  // "Floor float16 on any, float32 inside: uniform(-8, 8)"
  if (op == "Floor" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Floor float32 on any, float32 inside: uniform(-8, 8)"
  if (op == "Floor" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "GRU float16 on any, float32 inside: normal(0, 1); uniform(-1, 1), K <= 24"
  if (op == "GRU" && dtype == "float16") {
    if (k > 24) return false;
    const double n = k > 0 ? std::max(k, 15.0) : 24.0;
    test.SetOutputTolerance(static_cast<float>(0.0004 * std::pow(n, 0.47)), 0.003f);
    return true;
  }
  // "GRU float32 on any, float32 inside: normal(0, 1); uniform(-1, 1), K <= 24"
  if (op == "GRU" && dtype == "float32") {
    if (k > 24) return false;
    test.SetOutputTolerance(4e-06f, 2e-06f);
    return true;
  }
  // "Gelu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Gelu" && dtype == "float16") {
    test.SetOutputTolerance(4e-06f, 0.001f);
    return true;
  }
  // "Gelu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Gelu" && dtype == "float32") {
    test.SetOutputTolerance(4e-06f, 1.2e-06f);
    return true;
  }
  // "Gemm float16 on any, float32 inside: uniform(-1, 1), K <= 255"
  if (op == "Gemm" && dtype == "float16") {
    if (k > 255) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 255.0;
    test.SetOutputTolerance(static_cast<float>(2e-07 * std::pow(n, 1.0)), 0.001f);
    return true;
  }
  // "Gemm float32 on any, float32 inside: uniform(-1, 1), K <= 255"
  if (op == "Gemm" && dtype == "float32") {
    if (k > 255) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 255.0;
    test.SetOutputTolerance(static_cast<float>(1e-07 * std::pow(n, 0.91)), static_cast<float>(5e-08 * std::pow(n, 0.65)));
    return true;
  }
  // "GlobalAveragePool float16 on any, float32 inside: uniform(-1, 1), K <= 1024"
  if (op == "GlobalAveragePool" && dtype == "float16") {
    if (k > 1024) return false;
    test.SetOutputTolerance(8e-08f, 0.001f);
    return true;
  }
  // "GlobalAveragePool float32 on any, float32 inside: uniform(-1, 1), K <= 1024"
  if (op == "GlobalAveragePool" && dtype == "float32") {
    if (k > 1024) return false;
    const double n = k > 0 ? std::max(k, 9.0) : 1024.0;
    test.SetOutputTolerance(8e-08f, static_cast<float>(1e-07 * std::pow(n, 0.49)));
    return true;
  }
  // "GlobalLpPool float16 on any, float32 inside: uniform(-1, 1), K <= 1024"
  if (op == "GlobalLpPool" && dtype == "float16") {
    if (k > 1024) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "GlobalLpPool float32 on any, float32 inside: uniform(-1, 1), K <= 1024"
  if (op == "GlobalLpPool" && dtype == "float32") {
    if (k > 1024) return false;
    const double n = k > 0 ? std::max(k, 9.0) : 1024.0;
    test.SetOutputTolerance(0.0f, static_cast<float>(8e-07 * std::pow(n, 0.29)));
    return true;
  }
  // "GlobalMaxPool float16 on any, float32 inside: uniform(-1, 1)"
  if (op == "GlobalMaxPool" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "GlobalMaxPool float32 on any, float32 inside: uniform(-1, 1)"
  if (op == "GlobalMaxPool" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "GridSample float32 on any, float32 inside: normal(0, 1); uniform(-1.3, 1.3), K <= 27"
  if (op == "GridSample" && dtype == "float32") {
    if (k > 27) return false;
    test.SetOutputTolerance(0.2f, 0.3f);
    return true;
  }
  // "GroupNormalization float16 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "GroupNormalization" && dtype == "float16") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(static_cast<float>(0.00025 * std::pow(n, 0.25)), static_cast<float>(0.0008 * std::pow(n, 0.15)));
    return true;
  }
  // "GroupNormalization float32 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "GroupNormalization" && dtype == "float32") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(static_cast<float>(1e-07 * std::pow(n, 0.68)), static_cast<float>(3e-07 * std::pow(n, 0.25)));
    return true;
  }
  // "HardSigmoid float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "HardSigmoid" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "HardSigmoid float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "HardSigmoid" && dtype == "float32") {
    test.SetOutputTolerance(4e-08f, 1.5e-07f);
    return true;
  }
  // "HardSwish float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "HardSwish" && dtype == "float16") {
    test.SetOutputTolerance(2e-07f, 0.001f);
    return true;
  }
  // "HardSwish float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "HardSwish" && dtype == "float32") {
    test.SetOutputTolerance(2e-07f, 4e-07f);
    return true;
  }
  // "InstanceNormalization float16 on any, float32 inside: normal(0, 1), K <= 144"
  if (op == "InstanceNormalization" && dtype == "float16") {
    if (k > 144) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 144.0;
    test.SetOutputTolerance(static_cast<float>(8e-07 * std::pow(n, 0.23)), 0.001f);
    return true;
  }
  // "InstanceNormalization float32 on any, float32 inside: normal(0, 1), K <= 144"
  if (op == "InstanceNormalization" && dtype == "float32") {
    if (k > 144) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 144.0;
    test.SetOutputTolerance(static_cast<float>(1.5e-06 * std::pow(n, 0.18)), static_cast<float>(5e-07 * std::pow(n, 0.13)));
    return true;
  }
  // "LRN float16 on any, float32 inside: normal(0, 1), K <= 7"
  if (op == "LRN" && dtype == "float16") {
    if (k > 7) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "LRN float32 on any, float32 inside: normal(0, 1), K <= 7"
  if (op == "LRN" && dtype == "float32") {
    if (k > 7) return false;
    test.SetOutputTolerance(0.0f, 1.5e-06f);
    return true;
  }
  // "LSTM float16 on any, float32 inside: normal(0, 1); uniform(-1, 1), K <= 24"
  if (op == "LSTM" && dtype == "float16") {
    if (k > 24) return false;
    const double n = k > 0 ? std::max(k, 15.0) : 24.0;
    test.SetOutputTolerance(static_cast<float>(8e-05 * std::pow(n, 0.86)), 0.004f);
    return true;
  }
  // "LSTM float32 on any, float32 inside: normal(0, 1); uniform(-1, 1), K <= 24"
  if (op == "LSTM" && dtype == "float32") {
    if (k > 24) return false;
    const double n = k > 0 ? std::max(k, 15.0) : 24.0;
    test.SetOutputTolerance(static_cast<float>(6e-07 * std::pow(n, 0.47)), 2e-06f);
    return true;
  }
  // "LayerNormalization float16 on any, float32 inside: normal(0, 1), K <= 2048"
  if (op == "LayerNormalization" && dtype == "float16") {
    if (k > 2048) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 2048.0;
    test.SetOutputTolerance(static_cast<float>(0.0008 * std::pow(n, 0.05)), 0.002f);
    return true;
  }
  // "LayerNormalization float32 on any, float32 inside: normal(0, 1), K <= 2048"
  if (op == "LayerNormalization" && dtype == "float32") {
    if (k > 2048) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 2048.0;
    test.SetOutputTolerance(static_cast<float>(1.2e-06 * std::pow(n, 0.29)), static_cast<float>(3e-07 * std::pow(n, 0.29)));
    return true;
  }
  // "LeakyRelu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "LeakyRelu" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "LeakyRelu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "LeakyRelu" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 1.5e-07f);
    return true;
  }
  // "Log float16 on any, float32 inside: uniform(0.5, 2)"
  if (op == "Log" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.001f);
    return true;
  }
  // "Log float32 on any, float32 inside: uniform(0.5, 2)"
  if (op == "Log" && dtype == "float32") {
    test.SetOutputTolerance(2.5e-07f, 5e-07f);
    return true;
  }
  // "Log1p float16 on any, float16 inside: uniform(-0.9, 4)"
  if (op == "Log1p" && dtype == "float16") {
    test.SetOutputTolerance(1.2e-07f, 0.003f);
    return true;
  }
  // "Log1p float32 on any, float32 inside: uniform(-0.9, 4)"
  if (op == "Log1p" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 4e-07f);
    return true;
  }
  // "LogSoftmax float16 on any, float32 inside: uniform(-4, 4), K <= 2048"
  if (op == "LogSoftmax" && dtype == "float16") {
    if (k > 2048) return false;
    test.SetOutputTolerance(1.5e-06f, 0.001f);
    return true;
  }
  // "LogSoftmax float32 on any, float32 inside: uniform(-4, 4), K <= 2048"
  if (op == "LogSoftmax" && dtype == "float32") {
    if (k > 2048) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 2048.0;
    test.SetOutputTolerance(1.5e-06f, static_cast<float>(2.5e-07 * std::pow(n, 0.19)));
    return true;
  }
  // "LpNormalization float16 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "LpNormalization" && dtype == "float16") {
    if (k > 256) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "LpNormalization float32 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "LpNormalization" && dtype == "float32") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(0.0f, static_cast<float>(3e-07 * std::pow(n, 0.25)));
    return true;
  }
  // "LpPool float16 on any, float32 inside: uniform(-1, 1), K <= 49"
  if (op == "LpPool" && dtype == "float16") {
    if (k > 49) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "LpPool float32 on any, float32 inside: uniform(-1, 1), K <= 49"
  if (op == "LpPool" && dtype == "float32") {
    if (k > 49) return false;
    test.SetOutputTolerance(0.0f, 2e-06f);
    return true;
  }
  // "MatMul float16 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "MatMul" && dtype == "float16") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(static_cast<float>(1e-07 * std::pow(n, 1.21)), static_cast<float>(0.001 * std::pow(n, 0.03)));
    return true;
  }
  // "MatMul float32 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "MatMul" && dtype == "float32") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(static_cast<float>(1.2e-07 * std::pow(n, 0.9)), static_cast<float>(1e-07 * std::pow(n, 0.51)));
    return true;
  }
  // "Max float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Max" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Max float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Max" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "MaxPool float16 on any, float32 inside: uniform(-1, 1)"
  if (op == "MaxPool" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "MaxPool float32 on any, float32 inside: uniform(-1, 1)"
  if (op == "MaxPool" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Mean float16 on any, float32 inside: uniform(-4, 4), K <= 4"
  if (op == "Mean" && dtype == "float16") {
    if (k > 4) return false;
    test.SetOutputTolerance(6e-07f, 0.001f);
    return true;
  }
  // "Mean float32 on any, float32 inside: uniform(-4, 4), K <= 4"
  if (op == "Mean" && dtype == "float32") {
    if (k > 4) return false;
    test.SetOutputTolerance(8e-07f, 1.5e-07f);
    return true;
  }
  // "Min float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Min" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Min float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Min" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Mish float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Mish" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Mish float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Mish" && dtype == "float32") {
    test.SetOutputTolerance(2e-06f, 6e-06f);
    return true;
  }
  // "Mod float16 on any, float32 inside: uniform(-100, 100); uniform(-4, 4)"
  if (op == "Mod" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Mod float32 on any, float32 inside: uniform(-100, 100); uniform(-4, 4)"
  if (op == "Mod" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Mul float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Mul" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Mul float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Mul" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 1.5e-07f);
    return true;
  }
  // "Neg float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Neg" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Neg float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Neg" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "PRelu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "PRelu" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "PRelu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "PRelu" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 1.5e-07f);
    return true;
  }
  // "Pow float16 on any, float32 inside: uniform(0.1, 4); uniform(-3, 3)"
  if (op == "Pow" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Pow float32 on any, float32 inside: uniform(0.1, 4); uniform(-3, 3)"
  if (op == "Pow" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 5e-06f);
    return true;
  }
  // "QuantizeLinear float8_e4m3fn on any, float32 inside: uniform(-200, 200); loguniform(0.004, 0.06); full"
  if (op == "QuantizeLinear" && dtype == "float8\137e4m3fn") {
    test.SetOutputTolerance(0.002f, 0.15f);
    return true;
  }
  // "QuantizeLinear float8_e5m2 on any, float32 inside: uniform(-200, 200); loguniform(0.004, 0.06); full"
  if (op == "QuantizeLinear" && dtype == "float8\137e5m2") {
    test.SetOutputTolerance(2e-05f, 0.25f);
    return true;
  }
  // "RMSNormalization float16 on any, float32 inside: normal(0, 1), K <= 2048"
  if (op == "RMSNormalization" && dtype == "float16") {
    if (k > 2048) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "RMSNormalization float32 on any, float32 inside: normal(0, 1), K <= 2048"
  if (op == "RMSNormalization" && dtype == "float32") {
    if (k > 2048) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 2048.0;
    test.SetOutputTolerance(0.0f, static_cast<float>(5e-07 * std::pow(n, 0.23)));
    return true;
  }
  // "RNN float16 on any, float32 inside: normal(0, 1); uniform(-1, 1), K <= 24"
  if (op == "RNN" && dtype == "float16") {
    if (k > 24) return false;
    const double n = k > 0 ? std::max(k, 15.0) : 24.0;
    test.SetOutputTolerance(static_cast<float>(0.0004 * std::pow(n, 0.39)), 0.0012f);
    return true;
  }
  // "RNN float32 on any, float32 inside: normal(0, 1); uniform(-1, 1), K <= 24"
  if (op == "RNN" && dtype == "float32") {
    if (k > 24) return false;
    test.SetOutputTolerance(2.5e-06f, 1.2e-07f);
    return true;
  }
  // "Reciprocal float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Reciprocal" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.001f);
    return true;
  }
  // "Reciprocal float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Reciprocal" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 2e-07f);
    return true;
  }
  // "ReduceL1 float16 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceL1" && dtype == "float16") {
    if (k > 4096) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "ReduceL1 float32 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceL1" && dtype == "float32") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(0.0f, static_cast<float>(2.5e-07 * std::pow(n, 0.42)));
    return true;
  }
  // "ReduceL2 float16 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceL2" && dtype == "float16") {
    if (k > 4096) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "ReduceL2 float32 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceL2" && dtype == "float32") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(0.0f, static_cast<float>(2e-07 * std::pow(n, 0.38)));
    return true;
  }
  // "ReduceLogSum float16 on any, float32 inside: uniform(0, 1), K <= 4096"
  if (op == "ReduceLogSum" && dtype == "float16") {
    if (k > 4096) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "ReduceLogSum float32 on any, float32 inside: uniform(0, 1), K <= 4096"
  if (op == "ReduceLogSum" && dtype == "float32") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(6e-07f, static_cast<float>(1e-07 * std::pow(n, 0.34)));
    return true;
  }
  // "ReduceLogSumExp float16 on any, float32 inside: uniform(-4, 4), K <= 4096"
  if (op == "ReduceLogSumExp" && dtype == "float16") {
    if (k > 4096) return false;
    test.SetOutputTolerance(1.5e-06f, 0.001f);
    return true;
  }
  // "ReduceLogSumExp float32 on any, float32 inside: uniform(-4, 4), K <= 4096"
  if (op == "ReduceLogSumExp" && dtype == "float32") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(2.5e-06f, static_cast<float>(8e-08 * std::pow(n, 0.34)));
    return true;
  }
  // "ReduceMax float16 on any, float32 inside: uniform(-1, 1)"
  if (op == "ReduceMax" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "ReduceMax float32 on any, float32 inside: uniform(-1, 1)"
  if (op == "ReduceMax" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "ReduceMean float16 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceMean" && dtype == "float16") {
    if (k > 4096) return false;
    test.SetOutputTolerance(1e-07f, 0.001f);
    return true;
  }
  // "ReduceMean float32 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceMean" && dtype == "float32") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(8e-08f, static_cast<float>(8e-08 * std::pow(n, 0.5)));
    return true;
  }
  // "ReduceMin float16 on any, float32 inside: uniform(-1, 1)"
  if (op == "ReduceMin" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "ReduceMin float32 on any, float32 inside: uniform(-1, 1)"
  if (op == "ReduceMin" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "ReduceProd float16 on any, float32 inside: uniform(0.9, 1.1), K <= 4096"
  if (op == "ReduceProd" && dtype == "float16") {
    if (k > 4096) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "ReduceProd float32 on any, float32 inside: uniform(0.9, 1.1), K <= 4096"
  if (op == "ReduceProd" && dtype == "float32") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(0.0f, static_cast<float>(3e-07 * std::pow(n, 0.49)));
    return true;
  }
  // "ReduceSum float16 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceSum" && dtype == "float16") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(static_cast<float>(1e-07 * std::pow(n, 0.96)), 0.001f);
    return true;
  }
  // "ReduceSum float32 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceSum" && dtype == "float32") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(static_cast<float>(1.5e-07 * std::pow(n, 0.92)), static_cast<float>(8e-08 * std::pow(n, 0.5)));
    return true;
  }
  // "ReduceSumSquare float16 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceSumSquare" && dtype == "float16") {
    if (k > 4096) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "ReduceSumSquare float32 on any, float32 inside: uniform(-1, 1), K <= 4096"
  if (op == "ReduceSumSquare" && dtype == "float32") {
    if (k > 4096) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 4096.0;
    test.SetOutputTolerance(0.0f, static_cast<float>(1.5e-07 * std::pow(n, 0.51)));
    return true;
  }
  // "Relu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Relu" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Relu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Relu" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Resize float16 on any, float32 inside: uniform(-1, 1), K <= 6"
  if (op == "Resize" && dtype == "float16") {
    if (k > 6) return false;
    test.SetOutputTolerance(6e-06f, 0.001f);
    return true;
  }
  // "Resize float32 on any, float32 inside: uniform(-1, 1), K <= 6"
  if (op == "Resize" && dtype == "float32") {
    if (k > 6) return false;
    test.SetOutputTolerance(5e-06f, 1.2e-07f);
    return true;
  }
  // "RoiAlign float16 on any, float32 inside: normal(0, 1); uniform(-0.1, 1.1); uniform(0, 9), K <= 9"
  if (op == "RoiAlign" && dtype == "float16") {
    if (k > 9) return false;
    test.SetOutputTolerance(0.3f, 0.3f);
    return true;
  }
  // "RoiAlign float32 on any, float32 inside: normal(0, 1); uniform(-0.1, 1.1); uniform(0, 9), K <= 12"
  if (op == "RoiAlign" && dtype == "float32") {
    if (k > 12) return false;
    test.SetOutputTolerance(8e-06f, 1.2e-07f);
    return true;
  }
  // "RotaryEmbedding float16 on any, float32 inside: normal(0, 1)"
  if (op == "RotaryEmbedding" && dtype == "float16") {
    test.SetOutputTolerance(0.0012f, 0.001f);
    return true;
  }
  // "RotaryEmbedding float32 on any, float32 inside: normal(0, 1)"
  if (op == "RotaryEmbedding" && dtype == "float32") {
    test.SetOutputTolerance(3e-07f, 2e-07f);
    return true;
  }
  // "Round float16 on any, float32 inside: uniform(-8, 8)"
  if (op == "Round" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Round float32 on any, float32 inside: uniform(-8, 8)"
  if (op == "Round" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "STFT float16 on any, float32 inside: normal(0, 1); uniform(0, 1), K <= 400"
  if (op == "STFT" && dtype == "float16") {
    if (k > 400) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 400.0;
    test.SetOutputTolerance(static_cast<float>(8e-07 * std::pow(n, 0.8)), 0.001f);
    return true;
  }
  // "STFT float32 on any, float32 inside: normal(0, 1); uniform(0, 1), K <= 400"
  if (op == "STFT" && dtype == "float32") {
    if (k > 400) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 400.0;
    test.SetOutputTolerance(static_cast<float>(1.2e-06 * std::pow(n, 0.72)), static_cast<float>(1.5e-07 * std::pow(n, 0.5)));
    return true;
  }
  // "ScatterElements float16 on any, float16 inside: normal(0, 1); uniform(0, 9999); normal(0, 1), K <= 89"
  if (op == "ScatterElements" && dtype == "float16") {
    if (k > 89) return false;
    const double n = k > 0 ? std::max(k, 13.0) : 89.0;
    test.SetOutputTolerance(static_cast<float>(0.001 * std::pow(n, 0.99)), static_cast<float>(0.001 * std::pow(n, 0.36)));
    return true;
  }
  // "ScatterElements float32 on any, float32 inside: normal(0, 1); uniform(0, 9999); normal(0, 1), K <= 93"
  if (op == "ScatterElements" && dtype == "float32") {
    if (k > 93) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 93.0;
    test.SetOutputTolerance(static_cast<float>(2.5e-07 * std::pow(n, 0.89)), static_cast<float>(4e-08 * std::pow(n, 0.62)));
    return true;
  }
  // "ScatterND float16 on any, float16 inside: normal(0, 1); uniform(0, 9999); normal(0, 1), K <= 80"
  if (op == "ScatterND" && dtype == "float16") {
    if (k > 80) return false;
    const double n = k > 0 ? std::max(k, 11.0) : 80.0;
    test.SetOutputTolerance(static_cast<float>(0.001 * std::pow(n, 1.05)), static_cast<float>(0.0008 * std::pow(n, 0.46)));
    return true;
  }
  // "ScatterND float32 on any, float32 inside: normal(0, 1); uniform(0, 9999); normal(0, 1), K <= 102"
  if (op == "ScatterND" && dtype == "float32") {
    if (k > 102) return false;
    const double n = k > 0 ? std::max(k, 14.0) : 102.0;
    test.SetOutputTolerance(static_cast<float>(2e-07 * std::pow(n, 0.9)), static_cast<float>(1.2e-07 * std::pow(n, 0.35)));
    return true;
  }
  // "Selu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Selu" && dtype == "float16") {
    test.SetOutputTolerance(8e-07f, 0.001f);
    return true;
  }
  // "Selu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Selu" && dtype == "float32") {
    test.SetOutputTolerance(8e-07f, 4e-07f);
    return true;
  }
  // "Shrink float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Shrink" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.001f);
    return true;
  }
  // "Shrink float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Shrink" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 1.5e-07f);
    return true;
  }
  // "Sigmoid float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Sigmoid" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Sigmoid float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Sigmoid" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 2e-06f);
    return true;
  }
  // "Sign float16 on any, float32 inside: halves(-4, 4)"
  if (op == "Sign" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "Sign float32 on any, float32 inside: halves(-4, 4)"
  if (op == "Sign" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "SimplifiedLayerNormalization float16 on any, float32 inside: normal(0, 1), K <= 2048"
  if (op == "SimplifiedLayerNormalization" && dtype == "float16") {
    if (k > 2048) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "SimplifiedLayerNormalization float32 on any, float32 inside: normal(0, 1), K <= 2048"
  if (op == "SimplifiedLayerNormalization" && dtype == "float32") {
    if (k > 2048) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 2048.0;
    test.SetOutputTolerance(0.0f, static_cast<float>(5e-07 * std::pow(n, 0.23)));
    return true;
  }
  // "Sin float16 on any, float32 inside: uniform(-3.14, 3.14)"
  if (op == "Sin" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Sin float32 on any, float32 inside: uniform(-3.14, 3.14)"
  if (op == "Sin" && dtype == "float32") {
    test.SetOutputTolerance(1.2e-07f, 6e-07f);
    return true;
  }
  // "Sinh float16 on any, float32 inside: uniform(-10, 10)"
  if (op == "Sinh" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Sinh float32 on any, float32 inside: uniform(-10, 10)"
  if (op == "Sinh" && dtype == "float32") {
    test.SetOutputTolerance(1.2e-07f, 1.2e-06f);
    return true;
  }
  // "Softmax float16 on any, float32 inside: uniform(-4, 4), K <= 2048"
  if (op == "Softmax" && dtype == "float16") {
    if (k > 2048) return false;
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Softmax float32 on any, float32 inside: uniform(-4, 4), K <= 2048"
  if (op == "Softmax" && dtype == "float32") {
    if (k > 2048) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 2048.0;
    test.SetOutputTolerance(0.0f, static_cast<float>(1.5e-06 * std::pow(n, 0.24)));
    return true;
  }
  // "Softplus float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Softplus" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Softplus float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Softplus" && dtype == "float32") {
    test.SetOutputTolerance(3e-07f, 5e-06f);
    return true;
  }
  // "Softsign float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Softsign" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Softsign float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Softsign" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 3e-07f);
    return true;
  }
  // "Sqrt float16 on any, float32 inside: uniform(0.5, 2)"
  if (op == "Sqrt" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.001f);
    return true;
  }
  // "Sqrt float32 on any, float32 inside: uniform(0.5, 2)"
  if (op == "Sqrt" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 5e-07f);
    return true;
  }
  // "Sub float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Sub" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Sub float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Sub" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 1.5e-07f);
    return true;
  }
  // "Sum float16 on any, float32 inside: uniform(-4, 4), K <= 4"
  if (op == "Sum" && dtype == "float16") {
    if (k > 4) return false;
    test.SetOutputTolerance(1.5e-06f, 0.001f);
    return true;
  }
  // "Sum float32 on any, float32 inside: uniform(-4, 4), K <= 4"
  if (op == "Sum" && dtype == "float32") {
    if (k > 4) return false;
    test.SetOutputTolerance(2.5e-06f, 1.2e-07f);
    return true;
  }
  // "Swish float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Swish" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Swish float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Swish" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 2.5e-06f);
    return true;
  }
  // "Tan float16 on any, float32 inside: uniform(-3.14, 3.14)"
  if (op == "Tan" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "Tan float32 on any, float32 inside: uniform(-3.14, 3.14)"
  if (op == "Tan" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 8e-07f);
    return true;
  }
  // "Tanh float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "Tanh" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.001f);
    return true;
  }
  // "Tanh float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "Tanh" && dtype == "float32") {
    test.SetOutputTolerance(5e-07f, 8e-07f);
    return true;
  }
  // "ThresholdedRelu float16 on any, float32 inside: halves(-4, 4)"
  if (op == "ThresholdedRelu" && dtype == "float16") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "ThresholdedRelu float32 on any, float32 inside: halves(-4, 4)"
  if (op == "ThresholdedRelu" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 0.0f);
    return true;
  }
  // "com.microsoft.Attention float16 on any, float32 inside: normal(0, 1), K <= 128"
  if (op == "com\056microsoft\056Attention" && dtype == "float16") {
    if (k > 128) return false;
    test.SetOutputTolerance(0.01f, 0.003f);
    return true;
  }
  // "com.microsoft.Attention float32 on any, float32 inside: normal(0, 1), K <= 128"
  if (op == "com\056microsoft\056Attention" && dtype == "float32") {
    if (k > 128) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 128.0;
    test.SetOutputTolerance(static_cast<float>(3e-06 * std::pow(n, 0.25)), static_cast<float>(8e-07 * std::pow(n, 0.25)));
    return true;
  }
  // "com.microsoft.BiasGelu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056BiasGelu" && dtype == "float16") {
    test.SetOutputTolerance(0.00012f, 0.002f);
    return true;
  }
  // "com.microsoft.BiasGelu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056BiasGelu" && dtype == "float32") {
    test.SetOutputTolerance(8e-06f, 1.5e-06f);
    return true;
  }
  // "com.microsoft.BiasSplitGelu float16 on any, float16 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056BiasSplitGelu" && dtype == "float16") {
    test.SetOutputTolerance(0.05f, 0.0025f);
    return true;
  }
  // "com.microsoft.BiasSplitGelu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056BiasSplitGelu" && dtype == "float32") {
    test.SetOutputTolerance(3e-05f, 8e-07f);
    return true;
  }
  // "com.microsoft.DynamicQuantizeMatMul float32 on any, float32 inside: normal(0, 1); full; loguniform(0.004, 0.06); full; normal(0, 1), K <= 64"
  if (op == "com\056microsoft\056DynamicQuantizeMatMul" && dtype == "float32") {
    if (k > 64) return false;
    const double n = k > 0 ? std::max(k, 8.0) : 64.0;
    test.SetOutputTolerance(static_cast<float>(6e-11 * std::pow(n, 4.62)), static_cast<float>(2e-11 * std::pow(n, 4.96)));
    return true;
  }
  // "com.microsoft.EmbedLayerNormalization float16 on any, float32 inside: uniform(0, 999); uniform(0, 999); normal(0, 1), K <= 128"
  if (op == "com\056microsoft\056EmbedLayerNormalization" && dtype == "float16") {
    if (k > 128) return false;
    test.SetOutputTolerance(0.0012f, 0.002f);
    return true;
  }
  // "com.microsoft.EmbedLayerNormalization float32 on any, float32 inside: uniform(0, 999); uniform(0, 999); normal(0, 1), K <= 128"
  if (op == "com\056microsoft\056EmbedLayerNormalization" && dtype == "float32") {
    if (k > 128) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 128.0;
    test.SetOutputTolerance(static_cast<float>(1.5e-06 * std::pow(n, 0.11)), static_cast<float>(2.5e-07 * std::pow(n, 0.33)));
    return true;
  }
  // "com.microsoft.FastGelu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056FastGelu" && dtype == "float16") {
    test.SetOutputTolerance(2.5e-06f, 0.005f);
    return true;
  }
  // "com.microsoft.FastGelu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056FastGelu" && dtype == "float32") {
    test.SetOutputTolerance(2.5e-06f, 2.5e-07f);
    return true;
  }
  // "com.microsoft.FusedConv float16 on any, float32 inside: uniform(-1, 1), K <= 72"
  if (op == "com\056microsoft\056FusedConv" && dtype == "float16") {
    if (k > 72) return false;
    test.SetOutputTolerance(4e-05f, 0.0015f);
    return true;
  }
  // "com.microsoft.FusedConv float32 on any, float32 inside: uniform(-1, 1), K <= 72"
  if (op == "com\056microsoft\056FusedConv" && dtype == "float32") {
    if (k > 72) return false;
    const double n = k > 0 ? std::max(k, 8.0) : 72.0;
    test.SetOutputTolerance(static_cast<float>(8e-08 * std::pow(n, 0.95)), static_cast<float>(1.2e-07 * std::pow(n, 0.4)));
    return true;
  }
  // "com.microsoft.FusedGemm float16 on any, float32 inside: uniform(-1, 1), K <= 255"
  if (op == "com\056microsoft\056FusedGemm" && dtype == "float16") {
    if (k > 255) return false;
    test.SetOutputTolerance(0.0001f, 0.0015f);
    return true;
  }
  // "com.microsoft.FusedGemm float32 on any, float32 inside: uniform(-1, 1), K <= 255"
  if (op == "com\056microsoft\056FusedGemm" && dtype == "float32") {
    if (k > 255) return false;
    const double n = k > 0 ? std::max(k, 15.0) : 255.0;
    test.SetOutputTolerance(static_cast<float>(8e-08 * std::pow(n, 0.96)), static_cast<float>(5e-08 * std::pow(n, 0.63)));
    return true;
  }
  // "com.microsoft.FusedMatMul float16 on any, float32 inside: uniform(-1, 1), K <= 256"
  if (op == "com\056microsoft\056FusedMatMul" && dtype == "float16") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(static_cast<float>(2.5e-08 * std::pow(n, 1.15)), 0.001f);
    return true;
  }
  // "com.microsoft.FusedMatMul float32 on any, float32 inside: uniform(-1, 1), K <= 256"
  if (op == "com\056microsoft\056FusedMatMul" && dtype == "float32") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(static_cast<float>(1.5e-07 * std::pow(n, 0.58)), static_cast<float>(2e-08 * std::pow(n, 0.75)));
    return true;
  }
  // "com.microsoft.GatherBlockQuantized float16 on any, float32 inside: full; uniform(-20, 19); loguniform(0.004, 0.06); full"
  if (op == "com\056microsoft\056GatherBlockQuantized" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "com.microsoft.GatherBlockQuantized float32 on any, float32 inside: full; uniform(-20, 19); loguniform(0.004, 0.06); full"
  if (op == "com\056microsoft\056GatherBlockQuantized" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 1.2e-07f);
    return true;
  }
  // "com.microsoft.Gelu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056Gelu" && dtype == "float16") {
    test.SetOutputTolerance(4e-06f, 0.001f);
    return true;
  }
  // "com.microsoft.Gelu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056Gelu" && dtype == "float32") {
    test.SetOutputTolerance(4e-06f, 1.2e-06f);
    return true;
  }
  // "com.microsoft.GroupQueryAttention float16 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "com\056microsoft\056GroupQueryAttention" && dtype == "float16") {
    if (k > 256) return false;
    test.SetOutputTolerance(0.006f, 0.0015f);
    return true;
  }
  // "com.microsoft.GroupQueryAttention float32 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "com\056microsoft\056GroupQueryAttention" && dtype == "float32") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(static_cast<float>(2.5e-06 * std::pow(n, 0.1)), 1.5e-06f);
    return true;
  }
  // "com.microsoft.MatMulIntegerToFloat float16 on any, float32 inside: full; full; loguniform(0.004, 0.06); loguniform(0.004, 0.06); full; full; normal(0, 1), K <= 64"
  if (op == "com\056microsoft\056MatMulIntegerToFloat" && dtype == "float16") {
    if (k > 64) return false;
    const double n = k > 0 ? std::max(k, 8.0) : 64.0;
    test.SetOutputTolerance(static_cast<float>(1.2e-07 * std::pow(n, 0.14)), 0.001f);
    return true;
  }
  // "com.microsoft.MatMulIntegerToFloat float32 on any, float32 inside: full; full; loguniform(0.004, 0.06); loguniform(0.004, 0.06); full; full; normal(0, 1), K <= 64"
  if (op == "com\056microsoft\056MatMulIntegerToFloat" && dtype == "float32") {
    if (k > 64) return false;
    const double n = k > 0 ? std::max(k, 8.0) : 64.0;
    test.SetOutputTolerance(static_cast<float>(2.5e-07 * std::pow(n, 0.09)), 3e-07f);
    return true;
  }
  // "com.microsoft.MatMulNBits float16 on any, float32 inside: normal(0, 1); full; loguniform(0.004, 0.06); full; full; normal(0, 1), K <= 2048"
  if (op == "com\056microsoft\056MatMulNBits" && dtype == "float16") {
    if (k > 2048) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 2048.0;
    test.SetOutputTolerance(static_cast<float>(0.00015 * std::pow(n, 0.51)), 0.01f);
    return true;
  }
  // "com.microsoft.MatMulNBits float32 on any, float32 inside: normal(0, 1); full; loguniform(0.004, 0.06); full; full; normal(0, 1), K <= 2048"
  if (op == "com\056microsoft\056MatMulNBits" && dtype == "float32") {
    if (k > 2048) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 2048.0;
    test.SetOutputTolerance(static_cast<float>(6e-09 * std::pow(n, 1.47)), 3e-05f);
    return true;
  }
  // "com.microsoft.MultiHeadAttention float16 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "com\056microsoft\056MultiHeadAttention" && dtype == "float16") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(0.006f, static_cast<float>(0.00025 * std::pow(n, 0.58)));
    return true;
  }
  // "com.microsoft.MultiHeadAttention float32 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "com\056microsoft\056MultiHeadAttention" && dtype == "float32") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(2e-06f, static_cast<float>(1.5e-06 * std::pow(n, 0.25)));
    return true;
  }
  // "com.microsoft.QGemm float32 on any, float32 inside: full; loguniform(0.004, 0.06); full; full; loguniform(0.004, 0.06); full; uniform(-9999, 9999); loguniform(0.004, 0.06); full, K <= 64"
  if (op == "com\056microsoft\056QGemm" && dtype == "float32") {
    if (k > 64) return false;
    test.SetOutputTolerance(0.0f, 2e-07f);
    return true;
  }
  // "com.microsoft.QuickGelu float16 on any, float32 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056QuickGelu" && dtype == "float16") {
    test.SetOutputTolerance(6e-08f, 0.001f);
    return true;
  }
  // "com.microsoft.QuickGelu float32 on any, float32 inside: uniform(-4, 4)"
  if (op == "com\056microsoft\056QuickGelu" && dtype == "float32") {
    test.SetOutputTolerance(0.0f, 4e-06f);
    return true;
  }
  // "com.microsoft.RotaryEmbedding float16 on any, float32 inside: normal(0, 1)"
  if (op == "com\056microsoft\056RotaryEmbedding" && dtype == "float16") {
    test.SetOutputTolerance(0.001f, 0.002f);
    return true;
  }
  // "com.microsoft.RotaryEmbedding float32 on any, float32 inside: normal(0, 1)"
  if (op == "com\056microsoft\056RotaryEmbedding" && dtype == "float32") {
    test.SetOutputTolerance(2.5e-07f, 1.2e-07f);
    return true;
  }
  // "com.microsoft.SkipLayerNormalization float16 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "com\056microsoft\056SkipLayerNormalization" && dtype == "float16") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(0.006f, static_cast<float>(0.0005 * std::pow(n, 0.25)));
    return true;
  }
  // "com.microsoft.SkipLayerNormalization float32 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "com\056microsoft\056SkipLayerNormalization" && dtype == "float32") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(static_cast<float>(4e-06 * std::pow(n, 0.08)), 1.5e-06f);
    return true;
  }
  // "com.microsoft.SkipSimplifiedLayerNormalization float16 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "com\056microsoft\056SkipSimplifiedLayerNormalization" && dtype == "float16") {
    if (k > 256) return false;
    test.SetOutputTolerance(6e-08f, 0.002f);
    return true;
  }
  // "com.microsoft.SkipSimplifiedLayerNormalization float32 on any, float32 inside: normal(0, 1), K <= 256"
  if (op == "com\056microsoft\056SkipSimplifiedLayerNormalization" && dtype == "float32") {
    if (k > 256) return false;
    const double n = k > 0 ? std::max(k, 16.0) : 256.0;
    test.SetOutputTolerance(2e-07f, static_cast<float>(1.2e-06 * std::pow(n, 0.1)));
    return true;
  }
  return false;
}
