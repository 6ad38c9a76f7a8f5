/* For a program that links an op library but calls nothing in it. */
#ifndef OPGRAFT_LINK_H_
#define OPGRAFT_LINK_H_

/* Keeps lib<name>.so among the program's dependencies, which --as-needed would otherwise drop. */
#define OPGRAFT_KEEP_LIBRARY(name)                                      \
  extern const char opgraft_keep_##name __asm__("opgraft_keep_" #name); \
  __attribute__((used)) static const char* const opgraft_kept_##name = &opgraft_keep_##name

#endif
