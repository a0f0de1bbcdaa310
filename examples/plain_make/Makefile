# Generates a library without CMake:  PATH=PREFIX/bin:$PATH make
example: ../common/main.c libmy_norms.a
	$(CC) -std=c99 -I. $^ -lm -o $@

libmy_norms.a: ../common/my_norms.json
	normkiln-gen $< --dtypes f32 --passes forward --output $@ --header normkiln/normkiln.h $(GEN_FLAGS)
