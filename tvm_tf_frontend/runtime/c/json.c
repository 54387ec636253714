/* Reading the manifest where it lies. It is well formed: the compiler wrote it, and a checksum covers it. */
#include "runtime.h"

static Json skip_spaces(Json at) { return at + strspn(at, " \t\r\n"); }

static Json after_string(Json at) {
  for (at++; *(at += strcspn(at, "\"\\")) == '\\';) at += 2;
  return at + 1;
}

static Json after_value(Json at) {
  if (*at == '"') return after_string(at);
  if (*at != '[' && *at != '{') return at + strcspn(at, ",]} \t\r\n");
  for (int depth = 0;; at += strcspn(at, "\"[]{}")) {
    if (*at == '"') {
      at = after_string(at);
    } else {
      depth += *at == '[' || *at == '{' ? 1 : -1;
      at++;
      if (!depth) return at;
    }
  }
}

Json json_first(Json array) {
  if (!array || (*array != '[' && *array != '{')) return NULL;
  Json first = skip_spaces(array + 1);
  return *first == ']' || *first == '}' ? NULL : first;
}

/* In an object, keys and values are items in turn. */
Json json_next(Json item) {
  Json after = skip_spaces(after_value(item));
  return *after == ',' || *after == ':' ? skip_spaces(after + 1) : NULL;
}

int json_count(Json array) {
  int count = 0;
  for (Json item = json_first(array); item; item = json_next(item)) count++;
  return count;
}

Json json_field(Json object, const char* name) {
  for (Json key = json_first(object); key; key = json_next(json_next(key))) {
    if (json_is(key, name)) return json_next(key);
  }
  return NULL;
}

int json_length(Json string) { return after_string(string) - string - 2; }

static uint32_t hex_digits(Json* at) {
  char digits[5] = "";
  memcpy(digits, *at + 2, 4);
  *at += 6;
  return strtoul(digits, NULL, 16);
}

/* The character of an escape, which is then passed. */
static uint32_t unescape(Json* at) {
  if ((*at)[1] != 'u') {
    const char *letters = "bfnrt", *found = strchr(letters, (*at)[1]);
    *at += 2;
    return found ? "\b\f\n\r\t"[found - letters] : (*at)[-1];
  }
  uint32_t high = hex_digits(at);
  bool is_pair = high >> 10 == 0xD800 >> 10 && !strncmp(*at, "\\u", 2);
  return is_pair ? 0x10000 + ((high & 0x3FF) << 10) + (hex_digits(at) & 0x3FF) : high;
}

static int to_utf8(uint32_t code, char* bytes) {
  int count = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
  for (int k = count - 1; k > 0; k--, code >>= 6) bytes[k] = 0x80 | (code & 0x3F);
  bytes[0] = count == 1 ? code : (0xF00 >> count) | code;
  return count;
}

bool json_is(Json string, const char* text) {
  if (!string || *string++ != '"') return false;
  while (*string != '"') {
    char bytes[4] = {*string};
    int count = *string == '\\' ? to_utf8(unescape(&string), bytes) : (string++, 1);
    if (!*text || strncmp(text, bytes, count)) return false;
    text += count;
  }
  return !*text;
}
