// The values of variables, in a hash table of fixed size.
struct entry { const char *name; double value; };
struct table { struct entry entries[64]; int count; };
int strcmp(const char *, const char *);
void fail(int line, const char *message);

static unsigned mix(unsigned hash, unsigned c) { return (hash ^ c) * 16777619u; }
static int is_free(const struct entry *e) { return !e->name; }

static unsigned hash_of(const char *name) {
  unsigned hash = 2166136261u;
  while (*name) hash = mix(hash, *name++);
  return hash;
}

static struct entry *slot(struct table *t, const char *name) {
  for (unsigned at = hash_of(name);; at++) {
    struct entry *e = &t->entries[at % 64];
    if (is_free(e) || !strcmp(e->name, name)) return e;
  }
}

int is_defined(struct table *t, const char *name) { return !is_free(slot(t, name)); }

double look_up(struct table *t, const char *name, int line) {
  if (!is_defined(t, name)) fail(line, "no variable has this name");
  return slot(t, name)->value;
}

void define(struct table *t, const char *name, double value, int line) {
  if (!is_defined(t, name) && ++t->count == 64) fail(line, "there are too many variables");
  *slot(t, name) = (struct entry){name, value};
}
