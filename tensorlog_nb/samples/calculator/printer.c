// Writes a result as text.
struct buffer { char text[64]; int length; };

static void put(struct buffer *b, char c) {
  if (b->length < 63) b->text[b->length++] = c;
}

static void put_text(struct buffer *b, const char *text) {
  while (*text) put(b, *text++);
}

static void put_digits(struct buffer *b, unsigned long long value, int width) {
  char digits[20];
  int count = 0;
  for (; value || count < width; value /= 10) digits[count++] = '0' + value % 10;
  while (count) put(b, digits[--count]);
}

void print_result(struct buffer *b, const char *name, double value) {
  put_text(b, name);
  put_text(b, " = ");
  if (value != value) return put_text(b, "not a number");
  if (value < 0) put(b, '-'), value = -value;
  unsigned long long thousandths = value * 1000 + 0.5;
  put_digits(b, thousandths / 1000, 1);
  put(b, '.');
  put_digits(b, thousandths % 1000, 3);
}
