/* Loads libraries whose op `scaled` multiplies by 2, by 3 and so on, and gives each the chance to capture the next. */
#include <dlfcn.h>
#include <string.h>

#include "twice.h"

int main(int count, char **libraries) {
  for (int i = 1; i < count; i++) {
    void *library = dlopen(libraries[i], RTLD_NOW | RTLD_GLOBAL);
    if (library == NULL) return 1;
    normkiln_status (*scaled)(const normkiln_scaled_args *, const normkiln_context *);
    normkiln_status (*backward)(const normkiln_scaled_backward_args *, const normkiln_context *);
    const char *(*last_error)(void);
    *(void **)&scaled = dlsym(library, "normkiln_scaled");
    *(void **)&backward = dlsym(library, "normkiln_scaled_backward");
    *(void **)&last_error = dlsym(library, "normkiln_last_error");

    const int64_t shape[] = {1};
    float x = 1, y = 0;
    const normkiln_scaled_args args = {
        .struct_size = sizeof(args), .x = {&x, NORMKILN_F32, 1, shape, NULL}, .y = {&y, NORMKILN_F32, 1, shape, NULL}};
    if (scaled(&args, NULL) != NORMKILN_OK || y != (float)(i + 1)) return 2;
    const normkiln_scaled_backward_args left_out = {.struct_size = sizeof(left_out), .dy = args.x, .dx = args.y};
    if (backward(&left_out, NULL) != NORMKILN_UNSUPPORTED || strstr(last_error(), "backward") == NULL) return 3;
  }
  return 0;
}
