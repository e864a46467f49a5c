// Elementary functions and activations, for each Highway target.
//
// The polynomials are weighted minimax fits. Against double precision, exp, sigmoid, tanh and erf are within
// 4e-7 of the result, and the GELUs within 4e-7 of max(|x|, 1). Results below the least normal float may be
// zero.
#if defined(BITWRIGHT_MATH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef BITWRIGHT_MATH_INL
#undef BITWRIGHT_MATH_INL
#else
#define BITWRIGHT_MATH_INL
#endif

#include <numbers>

#include "kernels/vector/lanes-inl.h"
#include "kernels/vector/vector.h"

HWY_BEFORE_NAMESPACE();
namespace bitwright::HWY_NAMESPACE {

/// Coefficients from the constant term up.
template <class... Rest>
HWY_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(first));
  }
}

/// Added to a power n from -127 to 127, this leaves round(n) + 127 in the low bits: a float's exponent field.
inline constexpr float kExponentShift = kRoundingShift + 127;

/// 2^n from n + kExponentShift; zero for n = -127.
HWY_INLINE Floats power_of_two(Floats shifted) {
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
}

/// 2^x for x from -127 to 127.
HWY_INLINE Floats exp2_in_range(Floats x) {
  const Floats shifted = hn::Add(x, splat(kExponentShift));
  const Floats rest = hn::Sub(x, hn::Sub(shifted, splat(kExponentShift)));
  const Floats fraction =
      polynomial(rest, 1.0F, 0.693147004F, 0.240222424F, 0.0555073358F, 0.00967151765F, 0.00132647424F);
  return hn::Mul(fraction, power_of_two(shifted));
}

/// e^x for x up to 0. Its error grows with |x|, but stays below 2e-7 in absolute terms: enough for softmax.
HWY_INLINE Floats exp_of_negative(Floats x) {
  return exp2_in_range(clamp(hn::Mul(x, splat(std::numbers::log2e_v<float>)), splat(-127), splat(kInfinity)));
}

HWY_INLINE Floats exp(Floats x) {
  x = clamp(x, splat(-104), splat(89));
  const Floats n = hn::Sub(hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(kRoundingShift)),
                           splat(kRoundingShift));
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  const Floats rest = hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), x));
  const Floats fraction =
      polynomial(rest, 1.0F, 1.0F, 0.49999994F, 0.166665211F, 0.041668389F, 0.00836871285F, 0.00138146232F);
  // 2^n in two factors, as it may be out of range by itself.
  const Floats half = hn::MulAdd(n, splat(0.5F), splat(kExponentShift));
  const Floats other_half = hn::Add(hn::Sub(n, hn::Sub(half, splat(kExponentShift))), splat(kExponentShift));
  return hn::Mul(hn::Mul(fraction, power_of_two(half)), power_of_two(other_half));
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats magnitude = hn::Abs(x);
  // Past 87 the result would be a denormal, and those are slow to make.
  const Floats e =
      hn::IfThenZeroElse(hn::Gt(magnitude, splat(87)), exp(hn::Neg(clamp(magnitude, splat(0), splat(87)))));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), e, splat(1)), hn::Add(e, splat(1)));
}

HWY_INLINE Floats tanh(Floats x) {
  const Floats magnitude = hn::Abs(x);
  const Floats square = hn::Mul(x, x);
  const Floats series = polynomial(square, -0.333325982F, 0.133131146F, -0.0522117093F, 0.0156124691F);
  const Floats e = exp_of_negative(hn::Mul(clamp(magnitude, splat(0), splat(10)), splat(-2)));
  const Floats large = hn::CopySign(hn::Div(hn::Sub(splat(1), e), hn::Add(splat(1), e)), x);
  return hn::IfThenElse(hn::Lt(magnitude, splat(0.6F)), hn::MulAdd(hn::Mul(x, square), series, x), large);
}

/// The normal distribution's upper tail has fallen to 1e-9 here.
inline constexpr float kTailEnd = 6;

/// P(X > t) for a standard normal X and t from 0 to kTailEnd. Its logarithm is nearly a parabola.
HWY_INLINE Floats normal_tail(Floats t) {
  return exp2_in_range(polynomial(t, -1.0F, -1.15111172F, -0.459136188F, -0.052753143F, 0.00747782085F,
                                  -0.000479642156F, -3.61303428e-05F, 6.46120407e-06F));
}

HWY_INLINE Floats erf(Floats x) {
  const Floats magnitude = hn::Abs(x);
  const Floats series = polynomial(hn::Mul(x, x), 1.12837911F, -0.376125246F, 0.112821408F, -0.0267789047F,
                                   0.00501195528F, -0.000609031762F);
  const Floats t = clamp(hn::Mul(magnitude, splat(std::numbers::sqrt2_v<float>)), splat(0), splat(kTailEnd));
  const Floats large = hn::CopySign(hn::NegMulAdd(splat(2), normal_tail(t), splat(1)), x);
  return hn::IfThenElse(hn::Lt(magnitude, splat(0.9F)), hn::Mul(x, series), large);
}

#if HWY_TARGET == HWY_AVX3
/// The same tail to 3e-7, in half the instructions, since one of them looks up 32 floats. Piece i is the
/// cubic in 5.5 t - i that meets it at four Chebyshev nodes between -1/2 and 1/2. t is below 5.7.
HWY_INLINE Floats tail_for_gelu(Floats t) {
  alignas(64) static constexpr float kPieces[4][32] = {
      {5.e-1F,        4.278628e-1F,  3.5806492e-1F, 2.9272065e-1F, 2.3352964e-1F, 1.8165125e-1F,
       1.376566e-1F,  1.0155753e-1F, 7.2897635e-2F, 5.0881773e-2F, 3.451816e-2F,  2.2750095e-2F,
       1.4561427e-2F, 9.04823e-3F,   5.4567293e-3F, 3.19297e-3F,   1.8123745e-3F, 9.976993e-4F,
       5.3255906e-4F, 2.7559942e-4F, 1.3824986e-4F, 6.721512e-5F,  3.1668762e-5F, 1.4457984e-5F,
       6.3951766e-6F, 2.7404683e-6F, 1.1375947e-6F, 4.5741143e-7F, 1.7813622e-7F, 6.718847e-8F,
       2.4541922e-8F, 8.6809955e-9F},
      {-7.253494e-2F,  -7.134587e-2F,  -6.789435e-2F,  -6.250886e-2F,  -5.5679154e-2F,  -4.7982942e-2F,
       -4.0005922e-2F, -3.227044e-2F,  -2.5184225e-2F, -1.9014962e-2F, -1.38901025e-2F, -9.816543e-3F,
       -6.712044e-3F,  -4.4401144e-3F, -2.8416896e-3F, -1.7595523e-3F, -1.0540733e-3F,  -6.109174e-4F,
       -3.425605e-4F,  -1.8583822e-4F, -9.7538454e-5F, -4.952901e-5F,  -2.4332487e-5F,  -1.1565283e-5F,
       -5.318253e-6F,  -2.366054e-6F,  -1.0184114e-6F, -4.2409653e-7F, -1.7086342e-7F,  -6.6600315e-8F,
       -2.5115758e-8F, -9.163452e-9F},
      {-2.9461031e-16F, 1.1768641e-3F, 2.2400138e-3F, 3.09385e-3F,   3.6750077e-3F, 3.959601e-3F,
       3.962586e-3F,    3.7302205e-3F, 3.328115e-3F,  2.8280406e-3F, 2.2963644e-3F, 1.7860519e-3F,
       1.3329261e-3F,   9.557724e-4F,  6.5915624e-4F, 4.3758616e-4F, 2.7981255e-4F, 1.7243832e-4F,
       1.0246083e-4F,   5.8722188e-5F, 3.2471675e-5F, 1.7329372e-5F, 8.927663e-6F,  4.4407593e-6F,
       2.1331316e-6F,   9.896603e-7F,  4.4352885e-7F, 1.9203365e-7F, 8.033398e-8F,  3.2473533e-8F,
       1.2685445e-8F,   4.7891846e-9F},
      {3.9914667e-4F,  3.796407e-4F,    3.2426577e-4F,  2.4174947e-4F,  1.4449896e-4F,  4.6021312e-5F,
       -4.164986e-5F,  -1.099051e-4F,   -1.5451145e-4F, -1.7550863e-4F, -1.7627372e-4F, -1.6214506e-4F,
       -1.3901619e-4F, -1.1221524e-4F,  -8.582777e-5F,  -6.246823e-5F,  -4.3398013e-5F, -2.8842724e-5F,
       -1.8369676e-5F, -1.12265225e-5F, -6.5906725e-6F, -3.7198865e-6F, -2.0200118e-6F, -1.0559903e-6F,
       -5.316983e-7F,  -2.5796166e-7F,  -1.2063937e-7F, -5.4400797e-8F, -2.3660524e-8F, -9.927786e-9F,
       -4.019603e-9F,  -1.570724e-9F}};
  const Floats scaled = hn::Mul(t, splat(5.5F));
  const __m512i piece = _mm512_maskz_cvtps_epi32(0xffff, scaled.raw);
  const Floats rest{_mm512_maskz_reduce_ps(0xffff, scaled.raw, _MM_FROUND_CUR_DIRECTION | _MM_FROUND_NO_EXC)};
  const auto term = [&](int power) HWY_ATTR {
    return Floats{_mm512_permutex2var_ps(load(kPieces[power]).raw, piece, load(kPieces[power] + 16).raw)};
  };
  return hn::MulAdd(hn::MulAdd(hn::MulAdd(term(3), rest, term(2)), rest, term(1)), rest, term(0));
}
#else
HWY_INLINE Floats tail_for_gelu(Floats t) { return normal_tail(t); }
#endif

/// max(x, 0) - |x| P(X > |x|), which needs no division. Past 5.7 the second term is below 4e-8.
HWY_INLINE Floats gelu(Floats x) {
  const Floats magnitude = hn::Abs(x);
  const Floats t = hn::IfThenElseZero(hn::Lt(magnitude, splat(5.7F)), magnitude);
  return hn::NegMulAdd(t, tail_for_gelu(t), hn::IfThenZeroElse(hn::Lt(x, splat(0)), x));
}

/// (1 + tanh(u)) / 2 is sigmoid(2u).
HWY_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kFactor = 2 * 0.797884561F;  // 2 sqrt(2 / pi)
  return hn::Mul(x, sigmoid(hn::Mul(x, polynomial(hn::Mul(x, x), kFactor, kFactor * 0.044715F))));
}

HWY_INLINE Floats hard_sigmoid(Floats x, float slope, float offset) {
  return clamp(hn::MulAdd(x, splat(slope), splat(offset)), splat(0), splat(1));
}

HWY_INLINE Floats leaky_relu(Floats x, float slope) {
  return hn::IfThenElse(hn::Lt(x, splat(0)), hn::Mul(x, splat(slope)), x);
}

/// Calls `body(f)`, where f computes the activation of a vector, so that loops in `body` hold no switch.
template <class Body>
HWY_INLINE void with_activation(const Activation& activation, const Body& body) {
  using Kind = Activation::Kind;
  const float alpha = activation.alpha;
  const float beta = activation.beta;
  switch (activation.kind) {
    case Kind::identity:
      return body([](Floats x) HWY_ATTR { return x; });
    case Kind::clamp:
      return body([=](Floats x) HWY_ATTR { return clamp(x, splat(alpha), splat(beta)); });
    case Kind::leaky_relu:
      return body([=](Floats x) HWY_ATTR { return leaky_relu(x, alpha); });
    case Kind::hard_sigmoid:
      return body([=](Floats x) HWY_ATTR { return hard_sigmoid(x, alpha, beta); });
    case Kind::hard_swish:
      return body([](Floats x) HWY_ATTR { return hn::Mul(x, hard_sigmoid(x, 1.0F / 6, 0.5F)); });
    case Kind::sigmoid:
      return body([](Floats x) HWY_ATTR { return sigmoid(x); });
    case Kind::silu:
      return body([=](Floats x) HWY_ATTR { return hn::Mul(x, sigmoid(hn::Mul(x, splat(alpha)))); });
    case Kind::tanh:
      return body([](Floats x) HWY_ATTR { return tanh(x); });
    case Kind::gelu:
      return body([](Floats x) HWY_ATTR { return gelu(x); });
    case Kind::gelu_tanh:
      return body([](Floats x) HWY_ATTR { return gelu_tanh(x); });
    case Kind::exp:
      return body([](Floats x) HWY_ATTR { return exp(x); });
    case Kind::erf:
      return body([](Floats x) HWY_ATTR { return erf(x); });
  }
}

}  // namespace bitwright::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
