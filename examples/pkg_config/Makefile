# Links the installed library from C99:  PKG_CONFIG_PATH=PREFIX/lib/pkgconfig make
example: ../common/main.c
	$(CC) -std=c99 -Wall -Wextra -pedantic-errors $< $(shell pkg-config --cflags --libs normkiln) -o $@
