// The cosine and sine of an angle in degrees, exact at right angles.
#pragma once

#include <cmath>

namespace detops {

// A box's width runs along (cos, -sin) and its height along (sin, cos): anticlockwise, where y points down.
struct Direction {
  double cos, sin;
};

inline Direction direction(double degrees) {
  int quarters = 0;
  const double rest = std::remquo(degrees, 90.0, &quarters) * (M_PI / 180), sign = quarters & 2 ? -1 : 1;
  const double cos = sign * std::cos(rest), sin = sign * std::sin(rest);
  return quarters & 1 ? Direction{-sin, cos} : Direction{cos, sin};
}

}  // namespace detops
