/* The library's own file, which holds the weights and the manifest after the code. See docs/saved-format.md. */
#include "runtime.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
  uint64_t code_size, manifest_size;
  uint32_t checksum, format;
  char magic[8];
} Footer;

enum { WINDOW = 1 << 22 };

extern const ElfW(Ehdr) __ehdr_start;
static struct stat identity;
static const char* content;
static atomic_bool is_checked;

const char* file_path(void) {
  Dl_info library;
  return dladdr(&identity, &library) ? library.dli_fname : "";
}

/* NULL if it cannot be read. Without O_NONBLOCK, opening a pipe would wait for its writer. */
static const char* map_file(const char* path, struct stat* status) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return NULL;
  void* mapped = fstat(file, status) ? MAP_FAILED : mmap(NULL, status->st_size, PROT_READ, MAP_SHARED, file, 0);
  close(file);
  return mapped == MAP_FAILED ? NULL : mapped;
}

/* On loading, since the path may name another file, or none, by the time that a model is opened. */
__attribute__((constructor)) static void map_own_file(void) { content = map_file(file_path(), &identity); }

/* At exit, other threads may still be running a model. */
void file_unmap_unless(bool is_used) {
  if (content && !is_used) munmap((void*)content, identity.st_size), content = NULL;
}

bool file_is(const char* path) {
  struct stat other;
  return !stat(path, &other) && other.st_dev == identity.st_dev && other.st_ino == identity.st_ino;
}

/* The notes hold the linker's digest of the code. */
static bool holds_this_code(void) {
  const char* loaded = (const char*)&__ehdr_start;
  const ElfW(Phdr)* segments = (const ElfW(Phdr)*)(loaded + __ehdr_start.e_phoff);
  for (const ElfW(Phdr)* segment = segments; segment < segments + __ehdr_start.e_phnum; segment++) {
    if (segment->p_type != PT_NOTE) continue;
    if (segment->p_offset + segment->p_filesz > (size_t)identity.st_size) return false;
    if (memcmp(content + segment->p_offset, loaded + segment->p_vaddr, segment->p_filesz)) return false;
  }
  return true;
}

/* zlib's CRC-32, sixteen bytes at a time. Pages are given back as it goes: a model may never need some of them. */
static uint32_t checksum(const char* mapped, size_t size) {
  uint32_t table[16][256], crc = ~0u;
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t value = byte;
    for (int bit = 0; bit < 8 * 16; bit++) {
      value = value >> 1 ^ (value & 1 ? 0xEDB88320 : 0);
      table[bit / 8][byte] = value;
    }
  }
  const uint8_t* bytes = (const uint8_t*)mapped;
  size_t at = 0;
  while (at + 16 <= size) {
    uint32_t next = 0;
#pragma GCC unroll 16
    for (int k = 15; k >= 0; k--) next ^= table[15 - k][bytes[at + k] ^ (k < 4 ? crc >> 8 * k & 0xFF : 0)];
    crc = next, at += 16;
    if (at % WINDOW == 0) madvise((void*)(mapped + at - WINDOW), WINDOW, MADV_DONTNEED);
  }
  for (; at < size; at++) crc = table[0][(crc ^ bytes[at]) & 0xFF] ^ crc >> 8;
  return ~crc;
}

static int read_footer(Footer* footer, const char* path, const char* mapped, size_t size, bool is_trusted) {
  if (!mapped || size < sizeof *footer) return fail(NULL, TTF_LOAD_ERROR, "Cannot read %s.", path);
  memcpy(footer, mapped + size - sizeof *footer, sizeof *footer);
  if (memcmp(footer->magic, "TVM-TF\r\n", sizeof footer->magic)) {
    return fail(NULL, TTF_LOAD_ERROR, "%s has no manifest: it is truncated, stripped, or not a model.", path);
  }
  if (!is_trusted && checksum(mapped, size - sizeof *footer + offsetof(Footer, checksum)) != footer->checksum) {
    return fail(NULL, TTF_LOAD_ERROR, "%s is damaged: its checksum does not match.", path);
  }
  return 0;
}

int file_check(const char* path, uint64_t* inode) {
  Footer footer;
  struct stat other = {0};
  const char* mapped = map_file(path, &other);
  int status = read_footer(&footer, path, mapped, other.st_size, false);
  if (mapped) munmap((void*)mapped, other.st_size);
  *inode = other.st_ino;
  return status;
}

/* The caller frees the manifest. */
int file_read(const char** manifest, const char** base) {
  Footer footer;
  size_t size = identity.st_size;
  if (read_footer(&footer, file_path(), content, size, is_checked)) return TTF_LOAD_ERROR;
  if (!holds_this_code()) return fail(NULL, TTF_LOAD_ERROR, "%s was replaced while it was being loaded.", file_path());
  is_checked = true;
  *base = content;
  *manifest = strndup(content + size - sizeof footer - footer.manifest_size, footer.manifest_size);
  return *manifest ? 0 : out_of_memory(NULL);
}
