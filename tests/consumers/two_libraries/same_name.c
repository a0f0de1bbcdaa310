/* Three ops of one name. The last two differ only in their formulas. */
#include <stdio.h>

float shipped(void), twice(void), thrice(void);

int main(void) {
  printf("%g %g %g\n", shipped(), twice(), thrice());
  return shipped() == 1 && twice() == 8 && thrice() == 12 ? 0 : 1;
}
