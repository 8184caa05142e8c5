// Splits an expression into tokens.
struct scanner { const char *at; int line; double number; char name[32]; };
enum { END = 256, NUMBER, NAME };
void fail(int line, const char *message);

static int is_digit(int c) { return c >= '0' && c <= '9'; }
static int is_letter(int c) { return c == '_' || ((c | 32) >= 'a' && (c | 32) <= 'z'); }

static int advance(struct scanner *s) {
  if (*s->at == '\n') s->line++;
  return *s->at++;
}

static int accept(struct scanner *s, int c) {
  if (*s->at != c) return 0;
  advance(s);
  return 1;
}

static double digits(struct scanner *s, double value, double *scale) {
  for (; is_digit(*s->at); *scale *= 10) value = value * 10 + (advance(s) - '0');
  return value;
}

int next_token(struct scanner *s) {
  while (accept(s, ' ') || accept(s, '\t') || accept(s, '\n')) {}
  if (is_digit(*s->at)) {
    double ignored = 1, scale = 1, value = digits(s, 0, &ignored);
    if (accept(s, '.')) value = digits(s, value, &scale);
    s->number = value / scale;
    return NUMBER;
  }
  if (!is_letter(*s->at)) return *s->at ? advance(s) : END;
  int length = 0;
  while (is_letter(*s->at) || is_digit(*s->at)) {
    if (length == 31) fail(s->line, "the name is too long");
    s->name[length++] = advance(s);
  }
  s->name[length] = 0;
  return NAME;
}
