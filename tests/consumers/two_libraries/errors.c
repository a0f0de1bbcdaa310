/* Fails in each library in turn, and asks each for the error. The arguments are more libraries, for dlopen. */
#include <dlfcn.h>
#include <normkiln/normkiln.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "scaled.h"

typedef normkiln_status (*op_function)(const void *, const normkiln_context *);
typedef const char *(*error_function)(void);

static normkiln_status norm(const void *args, const normkiln_context *context) {
  return normkiln_forward(args, context);
}
static normkiln_status scaled(const void *args, const normkiln_context *context) {
  return normkiln_scaled(args, context);
}

static op_function ops[8] = {norm, scaled};
static error_function errors[8] = {normkiln_last_error, normkiln_last_error};
static int count = 2;

static void *fail_in_each(void *first_size) {
  size_t size = *(size_t *)first_size;
  for (int turn = 0; turn < 1000 * count * count; turn++, size++) {
    const size_t args[] = {size, 0};
    char expected[64];
    snprintf(expected, sizeof(expected), "struct_size is %zu;", size);
    ops[turn % count](args, NULL);
    const char *text = errors[turn / count % count]();
    if (strstr(text, expected) == NULL) {
      printf("expected \"%s\" in \"%s\"\n", expected, text);
      return first_size;
    }
  }
  return NULL;
}

int main(int words, char **paths) {
  void *libraries[8];
  for (int i = 1; i < words; i++, count++) {
    libraries[i] = dlopen(paths[i], RTLD_NOW | RTLD_LOCAL);
    if (libraries[i] == NULL) return 1;
    *(void **)&ops[count] = dlsym(libraries[i], "normkiln_rms_norm_gemma");
    *(void **)&errors[count] = dlsym(libraries[i], "normkiln_last_error");
  }
  size_t sizes[] = {1000000, 2000000};
  pthread_t thread;
  void *failed = NULL;
  if (pthread_create(&thread, NULL, fail_in_each, &sizes[1]) != 0 || fail_in_each(&sizes[0]) != NULL) return 2;
  if (pthread_join(thread, &failed) != 0 || failed != NULL) return 3;

  ops[count - 1](NULL, NULL);
  const char *text = normkiln_last_error();
  for (int i = 1; i < words; i++) dlclose(libraries[i]);
  return strstr(text, "args is null") != NULL && strcmp(text, normkiln_last_error()) == 0 ? 0 : 4;
}
