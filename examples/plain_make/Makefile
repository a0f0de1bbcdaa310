# Generates a library without CMake:  PATH=PREFIX/bin:$PATH make
GEN_FLAGS = --targets x86-baseline,x86-avx2

example: ../common/main.c libmy_norms.a
	$(CC) -std=c99 -I. $^ -lm -ldl -o $@

libmy_norms.a: ../common/my_norms.json
	normkiln-gen $< --ops layer_norm --dtypes f32 --passes forward --output $@ --header normkiln/normkiln.h $(GEN_FLAGS)
